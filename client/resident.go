package client

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"os"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
)

// Residents lists the GPUs, and what is resident on them and in RAM.
func (n *Node) Residents(ctx context.Context) (api.Residents, error) {
	return call[api.Residents](ctx, &n.conn, "/v1/gpu", nil)
}

// Load makes a model resident, and returns when it is.
func (n *Node) Load(ctx context.Context, req api.ResidentRequest) (api.Resident, error) {
	return call[api.Resident](ctx, &n.conn, "/v1/gpu/load", req)
}

// Unload frees a model's arenas, and says which.
func (n *Node) Unload(ctx context.Context, req api.ResidentRequest) (api.Residents, error) {
	return call[api.Residents](ctx, &n.conn, "/v1/gpu/unload", req)
}

// Declare counts a model as resident for as long as the process req.PID lives.
func (n *Node) Declare(ctx context.Context, req api.ResidentRequest) (api.Resident, error) {
	return call[api.Resident](ctx, &n.conn, "/v1/gpu/declare", req)
}

// An Attachment is a lease on an arena. File is a memfd, or a CUDA handle to import.
type Attachment struct {
	api.Arena
	File *os.File
	conn *net.UnixConn
}

// Close ends the lease.
func (a *Attachment) Close() error { return errors.Join(a.conn.Close(), a.File.Close()) }

// Attach leases a model's arena, and has it loaded first if need be.
func (n *Node) Attach(ctx context.Context, req api.ResidentRequest) (_ *Attachment, err error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: n.socket})
	if err != nil {
		return nil, n.unreachable(err)
	}
	a := &Attachment{conn: conn}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	defer func() {
		if err != nil {
			a.Close()
		}
	}()
	body, _ := json.Marshal(req) // Strings and numbers always encode.
	post, _ := http.NewRequest(http.MethodPost, n.base+"/v1/attach", bytes.NewReader(body))
	if n.token != "" {
		post.Header.Set("Authorization", "Bearer "+n.token)
	}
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
			a.File = os.NewFile(uintptr(fds[0]), "arena")
		}
	}
	resp, err := http.ReadResponse(bufio.NewReader(io.MultiReader(bytes.NewReader(first), conn)), post)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, refusalOf(resp)
	}
	return a, json.NewDecoder(resp.Body).Decode(&a.Arena)
}
