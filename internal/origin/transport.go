package origin

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync/atomic"
	"time"
)

// nextAddressAfter is how long one address is tried alone.
const nextAddressAfter = time.Second

// TuneTransport sets t up for many parallel ranged GETs. An object store limits
// each connection, so they must stay warm, must not be folded into one by
// HTTP/2, and are spread over all of the host's addresses.
//
// Each step of a request may take all of patience, or any time if that is zero.
// The caller's context usually ends it first; these limits are for the dials and
// the calls for credentials that outlive their request.
func TuneTransport(t *http.Transport, patience time.Duration) {
	t.MaxIdleConns = 1024
	t.MaxIdleConnsPerHost = 1024
	t.DisableCompression = true
	t.DialContext = newSpreader(patience).dial
	t.TLSHandshakeTimeout = patience
	t.ResponseHeaderTimeout = patience

	// A clone's TLS settings already offer h2, and a server would take the offer.
	t.ForceAttemptHTTP2 = false
	t.TLSNextProto = map[string]func(string, *tls.Conn) http.RoundTripper{}
	t.TLSClientConfig = cmp.Or(t.TLSClientConfig.Clone(), &tls.Config{})
	t.TLSClientConfig.NextProtos = []string{"http/1.1"}
}

// IsPlainURL reports whether u is an http or https URL with a host, and no user or password.
func IsPlainURL(u *url.URL) bool {
	isWeb := u.Scheme == "http" || u.Scheme == "https"
	return isWeb && u.Host != "" && u.User == nil
}

// A spreader starts each connection at the next of a host's addresses.
type spreader struct {
	lookup   func(ctx context.Context, host string) ([]string, error)
	connect  func(ctx context.Context, network, address string) (net.Conn, error)
	patience time.Duration
	turn     atomic.Uint32
}

func newSpreader(patience time.Duration) *spreader {
	dialer := &net.Dialer{KeepAlive: 30 * time.Second}
	return &spreader{lookup: net.DefaultResolver.LookupHost, connect: dialer.DialContext, patience: patience}
}

func (s *spreader) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if s.patience > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.patience)
		defer cancel()
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	addrs, err := s.lookup(ctx, host)
	if err != nil {
		return nil, err
	}
	if len(addrs) == 0 {
		return nil, &net.DNSError{Err: "no address", Name: host}
	}
	return s.connectFirst(ctx, network, s.rotate(addrs), port)
}

// rotate turns only within the family that the resolver put first, which is the
// usable one. The other would cost each connection a wait where IPv6 is broken.
func (s *spreader) rotate(addrs []string) []string {
	preferred := 1
	for preferred < len(addrs) && isV4(addrs[preferred]) == isV4(addrs[0]) {
		preferred++
	}
	first := s.turn.Add(1) % uint32(preferred)
	return slices.Concat(addrs[first:preferred], addrs[:first], addrs[preferred:])
}

// connectFirst gives the first connection that is made. An address that is slow
// is not given up, since all may be; the next is tried beside it.
func (s *spreader) connectFirst(ctx context.Context, network string, addrs []string, port string) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	made, failed := make(chan net.Conn), make(chan error, len(addrs))
	try := func(addr string) {
		conn, err := s.connect(ctx, network, net.JoinHostPort(addr, port))
		if err != nil {
			failed <- err
			return
		}
		select {
		case made <- conn:
		case <-ctx.Done():
			conn.Close()
			failed <- ctx.Err()
		}
	}
	var firstErr error
	for started, failures := 0, 0; failures < len(addrs); {
		var slow <-chan time.Time
		if started < len(addrs) {
			go try(addrs[started])
			started++
			slow = time.After(nextAddressAfter)
		}
		select {
		case conn := <-made:
			return conn, nil
		case err := <-failed:
			firstErr = cmp.Or(firstErr, err)
			failures++
		case <-slow:
		}
	}
	return nil, firstErr
}

func isV4(addr string) bool { return net.ParseIP(addr).To4() != nil }
