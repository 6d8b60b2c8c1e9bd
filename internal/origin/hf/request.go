package hf

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"stoke.dev/stoke/internal/origin"
)

const (
	maxRedirects = 10
	maxPage      = 64 << 20
	maxQuiet     = time.Hour
)

// token is read at each request, so a new login needs no restart.
func token() string {
	if text := strings.TrimSpace(os.Getenv("HF_TOKEN")); text != "" {
		return text
	}
	cache, _ := os.UserCacheDir()
	text, _ := os.ReadFile(cmp.Or(os.Getenv("HF_TOKEN_PATH"), filepath.Join(cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cache, "huggingface")), "token")))
	return strings.TrimSpace(strings.TrimPrefix(string(text), "\uFEFF"))
}

// url joins parts that are escaped already.
func (s *Source) url(parts ...string) *url.URL {
	u := *s.endpoint
	u.RawPath = u.EscapedPath() + "/" + strings.Join(parts, "/")
	u.Path, _ = url.PathUnescape(u.RawPath)
	return &u
}

func (s *Source) isHub(u *url.URL) bool {
	return u.Scheme == s.endpoint.Scheme && strings.EqualFold(u.Host, s.endpoint.Host)
}

// ask is the one place where the token is sent. It follows redirects inside the Hub,
// and gives a success, or the redirect that leaves it.
func (s *Source) ask(ctx context.Context, repo, method string, u *url.URL, header http.Header) (*http.Response, error) {
	for range maxRedirects {
		s.mu.Lock()
		wait := time.Until(s.quiet)
		s.mu.Unlock()
		if wait > 0 {
			return nil, limited(repo, wait)
		}
		req := newRequest(ctx, method, u, header)
		if token := token(); token != "" {
			req.Header.Set("Authorization", "Bearer "+token)
		}
		resp, err := s.hub.Do(req)
		if err != nil {
			return nil, unreachable(ctx, repo, u, err)
		}
		if resp.StatusCode >= 400 {
			defer resp.Body.Close()
			return nil, s.explain(repo, resp)
		}
		if u, err = resp.Location(); resp.StatusCode < 300 || err != nil || !s.isHub(u) {
			return resp, nil
		}
		resp.Body.Close()
	}
	return nil, s.notTheHub(repo)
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
	resp, err := s.ask(ctx, repo, http.MethodGet, u, nil)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxPage))
	if err != nil {
		return nil, unreachable(ctx, repo, u, err)
	} else if resp.StatusCode != http.StatusOK || json.Unmarshal(body, into) != nil {
		return nil, s.notTheHub(repo)
	}
	link := nextLink.FindStringSubmatch(strings.Join(resp.Header.Values("Link"), ","))
	if link == nil {
		return nil, nil
	}
	next, err := resp.Request.URL.Parse(link[1])
	if err != nil {
		return nil, s.notTheHub(repo)
	} else if !s.isHub(next) {
		same := *resp.Request.URL
		same.RawQuery, next = next.RawQuery, &same
	}
	return next, nil
}

func (s *Source) notTheHub(repo string) error {
	return &origin.Error{Final: true, Cause: fmt.Sprintf("hf://%s: the answer of %s is not a Hub's; check --hf-endpoint", repo, s.endpoint)}
}

// unreachable leaves out the URL, which may be signed.
func unreachable(ctx context.Context, repo string, u *url.URL, err error) error {
	if sent, ok := errors.AsType[*url.Error](err); ok {
		err = sent.Err
	}
	return &origin.Error{Cause: fmt.Sprintf("hf://%s: cannot reach %s (%v); check --hf-endpoint and the network", repo, u.Host, cmp.Or(context.Cause(ctx), err))}
}

func limited(repo string, wait time.Duration) error {
	return &origin.Error{Busy: true, After: wait, Cause: fmt.Sprintf("hf://%s: the Hub's rate limit is used up for %v; an HF_TOKEN raises it", repo, wait.Round(time.Second))}
}

var errNoEntry = errors.New("the commit has no such file")

// explain is the one place where the Hub's refusal becomes a cause and a fix.
func (s *Source) explain(repo string, resp *http.Response) error {
	code, status := resp.Header.Get("X-Error-Code"), resp.StatusCode
	final := func(code, format string, args ...any) error {
		return &origin.Error{Final: true, Code: code, Cause: "hf://" + repo + ": " + fmt.Sprintf(format, args...)}
	}
	switch {
	case status == http.StatusTooManyRequests:
		wait := pauseOf(resp.Header, time.Now())
		s.mu.Lock()
		defer s.mu.Unlock()
		s.quiet = time.Now().Add(wait)
		return limited(repo, wait)
	case code == origin.GatedRepo:
		return final(code, "the repo is gated; accept its terms at %s/%s, and give the daemon that account's HF_TOKEN", s.endpoint, repo)
	case code == origin.RevisionNotFound:
		return final(code, "the repo has no such branch, tag or commit; check what follows the @")
	case code == "EntryNotFound":
		return errNoEntry
	case strings.Contains(resp.Header.Get("X-Error-Message"), "Invalid credentials"):
		return final("", "the Hub does not accept the token; check HF_TOKEN, or the token file")
	case code == origin.RepoNotFound || status == http.StatusUnauthorized || status == http.StatusNotFound:
		return final(origin.RepoNotFound, "the repo is missing or private; check its name, and that the daemon's HF_TOKEN may read it")
	case status == http.StatusForbidden:
		return final("", "the Hub refuses the request; check that HF_TOKEN may read this repo")
	}
	return &origin.Error{Final: status < 500 && status != http.StatusRequestTimeout, Cause: fmt.Sprintf("hf://%s: the Hub failed (HTTP %d); check its health, and --hf-endpoint", repo, status)}
}

var resetField = regexp.MustCompile(`;\s*t=(\d{1,9})\b`)

// pauseOf reads how long a 429 asks for.
func pauseOf(header http.Header, now time.Time) time.Duration {
	wait, text := time.Second, header.Get("Retry-After")
	if m := resetField.FindStringSubmatch(header.Get("RateLimit")); m != nil && text == "" {
		text = m[1]
	}
	if seconds, err := strconv.ParseInt(text, 10, 32); err == nil {
		wait = time.Duration(seconds) * time.Second
	} else if until, err := http.ParseTime(text); err == nil {
		wait = until.Sub(now)
	}
	return min(max(wait, time.Second), maxQuiet)
}
