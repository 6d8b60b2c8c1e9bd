package e2e

// What a source has sent, as the source saw it.

import (
	"fmt"
	"net/http"
	"slices"
	"sync"
	"testing"

	"stoke.dev/stoke/internal/sim/s3stub"
)

// tally gives how many different bytes some requests got, and how many of the requests got
// a byte that an earlier one had.
func tally(requests []s3stub.Request) (distinct int64, repeats int64) {
	type span struct{ off, end int64 }
	covered := map[string][]span{} // By key. No two spans of a key overlap.
	for _, r := range requests {
		if r.Kind != "get" || r.Bytes == 0 {
			continue
		}
		merged := span{r.Offset, r.Offset + r.Bytes}
		var apart []span
		for _, s := range covered[r.Key] {
			if s.end <= r.Offset || s.off >= r.Offset+r.Bytes {
				apart = append(apart, s)
				continue
			}
			distinct -= s.end - s.off
			merged = span{min(merged.off, s.off), max(merged.end, s.end)}
		}
		if len(apart) < len(covered[r.Key]) {
			repeats++
		}
		distinct += merged.end - merged.off
		covered[r.Key] = append(apart, merged)
	}
	return distinct, repeats
}

// mustHaveFetchedOnce checks that a source sent exactly want different bytes, each once. A starved
// machine provokes hedges, so each of those excuses one request for bytes that another also got.
func (n *node) mustHaveFetchedOnce(requests []s3stub.Request, want int64) {
	n.t.Helper()
	distinct, repeats := tally(requests)
	if distinct != want {
		n.t.Errorf("the source sent %d different bytes; want %d", distinct, want)
	}
	if hedges := n.status().Origin.Hedges; repeats > hedges {
		n.t.Errorf("%d requests got bytes again, and only %d were hedges", repeats, hedges)
	}
}

func TestTheTallyOfRequests(t *testing.T) {
	get := func(key string, off, n int64) s3stub.Request {
		return s3stub.Request{Kind: "get", Key: key, Offset: off, Bytes: n}
	}
	distinct, repeats := tally([]s3stub.Request{
		get("a", 0, 10), get("a", 10, 10), get("a", 30, 10), get("b", 0, 10), get("a", 5, 0),
		get("a", 15, 20), get("b", 9, 1),
	})
	if distinct != 50 || repeats != 2 {
		t.Errorf("got %d bytes and %d repeats", distinct, repeats)
	}
}

// A transferLog records what a Hub's file server sends.
type transferLog struct {
	mu       sync.Mutex
	requests []s3stub.Request
}

// record is a Fault that changes nothing.
func (l *transferLog) record(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
	l.mu.Lock()
	logged := &loggedResponse{ResponseWriter: w, log: l, index: len(l.requests)}
	l.requests = append(l.requests, s3stub.Request{Kind: "get", Key: r.URL.Path})
	_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d", &l.requests[logged.index].Offset)
	l.mu.Unlock()
	next.ServeHTTP(logged, r)
	return true
}

func (l *transferLog) Requests() []s3stub.Request {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.requests)
}

type loggedResponse struct {
	http.ResponseWriter
	log     *transferLog
	index   int
	refused bool
}

func (w *loggedResponse) WriteHeader(status int) {
	w.refused = status >= http.StatusMultipleChoices
	w.ResponseWriter.WriteHeader(status)
}

func (w *loggedResponse) Write(p []byte) (int, error) {
	if !w.refused {
		w.log.mu.Lock()
		w.log.requests[w.index].Bytes += int64(len(p))
		w.log.mu.Unlock()
	}
	return w.ResponseWriter.Write(p)
}
