package nodeapi

// A lease takes its connection over from the HTTP server, and lasts until that
// closes. So a client that is killed leaks nothing.

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

const (
	maxLine    = 64       // That a client sends during its lease.
	maxDiscard = 64 << 20 // Of a body that has been refused.
)

// A leaseReader reads the body of a request for a lease.
type leaseReader func(http.ResponseWriter, *http.Request) (api.ResidentRequest, error)

// leasing adapts a call that takes a lease to a handler that holds it.
func leasing(read leaseReader, take call[api.ResidentRequest, *service.Lease]) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		req, err := read(w, r)
		if err != nil {
			access.Release(r.Context())
			refuseBody(w, r, err)
			return
		}
		lease, err := take.on(r, req)
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		defer lease.Release()
		conn, ok := takeOver(w, r)
		if !ok {
			return
		}
		defer conn.Close()
		local := httpjson.Conn(r).(*net.UnixConn)
		if sendArena(local, lease) == nil {
			converse(local, lease)
		}
	}
}

// takeOver takes a request's connection from the HTTP server.
func takeOver(w http.ResponseWriter, r *http.Request) (conn net.Conn, ok bool) {
	access.Release(r.Context()) // A lease may last for weeks, and needs neither the body nor the header.
	clear(r.Header)
	conn, _, err := http.NewResponseController(w).Hijack()
	return conn, err == nil
}

// refuseBody answers at once, and then discards the rest of the body. The Python client sends
// all of its body before it reads, and would otherwise see a broken pipe and not the cause.
func refuseBody(w http.ResponseWriter, r *http.Request, refusal error) {
	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex() // HTTP/1.1 has it.
	text, _ := json.Marshal(refusal)
	w.Header().Set("Content-Length", fmt.Sprint(len(text)+len("\n")))
	w.Header().Set("Connection", "close")
	httpjson.Reply(w, nil, refusal)
	if control.Flush() == nil {
		httpjson.LimitRead(w)
		_, _ = io.CopyN(io.Discard, r.Body, maxDiscard)
	}
}

// converse returns when the client closes the connection, or says anything but a first "commit".
func converse(conn net.Conn, lease *service.Lease) {
	lines := bufio.NewScanner(conn)
	lines.Buffer(nil, maxLine)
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

// sendArena writes an HTTP answer that is an api.Arena, with the descriptor on its first byte.
func sendArena(conn *net.UnixConn, lease *service.Lease) error {
	arena := lease.Arena()
	head := struct {
		api.Resident
		MapBytes int64 `json:"map_bytes"`
	}{arena.Resident, arena.MapBytes}
	body := httpjson.Object(head, list("tensors", lease.Tensors()))
	var length byteCounter // The clients need it first. To encode twice costs less than to hold a large table's text.
	if err := body.Encode(&length); err != nil {
		return err
	}
	var rights []byte
	if lease.File() != nil {
		rights = unix.UnixRights(int(lease.File().Fd()))
	}
	if _, _, err := conn.WriteMsgUnix([]byte("H"), rights, nil); err != nil {
		return err
	}
	if _, err := fmt.Fprintf(conn, "TTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n", length); err != nil {
		return err
	}
	return body.Encode(conn)
}

type byteCounter int64

func (c *byteCounter) Write(p []byte) (int, error) {
	*c += byteCounter(len(p))
	return len(p), nil
}
