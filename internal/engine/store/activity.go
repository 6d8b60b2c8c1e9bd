package store

import (
	"io"
	"time"

	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/model"
)

// An Observer is told what a store does for each model. It must not block, or call the store.
type Observer interface {
	Fetched(model string, bytes int64, fromPeer bool)
	Started(model string)
	ColdStarted(took time.Duration)
}

// Activity counts a store's work since it was opened.
type Activity struct {
	CompleteOpens, PartialOpens, EmptyOpens int64

	Blocked                     time.Duration // For each model, the time that any reader of it waited.
	ReadErrors                  int64
	Evictions, EvictedBytes     int64 // To make room.
	ScrubbedBytes, DamagedBytes int64
	ChecksumFailures            int64
}

// Activity gives the counts so far.
func (s *Store) Activity() Activity {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.activity
	a.DamagedBytes = s.cache.Damaged()
	return a
}

func (s *Store) count(change func(*Activity)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.activity)
}

// OriginBytes counts what has come from the sources.
func (s *Store) OriginBytes() int64 { return s.originBytes.Load() }

// A meter counts a body's bytes for its model.
type meter struct {
	io.ReadCloser
	s        *Store
	e        *entry
	fromPeer bool
}

func (m meter) Read(p []byte) (int, error) {
	n, err := m.ReadCloser.Read(p)
	if m.fromPeer {
		m.e.peerBytes.Add(int64(n))
	} else {
		m.e.originBytes.Add(int64(n))
		m.s.originBytes.Add(int64(n))
	}
	m.e.lastByte.Store(time.Now().UnixNano())
	m.s.observer.Fetched(m.e.Name, int64(n), m.fromPeer)
	return n, err
}

// A peerMeter passes on what a peer's body tells the queue.
type peerMeter struct{ meter }

func (m peerMeter) Patient() bool {
	body, ok := m.ReadCloser.(interface{ Patient() bool })
	return ok && body.Patient()
}

// waiting notes that a reader of e waits, until the result is called.
func (s *Store) waiting(e *entry) (done func()) {
	step := func(by int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		now := time.Now()
		if e.waiters > 0 {
			e.blocked += now.Sub(e.waitedTo)
			s.activity.Blocked += now.Sub(e.waitedTo)
		}
		e.waiters, e.waitedTo = e.waiters+by, now
	}
	step(+1)
	return func() { step(-1) }
}

// isLoadOf reports whether using f means that the model is being loaded.
func (e *entry) isLoadOf(f model.File) bool {
	return model.IsWeights(f) || len(e.arranged().Checkpoints) == 0
}

// noteTier counts an open, and follows the cold start that it may begin. s.mu is held.
func (s *Store) noteTier(e *entry, o *object) {
	switch info := s.cache.Info(o.id); {
	case info.CachedBytes == o.size:
		s.activity.CompleteOpens++
		return
	case info.CachedBytes > 0:
		s.activity.PartialOpens++
	default:
		s.activity.EmptyOpens++
	}
	if !e.cold {
		e.cold, e.loadSeen = true, false
		start := coldStart{time.Now(), e.originBytes.Load(), e.peerBytes.Load(), e.blocked}
		s.background(func() {
			for sleep(s.ctx, 100*time.Millisecond) && !s.endColdStart(e, start) {
				continue
			}
		})
	}
}

// A coldStart is an entry's totals at the first open of a file that was not there.
type coldStart struct {
	began                  time.Time
	originBytes, peerBytes int64
	blocked                time.Duration
}

// endColdStart logs a start whose checkpoint is whole, or that has gone quiet. One
// that read only headers or a config was no start.
func (s *Store) endColdStart(e *entry, start coldStart) (ended bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := time.Unix(0, max(e.lastByte.Load(), start.began.UnixNano()))
	m := s.describeLocked(e, e.selected())
	if e.waiters > 0 || (!m.Complete || !e.loadSeen) && (m.Fetching || time.Since(last) < load.Gap) {
		return false
	}
	e.cold = false
	origin, peers, took := e.originBytes.Load()-start.originBytes, e.peerBytes.Load()-start.peerBytes, last.Sub(start.began)
	if e.loadSeen && origin+peers > 0 {
		s.observer.ColdStarted(took)
		s.log.Info("cold start", "model", e.Name, "revision", e.Revision, "tenant", s.tenants().Owner(e.Name).Name,
			"disk_bytes", max(0, m.CachedBytes-origin-peers), "peer_bytes", peers, "origin_bytes", origin,
			"blocked_seconds", (e.blocked - start.blocked).Round(time.Millisecond).Seconds(), "seconds", took.Round(time.Millisecond).Seconds(), "complete", m.Complete)
	}
	return true
}
