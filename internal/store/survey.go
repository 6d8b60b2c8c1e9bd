package store

import (
	"maps"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/evict"
)

// A survey sorts the blobs that are not kept by what may be done to them.
type survey struct {
	kept    map[cache.ID]int64
	idle    []evict.Candidate
	blobsOf map[string][]cache.ID // Of each idle candidate.
	active  []cache.ID            // Of models in use. They go only piece by piece, and last.
	window  []cache.ID            // Those of active that are read through the window.
	spared  int64                 // The bytes of other tenants' shares.
}

// strays names the blobs that no known model has.
const strays = ""

func (s *Store) survey(c claimant) *survey {
	v := &survey{blobsOf: map[string][]cache.ID{}}
	unowned := map[cache.ID]bool{}
	for _, id := range s.cache.IDs() {
		unowned[id] = true
	}
	type snapshot struct {
		evict.Candidate
		ids                    []cache.ID
		busy, windowed, spared bool
	}
	var models []*snapshot
	s.mu.Lock()
	v.kept = s.kept(nil)
	spared := s.spared(c)
	for key, e := range s.entries {
		owner := s.tenants().Owner(e.Name)
		m := &snapshot{
			Candidate: evict.Candidate{Name: key, Priority: owner.Priority, Starts: e.Starts, LastUsed: e.LastUsed, Outdated: e.Outdated, Loading: e.load.Running(time.Now())},
			busy:      e.busy(), windowed: e.Windowed, spared: spared(owner),
		}
		for _, id := range e.ids {
			if unowned[id] {
				m.ids = append(m.ids, id)
			}
		}
		models = append(models, m)
	}
	s.mu.Unlock()

	// Revisions share unchanged files. Such a file goes with the one that stays longest.
	for _, m := range models {
		m.busy = m.busy || slices.ContainsFunc(m.ids, s.cache.InUse)
	}
	slices.SortFunc(models, func(a, b *snapshot) int {
		if a.spared != b.spared {
			return before(a.spared)
		} else if a.busy != b.busy {
			return before(a.busy)
		} else if a.Outdated != b.Outdated {
			return before(b.Outdated)
		}
		return b.LastUsed.Compare(a.LastUsed)
	})
	for _, m := range append(models, &snapshot{Candidate: evict.Candidate{Name: strays, Outdated: true}, ids: slices.Collect(maps.Keys(unowned)), spared: c.ownOnly}) {
		for _, id := range m.ids {
			_, kept := v.kept[id]
			switch mine := unowned[id]; {
			case !mine || kept:
			case m.spared:
				v.spared += s.cache.Info(id).DiskBytes
			case !m.busy:
				v.blobsOf[m.Name] = append(v.blobsOf[m.Name], id)
				m.Bytes += s.cache.Info(id).DiskBytes
			case m.windowed:
				v.window = append(v.window, id)
				fallthrough
			default:
				v.active = append(v.active, id)
			}
			delete(unowned, id)
		}
		if m.Bytes > 0 {
			v.idle = append(v.idle, m.Candidate)
		}
	}
	return v
}

func before(first bool) int {
	if first {
		return -1
	}
	return 1
}
