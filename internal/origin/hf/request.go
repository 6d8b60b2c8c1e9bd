package hf

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"stoke.dev/stoke/internal/origin"
)

const (
	maxRedirects = 10
	maxPage      = 64 << 20
)

// A call is one question to the Hub.
type call struct {
	repo   string
	bucket bucket
	method string
	header http.Header
}

// url joins parts that are escaped already.
func (s *Source) url(parts ...string) *url.URL {
	u := *s.endpoint
	u.RawPath = u.EscapedPath() + "/" + strings.Join(parts, "/")
	u.Path, _ = url.PathUnescape(u.RawPath)
	return &u
}

func sameServer(a, b *url.URL) bool { return a.Scheme == b.Scheme && strings.EqualFold(a.Host, b.Host) }

func (s *Source) isHub(u *url.URL) bool { return sameServer(u, s.endpoint) }

// ask gives a success, or the redirect to a file server. It follows every other redirect.
func (s *Source) ask(ctx context.Context, c call, u *url.URL) (*http.Response, error) {
	for range maxRedirects {
		resp, err := s.send(ctx, c, u)
		if err != nil {
			return nil, err
		}
		next, err := resp.Location()
		if resp.StatusCode < 300 || err != nil || s.leadsToBytes(c, resp, next) {
			return resp, nil
		}
		resp.Body.Close()
		if u.Scheme == "https" && next.Scheme != "https" { // Anyone on the way could change the hashes.
			cause := fmt.Sprintf("hf://%s: %s points to %s, which is not encrypted; to trust that, make it the --hf-endpoint",
				c.repo, origin.Server(u), origin.Server(next))
			return nil, &origin.Error{Final: true, Cause: cause}
		}
		u = next
	}
	cause := fmt.Sprintf("hf://%s: the redirects of %s have no end; check --hf-endpoint", c.repo, origin.Server(u))
	return nil, &origin.Error{Final: true, Cause: cause}
}

// leadsToBytes tells a file's link from a mirror that passes the question on to another Hub.
func (s *Source) leadsToBytes(c call, resp *http.Response, next *url.URL) bool {
	if c.bucket == apiCalls || s.isHub(next) || sameServer(next, resp.Request.URL) {
		return false
	}
	describesFile := resp.Header.Get("X-Linked-Etag") != "" || resp.Header.Get("X-Linked-Size") != ""
	return describesFile || !strings.Contains(next.Path, "/resolve/")
}

// send is the one place where the token is sent, and only to the endpoint.
func (s *Source) send(ctx context.Context, c call, u *url.URL) (*http.Response, error) {
	if err := s.paused(c); err != nil {
		return nil, err
	}
	req := newRequest(ctx, c.method, u, c.header)
	secret := token()
	if secret != "" && s.isHub(u) {
		req.Header.Set("Authorization", "Bearer "+secret)
	}
	resp, err := s.hub.Do(req)
	if err != nil {
		return nil, unreachable(ctx, c.repo, u, err)
	}
	if resp.StatusCode >= 400 {
		defer resp.Body.Close()
		return nil, s.explain(c, resp, secret)
	}
	return resp, nil
}

func newRequest(ctx context.Context, method string, u *url.URL, header http.Header) *http.Request {
	req := &http.Request{Method: method, URL: u, Header: http.Header{"Accept-Encoding": {"identity"}, "User-Agent": {"stoke"}}}
	maps.Copy(req.Header, header)
	return req.WithContext(ctx)
}

var nextLink = regexp.MustCompile(`<([^>]*)>\s*;\s*rel="?next"?`)

// getJSON also gives the next page, if there is one. A mirror may link to the Hub that
// it mirrors, so a link that leaves the endpoint gives only its query.
func (s *Source) getJSON(ctx context.Context, repo string, u *url.URL, into any) (*url.URL, error) {
	resp, err := s.ask(ctx, call{repo: repo, bucket: apiCalls, method: http.MethodGet}, u)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	answered := resp.Request.URL
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxPage))
	if err != nil {
		return nil, unreachable(ctx, repo, answered, err)
	} else if resp.StatusCode != http.StatusOK || json.Unmarshal(body, into) != nil {
		return nil, s.notTheHub(repo, answered)
	}
	link := nextLink.FindStringSubmatch(strings.Join(resp.Header.Values("Link"), ","))
	if link == nil {
		return nil, nil
	}
	next, err := answered.Parse(link[1])
	if err != nil {
		return nil, s.notTheHub(repo, answered)
	} else if !s.isHub(next) {
		same := *answered
		same.RawQuery = next.RawQuery
		next = &same
	}
	return next, nil
}
