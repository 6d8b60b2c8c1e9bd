package hf

// The Hub's rate limits.

import (
	"fmt"
	"net/http"
	"regexp"
	"time"

	"stoke.dev/stoke/internal/origin"
)

// A bucket is a kind of call that the Hub limits apart from the others.
type bucket string

const (
	apiCalls  bucket = "API calls"
	fileCalls bucket = "file requests"
)

const (
	minPause = time.Second
	maxPause = time.Hour
)

// A pause is a time in which a bucket gets no request.
type pause struct {
	until  time.Time
	stated bool // The Hub said how long.
}

// paused gives the refusal that a request would get now, or nil.
func (s *Source) paused(c call) error {
	s.mu.Lock()
	p := s.pauses[c.bucket]
	s.mu.Unlock()
	left := time.Until(p.until)
	if left <= 0 {
		return nil
	}
	if !p.stated {
		left = 0
	}
	return limited(c, left)
}

// beginPause takes note of a 429.
func (s *Source) beginPause(c call, header http.Header) error {
	now := time.Now()
	wait := pauseOf(header, now)
	s.mu.Lock()
	defer s.mu.Unlock()
	if until := now.Add(max(wait, minPause)); until.After(s.pauses[c.bucket].until) {
		s.pauses[c.bucket] = pause{until: until, stated: wait > 0}
	}
	return limited(c, wait)
}

// limited holds back only the file that it is for: those that have a link do not need the Hub.
func limited(c call, wait time.Duration) error {
	var length string
	if wait > 0 {
		length = fmt.Sprint(" for ", wait.Round(time.Second))
	}
	cause := fmt.Sprintf("hf://%s: the Hub's rate limit on %s is used up%s; an HF_TOKEN raises it", c.repo, c.bucket, length)
	return &origin.Error{Cause: cause, Busy: true, After: wait, OneFile: true}
}

var (
	anyReset   = regexp.MustCompile(`;\s*t=(\d{1,9})\b`)
	spentReset = regexp.MustCompile(`;\s*r=0\s*` + anyReset.String()) // The header may list several buckets.
)

// pauseOf reads how long a 429 asks for. It is zero if the reply does not say.
func pauseOf(header http.Header, now time.Time) time.Duration {
	return statedDelay(header, now, spentReset, anyReset)
}

// outageOf is pauseOf for a 503. Any reply may say when a limit resets, so only one that is spent counts.
func outageOf(header http.Header, now time.Time) time.Duration {
	return statedDelay(header, now, spentReset)
}

// statedDelay reads Retry-After, or else the first of the resets that RateLimit has.
func statedDelay(header http.Header, now time.Time, resets ...*regexp.Regexp) time.Duration {
	text := header.Get("Retry-After")
	for _, reset := range resets {
		found := reset.FindStringSubmatch(header.Get("RateLimit"))
		if text == "" && found != nil {
			text = found[1]
		}
	}
	return min(origin.Delay(text, now), maxPause)
}
