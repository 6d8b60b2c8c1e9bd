package hints

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
)

// serveTLS starts a service, and gives a client of it.
func serveTLS(t *testing.T) (*Service, *client.Hints) {
	lender := httptest.NewTLSServer(nil) // Of a certificate, and of a client that trusts it.
	t.Cleanup(lender.Close)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s := New(t.Context())
	mux := http.NewServeMux()
	s.Register(mux, func(next http.Handler) http.Handler { return next })
	server := &Server{MaxConns: 10, MaxStrangers: 10, Log: slog.New(slog.DiscardHandler)}
	stop := server.Serve(tls.NewListener(listener, lender.TLS), mux)
	t.Cleanup(func() { _ = stop() })
	return s, client.NewHints("https://"+listener.Addr().String(), client.HintsOptions{HTTPClient: lender.Client()})
}

// A heartbeat names each model on each GPU.
func TestANodeWithManyAdaptersWaitsForOrdersOverTLS(t *testing.T) {
	s, hints := serveTLS(t)
	report := api.Report{Node: "n", Digest: "d", RoomBytes: 1 << 40, Models: []api.Holding{}}
	for i := range 8 {
		g := api.GPU{UUID: fmt.Sprint("GPU-", i), Kind: api.GPUWhole}
		for adapter := range 32 {
			g.Resident = append(g.Resident, fmt.Sprintf("adapters/llama-3.1-8b/customer-%d@%040d", adapter, adapter))
		}
		report.GPUs = append(report.GPUs, g)
	}
	if _, err := hints.Report(t.Context(), report); err != nil {
		t.Fatal(err)
	}

	report.Models = nil
	report.Wait = true
	defer time.AfterFunc(500*time.Millisecond, func() { _, _ = s.Prewarm(api.PrewarmRequest{Model: "m", Nodes: []string{"n"}}) }).Stop()
	answer, err := hints.Report(t.Context(), report)
	if err != nil || len(answer.Orders) != 1 {
		t.Errorf("got %+v, %v", answer, err)
	}
}
