package store

// What the record of starts is told, and what it may ask.

import (
	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/starts"
)

// An Attach is a lease of an arena.
type Attach = starts.Attach

// MaxStarts is the most that Starts gives.
const MaxStarts = starts.MaxStarts + starts.MaxRunning

// Starts gives the recent starts, the latest first.
func (s *Store) Starts() []api.Start { return s.starts.List() }

// Attached counts an attach as a start, or as the end of one.
func (s *Store) Attached(a Attach) { s.starts.Attached(s.revisions.Get(a.Model+"@"+a.Revision), a) }

func (s *Store) evictedForRoom(r, needer *revision.Revision) {
	eviction := api.Eviction{Reason: api.EvictedForLimit}
	if needer != nil {
		eviction = api.Eviction{Reason: api.EvictedForRoom, For: needer.ModelName()}
	}
	s.starts.Evicted(r, eviction)
}

// startsView is a starts.Node.
type startsView struct{ s *Store }

func (v startsView) Cached(f revision.File) int64 { return v.s.cache.Info(f.ID).CachedBytes }

func (v startsView) Residency(f revision.File) (int64, bool, error) {
	return v.s.cache.Residency(f.ID, f.Size)
}

func (v startsView) Glimpse(r *revision.Revision) starts.Glimpse {
	t := &r.Traffic
	g := starts.Glimpse{
		Waiting: t.Waiting.Load() > 0, Reading: t.Reading.Load() > 0,
		AtSource: int(t.AtSource.Load()), AtPeers: int(t.AtPeers.Load()), AtDisk: int(t.AtDisk.Load()),
	}
	g.Failed, g.Throttled = v.s.objects.Trouble(r.Source)
	return g
}
