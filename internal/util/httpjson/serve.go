package httpjson

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

type connKey struct{}

// Conn gives the connection that a request to Serve's server came over.
func Conn(r *http.Request) net.Conn {
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	return conn
}

// Serve serves in the background until the result is called. Connections beyond
// maxConns are closed at once.
func Serve(listener net.Listener, handler http.Handler, maxConns int64, log *slog.Logger) (stop func() error) {
	var conns atomic.Int64
	server := &http.Server{
		Handler: handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
		ConnState: func(conn net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				conns.Add(-1)
			} else if state == http.StateNew && conns.Add(1) > maxConns {
				conn.Close()
			}
		},
	}
	go func() { _ = server.Serve(listener) }() // It ends with Close.
	return server.Close
}
