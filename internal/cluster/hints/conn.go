package hints

import (
	"container/list"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

// A conn counts the bytes of each request's head.
type conn struct {
	net.Conn
	server *Server

	// The server's lock guards these.
	counted  bool
	accepted time.Time
	buffer   int64      // Its share of maxBufferBytes.
	queue    *list.List // Nil inside a trusted handler.
	place    *list.Element

	// net/http also reads from a second goroutine, but only while inHead is false.
	inHead    atomic.Bool
	headBytes int
	turn      func() // Releases the turn of a large head. Nil without one.
}

func (c *conn) enter(state http.ConnState) {
	switch state {
	case http.StateNew, http.StateIdle:
		c.endTurn()
		c.headBytes = 0
		c.inHead.Store(true)
		c.server.touch(c)
	case http.StateActive:
		c.inHead.Store(false)
		c.server.touch(c)
	case http.StateClosed, http.StateHijacked:
		c.endTurn()
		c.server.forget(c)
	}
}

func (c *conn) endTurn() {
	if c.turn != nil {
		c.turn()
		c.turn = nil
	}
}

func (c *conn) Read(p []byte) (int, error) {
	// net/http reads ahead to fill its buffer, and so would get the next head uncounted.
	if len(p) <= bufferSize {
		p = p[:min(len(p), smallHead)]
	}
	if !c.inHead.Load() {
		return c.Conn.Read(p)
	}
	if c.turn == nil && c.headBytes >= smallHead+c.server.TokenBytes {
		turn, err := c.server.heads.Take(context.Background(), 1)
		if err != nil {
			refuse(c.Conn, http.StatusTooManyRequests, err.Error())
			c.abort()
			return 0, io.EOF
		}
		c.turn = turn
	}
	n, err := c.Conn.Read(p)
	c.headBytes += n
	if plain, ok := errors.AsType[tls.RecordHeaderError](err); ok && plain.Conn != nil {
		refuse(plain.Conn, http.StatusBadRequest, "this is an HTTPS server; use an https:// URL")
	}
	return n, err
}

// CloseWrite lets net/http end a connection without losing its last answer.
func (c *conn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
}

// abort closes the connection without the wait that TLS may have to say goodbye.
func (c *conn) abort() {
	if secured, ok := c.Conn.(*tls.Conn); ok {
		secured.NetConn().Close()
		return
	}
	c.Close()
}

// refuse answers a request that net/http has not parsed. message is plain ASCII.
func refuse(to net.Conn, status int, message string) {
	body := fmt.Sprintf("{\"error\":%q}\n", message)
	_ = to.SetWriteDeadline(time.Now().Add(time.Second))
	_, _ = fmt.Fprintf(to, "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s",
		status, http.StatusText(status), len(body), body) // The caller has gone.
}
