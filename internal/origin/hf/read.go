package hf

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/internal/origin"
)

const (
	resolveLimit = 10 * time.Second
	maxLinks     = 4096
	maxSkip      = 64 << 20 // How far into a file a read can start when the server ignores Range.
	// failFor is how long a failure stands, so that ranges and readers share it.
	failFor = time.Second
)

// A link is where one file's bytes are: a signed URL, or the Hub itself.
type link struct {
	found   chan struct{} // Closed once url or err is set.
	renewal bool          // It replaces one that was refused.

	// Guarded by s.mu.
	url    *url.URL
	err    error
	failed time.Time
	worked bool
}

// Read implements origin.Source.
func (s *Source) Read(ctx context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	repo, _, _, _ := s.split(obj.Key)
	header := http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", off, off+n-1)}}
	for refused := (*link)(nil); ; {
		l, u, err := s.link(ctx, obj, refused)
		if err != nil {
			return nil, err
		}
		resp, err := s.get(ctx, repo, u, header)
		if err != nil {
			return nil, s.vanished(obj, err)
		}
		if resp.StatusCode/100 == 2 {
			s.mu.Lock()
			l.worked = true
			s.mu.Unlock()
			if err := align(resp, obj, off); err != nil {
				resp.Body.Close()
				return nil, err
			}
			return origin.Exactly(resp.Body, n), nil
		}
		failure := refusal(obj.Key, resp)
		if !failure.Final {
			return nil, failure
		}
		// The link may only have expired. If its successor is refused too, that is the answer.
		s.mu.Lock()
		lasting := l.renewal && !l.worked
		if lasting {
			l.err, l.failed = failure, time.Now()
		}
		s.mu.Unlock()
		if refused = l; lasting {
			return nil, failure
		}
	}
}

func (s *Source) get(ctx context.Context, repo string, u *url.URL, header http.Header) (*http.Response, error) {
	if s.isHub(u) {
		resp, err := s.ask(ctx, repo, http.MethodGet, u, header)
		if err != nil {
			return nil, err
		} else if u, err = resp.Location(); resp.StatusCode < 300 || err != nil {
			return resp, nil
		}
		resp.Body.Close()
	}
	resp, err := s.cdn.Do(newRequest(ctx, http.MethodGet, u, header))
	if err != nil {
		return nil, unreachable(ctx, repo, u, err)
	}
	return resp, nil
}

// link gives a file's link, other than the one refused. All who need one share a request.
func (s *Source) link(ctx context.Context, obj origin.Object, refused *link) (*link, *url.URL, error) {
	key := obj.Key + "\x00" + obj.Version
	s.mu.Lock()
	l := s.links[key]
	if l == nil || l == refused && l.err == nil || l.err != nil && time.Since(l.failed) > failFor {
		if len(s.links) >= maxLinks {
			clear(s.links)
		}
		l = &link{found: make(chan struct{}), renewal: l != nil}
		s.links[key] = l
		go func() {
			u, err := s.resolve(obj)
			s.mu.Lock()
			defer s.mu.Unlock()
			l.url, l.err, l.failed = u, s.vanishedLocked(obj, err), time.Now()
			close(l.found)
		}()
	}
	s.mu.Unlock()
	select {
	case <-l.found:
	case <-ctx.Done():
		return nil, nil, context.Cause(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return l, l.url, l.err
}

// resolve takes the commit, hash and size from the Hub's own answer. A CDN's ETag is no hash.
func (s *Source) resolve(obj origin.Object) (*url.URL, error) {
	ctx, cancel := context.WithTimeout(context.Background(), resolveLimit)
	defer cancel()
	repo, _, path, _ := s.split(obj.Key)
	content, commit := origin.SplitVersion(obj.Version)
	parts := []string{repo, "resolve", commit}
	for part := range strings.SplitSeq(path, "/") {
		parts = append(parts, url.PathEscape(part))
	}
	resp, err := s.ask(ctx, repo, http.MethodHead, s.url(parts...), nil)
	if err != nil {
		return nil, err
	}
	resp.Body.Close()
	for name, want := range map[string]string{"X-Repo-Commit": commit, "X-Linked-Etag": content.Hex, "X-Linked-Size": fmt.Sprint(obj.Size)} {
		if got := strings.Trim(strings.TrimPrefix(resp.Header.Get(name), "W/"), `"`); got != "" && want != "" && got != want {
			return nil, &origin.Error{Final: true, Cause: fmt.Sprintf("hf://%s: the Hub's %s for %s is not that of its own tree; check --hf-endpoint", repo, name, path)}
		}
	}
	if resp.StatusCode < 300 {
		return resp.Request.URL, nil
	}
	u, err := resp.Location()
	if err != nil {
		return nil, s.notTheHub(repo)
	}
	return u, nil
}

func (s *Source) vanished(obj origin.Object, err error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.vanishedLocked(obj, err)
}

// vanishedLocked turns a commit that has gone, as after a squash, into ErrChanged.
func (s *Source) vanishedLocked(obj origin.Object, err error) error {
	if e, ok := errors.AsType[*origin.Error](err); !errors.Is(err, errNoEntry) && (!ok || e.Code != origin.RevisionNotFound) {
		return err
	}
	repo, _, _, _ := s.split(obj.Key)
	_, commit := origin.SplitVersion(obj.Version)
	delete(s.trees, repo+"@"+commit)
	return fmt.Errorf("hf://%s no longer has commit %s: %w", repo, commit, origin.ErrChanged)
}

var (
	markup  = regexp.MustCompile(`<[^>]*>`)
	longRun = regexp.MustCompile(`\S*[?=&]\S*|\S{32,}`)
)

// refusal gives a file server's reason, without the link's signature, which it may repeat.
func refusal(key string, resp *http.Response) *origin.Error {
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, 4096)) // The status alone will do.
	reason := markup.ReplaceAllString(string(body), " ")
	for _, value := range slices.Concat(slices.Collect(maps.Values(resp.Request.URL.Query()))...) {
		if len(value) > 3 {
			reason = strings.NewReplacer(value, "…", url.QueryEscape(value), "…").Replace(reason)
		}
	}
	reason = strings.Join(strings.Fields(longRun.ReplaceAllString(reason, "…")), " ")
	status := resp.StatusCode
	e := &origin.Error{Cause: fmt.Sprintf("%s: %s refuses the Hub's link (HTTP %d: %.200q); check this machine's clock and proxy", key, resp.Request.URL.Host, status, reason)}
	if e.Busy = status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable; status == http.StatusTooManyRequests {
		e.After = pauseOf(resp.Header, time.Now())
	}
	e.Final = !e.Busy && status < 500 && status != http.StatusRequestTimeout
	return e
}

// align proves that the reply is of a file of this size, and leaves its body at off.
func align(resp *http.Response, obj origin.Object, off int64) error {
	first, last, size := int64(0), resp.ContentLength-1, resp.ContentLength
	var err error
	if resp.StatusCode == http.StatusPartialContent {
		_, err = fmt.Sscanf(resp.Header.Get("Content-Range"), "bytes %d-%d/%d", &first, &last, &size)
	} else if size < 0 && off == 0 && obj.Size <= 1<<20 { // A small file, in chunks. Its hash will tell.
		size = obj.Size
	}
	if err != nil || size != obj.Size || first < 0 || first > off || off-first > maxSkip {
		return &origin.Error{Cause: fmt.Sprintf("%s: %s did not send the range asked for; check any proxy before it", obj.Key, resp.Request.URL.Host)}
	}
	_, err = io.CopyN(io.Discard, origin.Exactly(resp.Body, obj.Size), off-first)
	return err
}
