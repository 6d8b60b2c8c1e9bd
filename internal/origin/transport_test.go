package origin

import (
	"context"
	"net"
	"testing"
)

func TestConnectionsSpreadOverLiveAddresses(t *testing.T) {
	first, err := net.Listen("tcp", "127.0.0.2:0")
	if err != nil {
		t.Fatal(err)
	}
	defer first.Close()
	_, port, _ := net.SplitHostPort(first.Addr().String())
	second, err := net.Listen("tcp", "127.0.0.3:"+port)
	if err != nil {
		t.Fatal(err)
	}
	defer second.Close()

	s := &spreader{lookup: func(context.Context, string) ([]string, error) {
		return []string{"127.0.0.2", "127.0.0.3", "127.0.0.4"}, nil // The last refuses.
	}}
	seen := map[string]int{}
	for range 6 {
		conn, err := s.dial(t.Context(), "tcp", "store:"+port)
		if err != nil {
			t.Fatal(err)
		}
		seen[conn.RemoteAddr().String()]++
		conn.Close()
	}
	if len(seen) != 2 {
		t.Errorf("connections went to %v; want both live addresses", seen)
	}
}
