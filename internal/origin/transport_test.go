package origin

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"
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

	s := newSpreader(time.Minute)
	s.lookup = addresses("127.0.0.2", "127.0.0.3", "127.0.0.4") // The last refuses.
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

func addresses(list ...string) func(context.Context, string) ([]string, error) {
	return func(context.Context, string) ([]string, error) { return list, nil }
}

func TestAConnectionGetsAllOfThePatience(t *testing.T) {
	const slow, dead = 50 * time.Second, time.Hour
	for _, c := range []struct {
		a, b, want time.Duration
		fails      bool
	}{
		{a: slow, b: slow, want: slow},
		{a: 0, b: dead, want: nextAddressAfter}, // The first turn is b's.
		{a: dead, b: dead, want: time.Minute, fails: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			s, began := newSpreader(time.Minute), time.Now()
			s.lookup = addresses("a", "b")
			s.connect = func(ctx context.Context, _, address string) (net.Conn, error) {
				select {
				case <-time.After(map[string]time.Duration{"a:1": c.a, "b:1": c.b}[address]):
					conn, _ := net.Pipe()
					return conn, nil
				case <-ctx.Done():
					return nil, ctx.Err()
				}
			}
			_, err := s.dial(t.Context(), "tcp", "store:1")
			if (err != nil) != c.fails || time.Since(began) != c.want {
				t.Errorf("%+v took %v: %v", c, time.Since(began), err)
			}
		})
	}
}

func TestASlowHandshakeGetsAllOfThePatience(t *testing.T) {
	keys := httptest.NewTLSServer(http.NotFoundHandler())
	keys.Close()
	synctest.Test(t, func(t *testing.T) {
		transport := http.DefaultTransport.(*http.Transport).Clone()
		TuneTransport(transport, time.Minute)
		transport.Proxy = nil
		transport.TLSClientConfig.RootCAs = keys.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
		transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
			near, far := net.Pipe()
			go func() {
				defer far.Close()
				time.Sleep(50 * time.Second)
				conn := tls.Server(far, keys.TLS)
				_, _ = conn.Read(make([]byte, 4096))
				_, _ = conn.Write([]byte("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"))
			}()
			return near, nil
		}
		resp, err := (&http.Client{Transport: transport}).Get("https://127.0.0.1")
		if err != nil {
			t.Error(err)
			time.Sleep(time.Minute) // For the server to end.
			return
		}
		resp.Body.Close()
	})
}
