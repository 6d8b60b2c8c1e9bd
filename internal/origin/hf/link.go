package hf

// Where a file's bytes are. The Hub is asked once a file, by HEAD and with no Range,
// since a link that is resolved with one serves no other.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"stoke.dev/stoke/internal/origin"
)

const (
	maxLinks = 4096
	// failFor is how long a failure stands, so that ranges and readers share it.
	failFor = time.Second
	// askAgainAfter is the longest that a new read joins a resolve without racing it.
	askAgainAfter = 5 * time.Second
)

// A place is the Hub's answer about one file.
type place struct {
	url    *url.URL // A signed one, or the Hub itself.
	sha256 string   // If the Hub gave it.
}

// A link is one file's place, for as long as that works.
type link struct {
	found   chan struct{} // Closed once place or err is set.
	renewal bool          // It replaces one that was refused.

	// Guarded by s.mu.
	place    place
	err      error
	asked    time.Time
	answered time.Time
	worked   bool
}

// isSpentLocked reports whether the Hub must be asked anew.
func (l *link) isSpentLocked(refused *link) bool {
	if l.err == nil {
		return l == refused
	}
	if e, ok := errors.AsType[*origin.Error](l.err); ok && e.OneFile {
		return true // The bucket's pause holds requests back, and knows how much of it is left.
	}
	return time.Since(l.answered) > failFor
}

// link gives a file's link, other than the one refused. All who need one share a request.
func (s *Source) link(ctx context.Context, obj origin.Object, refused *link) (*link, place, error) {
	key := obj.Key + "\x00" + obj.Version
	s.mu.Lock()
	l := s.links[key]
	if l == nil || l.isSpentLocked(refused) {
		if len(s.links) >= maxLinks {
			clear(s.links)
		}
		l = &link{found: make(chan struct{}), renewal: l != nil}
		s.links[key] = l
	}
	if l.answered.IsZero() && time.Since(l.asked) > min(askAgainAfter, s.patience/4) {
		l.asked = time.Now()
		go s.find(l, obj)
	}
	s.mu.Unlock()
	select {
	case <-l.found:
	case <-ctx.Done():
		return nil, place{}, context.Cause(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return l, l.place, l.err
}

// find runs on no reader's context, since they share it. The first answer stands.
func (s *Source) find(l *link, obj origin.Object) {
	ctx, cancel := context.WithTimeoutCause(context.Background(), s.patience, fmt.Errorf("no answer for %v", s.patience))
	defer cancel()
	found, err := s.resolve(ctx, obj)
	err = s.vanished(obj, err)
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.answered.IsZero() {
		l.place = found
		l.err = err
		l.answered = time.Now()
		close(l.found)
	}
}

// resolve takes the commit, hash and size from the Hub's own answer. A CDN's ETag is no hash.
func (s *Source) resolve(ctx context.Context, obj origin.Object) (place, error) {
	repo, _, path, _ := s.split(obj.Key)
	content, commit := splitVersion(obj.Version)
	parts := []string{repo, "resolve", commit}
	for part := range strings.SplitSeq(path, "/") {
		parts = append(parts, url.PathEscape(part))
	}
	resp, err := s.ask(ctx, call{repo: repo, bucket: fileCalls, method: http.MethodHead}, s.url(parts...))
	if err != nil {
		return place{}, err
	}
	resp.Body.Close()
	header := func(name string) string { return strings.Trim(strings.TrimPrefix(resp.Header.Get(name), "W/"), `"`) }
	for name, want := range map[string]string{"X-Repo-Commit": commit, "X-Linked-Etag": content.Hex, "X-Linked-Size": fmt.Sprint(obj.Size)} {
		if got := header(name); got != "" && want != "" && got != want {
			cause := fmt.Sprintf("hf://%s: the Hub's %s for %s is not that of its own tree; check --hf-endpoint", repo, name, path)
			return place{}, &origin.Error{Final: true, Cause: cause}
		}
	}
	if resp.StatusCode < 300 {
		return place{url: resp.Request.URL}, nil
	}
	u, err := resp.Location()
	if err != nil {
		return place{}, s.notTheHub(repo, resp.Request.URL)
	}
	found := place{url: u}
	if sum := header("X-Linked-Etag"); isHex(sum, 64) {
		found.sha256 = sum
	}
	return found, nil
}

// vanished turns a commit that has gone, as after a squash, into ErrChanged.
func (s *Source) vanished(obj origin.Object, err error) error {
	e, explained := errors.AsType[*origin.Error](err)
	gone := errors.Is(err, errNoEntry) || explained && e.Code == origin.RevisionNotFound
	if !gone {
		return err
	}
	repo, _, _, _ := s.split(obj.Key)
	_, commit := splitVersion(obj.Version)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.trees, repo+"@"+commit)
	return fmt.Errorf("hf://%s no longer has commit %s: %w", repo, commit, origin.ErrChanged)
}
