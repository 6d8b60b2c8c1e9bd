package nodeapi

// A lease takes its connection over from the HTTP server, and lasts until that
// closes. So a client that is killed leaks nothing.

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"slices"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/util/httpjson"
)

const maxTableBytes = 32 << 20

// leasing adapts a call that takes a lease to a handler that holds it.
func leasing(take call[api.ResidentRequest, *service.Lease]) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var req api.ResidentRequest
		var lease *service.Lease
		err := httpjson.Decode(w, r, &req, maxTableBytes, true)
		if err == nil {
			lease, err = take.on(r, req)
		}
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		defer lease.Release()
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		if sendArena(conn.(*net.UnixConn), lease) == nil {
			converse(conn, lease)
		}
	}
}

// converse returns when the client closes the connection, or says anything but a first "commit".
func converse(conn net.Conn, lease *service.Lease) {
	lines := bufio.NewScanner(conn)
	for lines.Scan() {
		if !lease.Uncommitted() || lines.Text() != "commit" {
			return
		}
		if err := lease.Commit(); err != nil {
			_ = json.NewEncoder(conn).Encode(api.Error{Message: err.Error()}) // The connection ends either way.
			return
		}
		fmt.Fprintln(conn, "{}")
	}
}

// sendArena writes an HTTP answer, with the descriptor on its first byte.
func sendArena(conn *net.UnixConn, lease *service.Lease) error {
	arena := lease.Arena()
	arena.Tensors = slices.AppendSeq([]api.Tensor{}, lease.Tensors())
	body, _ := json.Marshal(arena) // Strings, numbers and times always encode.
	var rights []byte
	if lease.File() != nil {
		rights = unix.UnixRights(int(lease.File().Fd()))
	}
	if _, _, err := conn.WriteMsgUnix([]byte("H"), rights, nil); err != nil {
		return err
	}
	_, err := fmt.Fprintf(conn, "TTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	return err
}
