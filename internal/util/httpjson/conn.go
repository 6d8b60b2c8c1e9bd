package httpjson

// What connections may cost before their callers are known: their number, and the heads being read.

import (
	"bytes"
	"container/list"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/api"
)

const (
	// grace is how long a connection has to send its request before a newer one may take its place.
	grace = 2 * time.Second

	bufferSize = 4 << 10 // That of net/http's reader.
	readAhead  = 512
)

// spares are a listener's connections that have no protected request.
type spares struct {
	most int

	mu   sync.Mutex // Guards line, and each conn's place, since and gone.
	line list.List  // Oldest first.
}

// add makes c the newest spare, unless net/http has finished with it.
func (s *spares) add(c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeLocked(c)
	if !c.gone {
		c.place = s.line.PushBack(c)
		c.since = time.Now()
	}
}

func (s *spares) remove(c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeLocked(c)
}

func (s *spares) removeLocked(c *conn) {
	if c.place != nil {
		s.line.Remove(c.place)
		c.place = nil
	}
}

// forget removes c for good.
func (s *spares) forget(c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeLocked(c)
	c.gone = true
}

func (s *spares) overfull() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.line.Len() > s.most
}

// trim closes the oldest connections while there are too many, if they have had their grace.
func (s *spares) trim() {
	for {
		oldest, _ := s.takeOldest(s.most + 1)
		if oldest == nil {
			return
		}
		oldest.abort()
	}
}

// makeRoom returns once there is room for one more. Meanwhile, new connections wait in the kernel.
func (s *spares) makeRoom() {
	for {
		oldest, full := s.takeOldest(s.most)
		switch {
		case !full:
			return
		case oldest != nil:
			oldest.abort()
		default:
			time.Sleep(5 * time.Millisecond)
		}
	}
}

// takeOldest gives the connection to close if the line has so many, or nil while all are within their grace.
func (s *spares) takeOldest(many int) (oldest *conn, full bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.line.Len() < many {
		return nil, false
	}
	oldest = s.line.Front().Value.(*conn)
	if time.Since(oldest.since) < grace {
		return nil, true
	}
	s.removeLocked(oldest)
	oldest.gone = true
	return oldest, true
}

type acceptor struct {
	net.Listener
	spares *spares
}

func (a acceptor) Accept() (net.Conn, error) {
	accepted, err := a.Listener.Accept()
	if err != nil {
		return nil, err
	}
	a.spares.makeRoom()
	c := &conn{Conn: accepted, spares: a.spares}
	c.inHead.Store(true)
	a.spares.add(c)
	return c, nil
}

// A conn counts the bytes and lines of each request's head.
type conn struct {
	net.Conn
	spares *spares
	place  *list.Element // Nil while it is protected.
	since  time.Time
	gone   bool

	// net/http also reads from a second goroutine, to notice a caller that has gone.
	inHead               atomic.Bool
	headBytes, headLines atomic.Int32
}

func (c *conn) enter(state http.ConnState) {
	switch state {
	case http.StateActive:
		c.inHead.Store(false)
	case http.StateIdle:
		c.headBytes.Store(0)
		c.headLines.Store(0)
		c.inHead.Store(true)
		c.spares.trim()
		if c.spares.overfull() { // Their clients may be about to use them again, and not all of those retry.
			time.AfterFunc(grace, c.spares.trim)
		}
	case http.StateClosed, http.StateHijacked:
		c.spares.forget(c)
	}
}

func (c *conn) Read(p []byte) (int, error) {
	// net/http fills its buffer, and so would get much of the next head uncounted.
	if len(p) <= bufferSize {
		p = p[:min(len(p), readAhead)]
	}
	if !c.inHead.Load() {
		return c.Conn.Read(p)
	}
	room := maxHeadBytes - int(c.headBytes.Load())
	if room <= 0 || c.headLines.Load() > 1+maxFields {
		refuse(c.Conn, errLargeHead)
		return 0, io.EOF
	}
	n, err := c.Conn.Read(p[:min(len(p), room)])
	c.headBytes.Add(int32(n))
	c.headLines.Add(int32(bytes.Count(p[:n], []byte("\n"))))
	if plain, ok := errors.AsType[tls.RecordHeaderError](err); ok && plain.Conn != nil {
		refuse(plain.Conn, Errorf(http.StatusBadRequest, "this is an HTTPS server; use an https:// URL"))
	}
	return n, err
}

// CloseWrite lets net/http end a connection without losing its last answer.
func (c *conn) CloseWrite() error { return closeWrite(c.Conn) }

func closeWrite(c net.Conn) error {
	if half, ok := c.(interface{ CloseWrite() error }); ok {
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

// refuse answers a request that net/http has not parsed, and closes its connection. It
// reads on for a moment, since a close with bytes unread would reset the answer too.
func refuse(to net.Conn, err error) {
	defer to.Close()
	refusal, _ := errors.AsType[*api.Error](err)
	body, _ := json.Marshal(refusal) // A string always encodes.
	_ = to.SetDeadline(time.Now().Add(grace / 4))
	_, err = fmt.Fprintf(to, "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s",
		refusal.Status, http.StatusText(refusal.Status), len(body), body)
	if err == nil && closeWrite(to) == nil {
		_, _ = io.Copy(io.Discard, to)
	}
}
