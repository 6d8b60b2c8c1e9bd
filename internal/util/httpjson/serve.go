package httpjson

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"
)

// A request's head is its first line and its header. Many tiny fields or parameters
// parse to twenty times their size, so they are counted too.
const (
	maxHeadBytes  = 16 << 10
	maxFields     = 100
	maxParameters = 32
	headLimit     = 10 * time.Second
	idleLimit     = 2 * time.Minute
)

var errLargeHead = Errorf(http.StatusRequestHeaderFieldsTooLarge,
	"the request's first line and header are over the limit of %d KiB and %d fields; send less", maxHeadBytes>>10, maxFields)

type connKey struct{}

func connOf(r *http.Request) *conn {
	c, _ := r.Context().Value(connKey{}).(*conn)
	return c
}

// Conn gives the connection that a request to Serve's server came over, as its listener gave it.
func Conn(r *http.Request) net.Conn {
	if c := connOf(r); c != nil {
		return c.Conn
	}
	return nil
}

// Protect keeps a request's connection open until its handler returns, however many others
// arrive. Whoever calls it has checked the caller, and bounds the number of such requests.
func Protect(r *http.Request) {
	if c := connOf(r); c != nil {
		c.spares.remove(c)
	}
}

// Serve serves in the background until the result is called. It keeps maxSpare connections
// besides the protected ones: a new one takes the place of the oldest.
func Serve(listener net.Listener, handler http.Handler, maxSpare int, log *slog.Logger) (stop func() error) {
	server := &http.Server{
		Handler:           checkHead(handler),
		ReadHeaderTimeout: headLimit,
		IdleTimeout:       idleLimit,
		MaxHeaderBytes:    maxHeadBytes,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelDebug),
		ConnContext:       func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
		ConnState:         func(c net.Conn, state http.ConnState) { c.(*conn).enter(state) },
	}
	go func() { _ = server.Serve(acceptor{listener, &spares{most: maxSpare}}) }() // It ends with Close.
	return server.Close
}

// checkHead applies the exact limits. conn.Read has only stopped the heads that are far past them.
func checkHead(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := connOf(r)
		c.inHead.Store(false) // A head that was read ahead, with the request before it, changes no state.
		defer c.spares.add(c)
		if c.spares.overfull() {
			w.Header().Set("Connection", "close")
		}
		if secured, ok := c.Conn.(*tls.Conn); ok {
			r.TLS = new(secured.ConnectionState()) // net/http sees only the wrapper.
		}
		if r.ContentLength != 0 {
			LimitRead(w) // net/http itself waits for a body that no handler reads, and lifts the deadline at its end.
		}
		fields := 1 // Host is not in r.Header.
		for _, values := range r.Header {
			fields += len(values)
		}
		switch {
		case fields > maxFields:
			Reply(w, nil, errLargeHead)
		case strings.Count(r.URL.RawQuery, "&") >= maxParameters:
			Reply(w, nil, Errorf(http.StatusRequestURITooLong, "the query is over the limit of %d parameters; send less", maxParameters))
		default:
			next.ServeHTTP(w, r)
		}
	})
}
