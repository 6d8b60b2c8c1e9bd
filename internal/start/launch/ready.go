package launch

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"slices"
	"time"

	"stoke.dev/stoke/internal/util/backoff"
)

const (
	probeEvery = 100 * time.Millisecond
	probeLimit = 10 * time.Second
	firstLimit = 20 * time.Millisecond // The command waits for the first probe.
)

// A probe asks whether the engine is ready.
type probe struct {
	url     *url.URL // Nil if nothing says.
	isStale bool     // It said yes before the command began, and has not said no since. So another server answers there.
}

// newProbe comes before the command's start.
func newProbe(u *url.URL) *probe {
	p := &probe{url: u}
	p.isStale = u != nil && Answers(context.Background(), u, firstLimit)
	return p
}

// await reports whether the engine became ready before ctx ended.
func (p *probe) await(ctx context.Context) bool {
	for p.url != nil && backoff.Sleep(ctx, probeEvery) {
		answers := Answers(ctx, p.url, probeLimit)
		if answers && !p.isStale {
			return true
		}
		p.isStale = answers
	}
	return false
}

func (p *probe) explainEnd(wasStopped bool) string {
	switch {
	case p.isStale:
		return "another server answers at the --ready address; give this one a port of its own"
	case p.url != nil:
		return "the command ended before it was ready"
	case wasStopped:
		return "the command was stopped; for a server, give --ready its health URL"
	}
	return "the command failed"
}

// probeClient uses no proxy, and like the kubelet checks no certificate: it sends nothing, and reads only a status.
var probeClient = &http.Client{
	Transport:     &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// Answers reports whether a URL gives 200, or a tcp:// one takes a connection. One with
// only a port is tried at each of this machine's addresses.
func Answers(ctx context.Context, u *url.URL, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if u.Hostname() != "" {
		return answersAt(ctx, u)
	}
	addresses, _ := net.InterfaceAddrs() // With none, nothing answers.
	return slices.ContainsFunc(addresses, func(address net.Addr) bool {
		ip, _, _ := net.ParseCIDR(address.String())
		at := *u
		at.Host = net.JoinHostPort(ip.String(), u.Port())
		return !ip.IsLinkLocalUnicast() && answersAt(ctx, &at)
	})
}

func answersAt(ctx context.Context, u *url.URL) bool {
	if u.Scheme == "tcp" {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", u.Host)
		if err == nil {
			conn.Close()
		}
		return err == nil
	}
	get, _ := http.NewRequestWithContext(ctx, http.MethodGet, u.String(), nil) // It has been parsed.
	resp, err := probeClient.Do(get)
	if err != nil {
		return false
	}
	resp.Body.Close()
	return resp.StatusCode == http.StatusOK
}
