package origin

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

const dialTimeout = 5 * time.Second

// TuneTransport sets t up for many parallel ranged GETs. An object store limits
// each connection, so they must stay warm, must not be folded into one by
// HTTP/2, and are spread over all of the host's addresses.
func TuneTransport(t *http.Transport) {
	t.MaxIdleConns, t.MaxIdleConnsPerHost = 1024, 1024
	t.DisableCompression = true
	t.ForceAttemptHTTP2 = false
	t.TLSNextProto = map[string]func(string, *tls.Conn) http.RoundTripper{}
	t.DialContext = (&spreader{lookup: net.DefaultResolver.LookupHost}).dial
}

// A spreader starts each connection at the next of a host's addresses.
type spreader struct {
	lookup func(ctx context.Context, host string) ([]string, error)
	turn   atomic.Uint32
}

func (s *spreader) dial(ctx context.Context, network, address string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	addrs, err := s.lookup(ctx, host)
	if err != nil {
		return nil, err
	}
	dialer := net.Dialer{Timeout: dialTimeout, KeepAlive: 30 * time.Second}
	// The resolver puts the usable family first. Turning into the other one
	// would cost a timeout per connection on a host with broken IPv6.
	preferred := 1
	for preferred < len(addrs) && isV4(addrs[preferred]) == isV4(addrs[0]) {
		preferred++
	}
	first := int(s.turn.Add(1))
	err = errors.New("no address for " + host)
	for i := range addrs {
		if i < preferred {
			i = (first + i) % preferred
		}
		var conn net.Conn
		if conn, err = dialer.DialContext(ctx, network, net.JoinHostPort(addrs[i], port)); err == nil {
			return conn, nil
		}
	}
	return nil, err
}

func isV4(addr string) bool { return net.ParseIP(addr).To4() != nil }
