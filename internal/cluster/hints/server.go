package hints

// The HTTP server, with its limits on connections and on the heads of requests.

import (
	"container/list"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"stoke.dev/stoke/internal/util/limit"
)

// A request's head is its first line and its header. One of tiny fields parses to
// twenty times its size, and every connection could be stopped inside one. So a head
// that is larger than a node's needs one of a few turns while it is read.
const (
	maxHead    = 8 << 10
	smallHead  = 512 // And the token.
	largeHeads = 64

	// bufferSize is that of net/http's reader, and what it adds to MaxHeaderBytes.
	bufferSize = 4 << 10
)

// strangerGrace is how long a stranger's connection is safe from being closed to make
// room for another's. A crowd of nodes that connect at once so waits in the kernel's
// backlog, and does not cut short its own handshakes.
const strangerGrace = 500 * time.Millisecond

// A TLS connection keeps, for life, a buffer of up to twice the largest record that it
// has read. So a body of more than freeBody bytes needs a share of maxBufferBytes, and
// one that gets none closes its connection.
const (
	freeBody       = 4 << 10
	maxBufferBytes = 24 << 20

	// largestBuffer is what any number of records can leave, since one has at most 16 KiB.
	largestBuffer = 64 << 10
)

// A Server serves HTTP on a bounded number of connections. A stranger is a connection
// that has not yet shown the token. There may be far fewer of those, since one that stops
// inside a TLS handshake holds several times the memory of a node's.
type Server struct {
	MaxConns     int
	MaxStrangers int
	TokenBytes   int // The length of the token that callers send.
	Log          *slog.Logger

	heads   *limit.Budget
	vacancy chan struct{} // Has a value after a stranger has gone or shown the token.

	mu        sync.Mutex // Guards the fields below, and each conn's that say so.
	conns     int
	buffers   int64     // The sum of each conn's.
	strangers list.List // Of *conn, the least lately used first.
	idle      list.List // The others that are not inside a trusted handler, likewise.
}

type connKey struct{}

// Serve serves in the background until the result is called. At either limit, a new
// connection takes the place of the oldest stranger, or else of the longest idle.
func (s *Server) Serve(listener net.Listener, handler http.Handler) (stop func() error) {
	s.heads = limit.NewBudget(fmt.Sprintf("%d large headers at once", largeHeads), largeHeads, time.Second)
	s.vacancy = make(chan struct{}, 1)
	server := &http.Server{
		Handler:           s.trimHead(handler),
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       30 * time.Second,
		WriteTimeout:      40 * time.Second,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    maxHead - bufferSize,
		ErrorLog:          slog.NewLogLogger(s.Log.Handler(), slog.LevelDebug),
		ConnContext:       func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
		ConnState:         func(c net.Conn, state http.ConnState) { c.(*conn).enter(state) },
	}
	go func() { _ = server.Serve(acceptor{listener, s}) }() // It ends with Close.
	return server.Close
}

// trusted keeps a request's connection from being closed to make room. It belongs behind
// the check of the token.
func trusted(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if c, ok := r.Context().Value(connKey{}).(*conn); ok {
			c.server.trust(c)
			defer c.server.requeue(c)
			if !c.server.keepsBuffer(c, r.ContentLength) {
				w.Header().Set("Connection", "close")
			}
		}
		next.ServeHTTP(w, r)
	})
}

// mayWait reports whether there is room for the buffer of a heartbeat's connection. One that
// trusted took for a list of models gets its share here, and then stays open.
func mayWait(w http.ResponseWriter, r *http.Request) bool {
	if w.Header().Get("Connection") != "close" {
		return true
	}
	c := r.Context().Value(connKey{}).(*conn)
	if !c.server.growBuffer(c, largestBuffer) {
		return false
	}
	w.Header().Del("Connection")
	return true
}

// keepsBuffer reports whether a connection may stay open after a body of some length.
// The room is for heartbeats, which recur, and not for lists of models.
func (s *Server) keepsBuffer(c *conn, length int64) bool {
	if _, secured := c.Conn.(*tls.Conn); !secured {
		return true
	}
	if length < 0 || length > smallReport {
		return false
	}
	return length <= freeBody || s.growBuffer(c, 2*length)
}

// growBuffer raises a connection's share of maxBufferBytes to size, if there is room.
func (s *Server) growBuffer(c *conn, size int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	more := size - c.buffer
	if more <= 0 || !c.counted {
		return true
	}
	if s.buffers+more > maxBufferBytes {
		return false
	}
	s.buffers += more
	c.buffer += more
	return true
}

// trimHead drops the fields that no route reads, such as a proxy adds, since a request
// may now wait. If what is left is small, the head's turn is over.
func (s *Server) trimHead(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		kept := http.Header{}
		size := len(r.RequestURI) + len(r.Host) + len(r.Method)
		for _, key := range []string{"Authorization", "Accept", "Accept-Encoding", "Expect"} {
			if value := r.Header.Get(key); value != "" {
				kept[key] = []string{value}
				size += len(value)
			}
		}
		r.Header = kept
		r.Trailer = nil
		if size <= smallHead+s.TokenBytes {
			r.Context().Value(connKey{}).(*conn).endTurn()
		}
		next.ServeHTTP(w, r)
	})
}

type acceptor struct {
	net.Listener
	server *Server
}

func (a acceptor) Accept() (net.Conn, error) {
	for {
		accepted, err := a.Listener.Accept()
		if err != nil {
			return nil, err
		}
		a.server.awaitVacancy()
		c := &conn{Conn: accepted, server: a.server}
		loser := a.server.admit(c)
		if loser != nil {
			loser.abort()
		}
		if loser != c {
			return c, nil
		}
	}
}

// awaitVacancy waits until there is room for a stranger, or the oldest has had its grace.
func (s *Server) awaitVacancy() {
	for wait := s.graceLeft(); wait > 0; wait = s.graceLeft() {
		select {
		case <-s.vacancy:
		case <-time.After(wait):
		}
	}
}

func (s *Server) graceLeft() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.strangers.Len() < s.MaxStrangers {
		return 0
	}
	return strangerGrace - time.Since(s.strangers.Front().Value.(*conn).accepted)
}

// admit counts a new connection. Past a limit it gives the one to close, which may be c.
func (s *Server) admit(c *conn) (loser *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns++
	c.counted = true
	c.accepted = time.Now()
	s.moveLocked(c, &s.strangers)
	if s.conns <= s.MaxConns && s.strangers.Len() <= s.MaxStrangers {
		return nil
	}
	loser = s.strangers.Front().Value.(*conn)
	if s.conns > s.MaxConns && s.idle.Len() > 0 && time.Since(loser.accepted) < strangerGrace {
		loser = s.idle.Front().Value.(*conn)
	}
	s.forgetLocked(loser)
	return loser
}

// moveLocked takes a connection out of its queue, and puts it last in another, if any.
func (s *Server) moveLocked(c *conn, to *list.List) {
	if c.queue != nil {
		c.queue.Remove(c.place)
	}
	if c.queue == &s.strangers {
		select {
		case s.vacancy <- struct{}{}:
		default:
		}
	}
	c.queue = to
	c.place = nil
	if to != nil {
		c.place = to.PushBack(c)
	}
}

func (s *Server) trust(c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.moveLocked(c, nil)
}

// requeue follows trust.
func (s *Server) requeue(c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.counted {
		s.moveLocked(c, &s.idle)
	}
}

// touch spares a stranger that is in use, as the scheduler's connection is.
func (s *Server) touch(c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.queue != nil {
		c.queue.MoveToBack(c.place)
	}
}

func (s *Server) forget(c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetLocked(c)
}

func (s *Server) forgetLocked(c *conn) {
	if c.counted {
		s.conns--
		s.buffers -= c.buffer
		c.counted = false
	}
	s.moveLocked(c, nil)
}
