package client

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"

	"golang.org/x/sys/unix"
)

// lease makes a call whose effect lasts until its connection is closed. The answer may come with a descriptor.
func (n *Node) lease(ctx context.Context, route string, in, out any) (*net.UnixConn, *os.File, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: n.socket})
	if err != nil {
		return nil, nil, n.unreachable(err)
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	file, err := n.converse(conn, route, in, out)
	if err != nil {
		conn.Close()
		file.Close()
		return nil, nil, cmp.Or(context.Cause(ctx), err)
	}
	return conn, file, nil
}

func (n *Node) converse(conn *net.UnixConn, route string, in, out any) (file *os.File, err error) {
	body, _ := json.Marshal(in) // Strings and numbers always encode.
	post, _ := http.NewRequest(http.MethodPost, n.base+route, bytes.NewReader(body))
	n.authorize(post)
	if err := post.Write(conn); err != nil {
		return nil, err
	}
	first, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4)) // The descriptor comes with the first byte.
	_, controlBytes, _, _, err := conn.ReadMsgUnix(first, control)
	if err != nil {
		return nil, err
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:controlBytes]); len(messages) > 0 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) > 0 {
			file = os.NewFile(uintptr(fds[0]), "arena")
		}
	}
	resp, err := http.ReadResponse(bufio.NewReader(io.MultiReader(bytes.NewReader(first), conn)), post)
	if err != nil {
		return file, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return file, refusalOf(resp)
	}
	return file, json.NewDecoder(resp.Body).Decode(out)
}
