package store

// The node's figures, and the signs that they have changed.

import (
	"sync/atomic"
	"time"

	"stoke.dev/stoke/internal/engine/object"
)

// An Observer is told what a store does for each model. It must not block, or call the store.
type Observer interface {
	Fetched(tenant string, bytes int64, fromPeer bool)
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

type counters struct {
	completeOpens, partialOpens, emptyOpens, readErrors atomic.Int64
}

// Activity gives the counts so far.
func (s *Store) Activity() Activity {
	c := &s.counters
	a := Activity{
		CompleteOpens: c.completeOpens.Load(), PartialOpens: c.partialOpens.Load(), EmptyOpens: c.emptyOpens.Load(),
		Blocked: s.coldStarts.Blocked(), ReadErrors: c.readErrors.Load(), DamagedBytes: s.cache.Damaged(),
	}
	a.Evictions, a.EvictedBytes = s.space.Evictions()
	a.ScrubbedBytes, a.ChecksumFailures = s.checker.Counts()
	return a
}

// OriginBytes counts what has come from the sources.
func (s *Store) OriginBytes() int64 { return s.objects.OriginBytes() }

// Fetches gives the latest fetches, in the order that they ended.
func (s *Store) Fetches() []object.Fetch { return s.objects.Fetches() }

// DiskSpeed is the bytes a second of the last read-ahead from the disk, or 0.
func (s *Store) DiskSpeed() float64 { return s.planner.DiskSpeed() }

// Room is what a new model could take: the capacity less what is pinned or promised.
func (s *Store) Room() int64 { return s.space.Room() }

// TenantBytes gives the disk that each tenant's models take. A file that two tenants share counts for both.
func (s *Store) TenantBytes() map[string]int64 { return s.space.TenantBytes() }

// Changed has a value when what Models gives may have changed, progress aside. It is for one receiver.
func (s *Store) Changed() <-chan struct{} { return s.changed }

// Notify gives Changed a value.
func (s *Store) Notify() {
	s.notifications.Add(1)
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

// Generation changes whenever what Models or Holdings gives may have, progress too. Take it
// before the description that it is to stand for.
func (s *Store) Generation() uint64 {
	return s.notifications.Load() + s.space.Version() + s.objects.Progress()
}
