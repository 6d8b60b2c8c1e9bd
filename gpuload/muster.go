package gpuload

// Before its first read, a scan waits for the rest of a slicing's ranks, so that none needs a second round.

import (
	"context"
	"slices"
	"time"
)

const (
	// nextRankWithin is how long a scan waits for one more rank to ask. The rest may be on another node.
	nextRankWithin = 250 * time.Millisecond
	// musterLimit bounds the whole wait. A rank that has asked may need seconds to get its arena,
	// since that can take an eviction, or a GPU's first context.
	musterLimit = 5 * time.Second
)

// expect tells the scan of a load that joins once it has an arena. The load calls ended when it is over.
func (s *scan) expect() (ended func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.expected++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.expected--
		signal(s.changed)
	}
}

// muster returns once every rank has joined, or no more seem to be coming.
func (s *scan) muster(ctx context.Context) {
	if s.spans == 1 { // To read it again costs less than to wait.
		return
	}
	ctx, cancel := context.WithTimeout(ctx, musterLimit)
	defer cancel()
	for s.lacksRanks() {
		select {
		case <-s.changed:
		case <-time.After(nextRankWithin):
			if !s.expectsMore() {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

// lacksRanks reports whether a rank's slicing has more ranks than have joined.
func (s *scan) lacksRanks() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.ranks, func(r *rank) bool { return r.ranks > len(s.ranks) })
}

// expectsMore reports whether a load has asked, and has not joined yet.
func (s *scan) expectsMore() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.expected > len(s.ranks)
}
