package store

// Housekeeping. It looks only at what has changed since its last turn.

import (
	"cmp"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/prefetch"
)

const (
	tidyEvery = 2 * time.Second
	// keptRevisions is how many of a model's revisions are remembered although the current
	// one has all of their bytes, as it does after a file was added.
	keptRevisions = 16
)

// tidy brings the cache back within its limit, which may have been lowered, or
// within a disk that others have filled. It forgets models that hold nothing.
func (s *Store) tidy() {
	s.room.Lock()
	defer s.room.Unlock()
	s.handleEvents()
	for _, t := range s.tenants().Tenants {
		_ = s.keepToQuota(t, 0, nil, prefetch.Ahead) // The rest is pinned or in use.
	}
	for s.shrink() {
		continue
	}

	s.mu.Lock()
	gone := s.forgettable()
	for _, e := range gone {
		s.forget(e)
	}
	s.mu.Unlock()
	for _, e := range gone {
		for _, id := range e.ids {
			if s.cache.Info(id).DiskBytes == 0 {
				_ = s.cache.Remove(id) // If it is open, it has another user.
			}
		}
	}
}

// shrink frees some of what the cache is over its limit by, and reports whether it did.
func (s *Store) shrink() bool {
	short := -s.cache.Usage().Free
	if short <= 0 {
		return false
	}
	if s.makeRoom(short, nil, false, claimant{Tenant: tenant.Default}) {
		return true
	}
	// An overdraft is its reader's own, and no reason to take from a tenant's share.
	return short > cache.Overdraft && s.makeRoom(short, nil, false, claimant{})
}

// forgettable gives the entries that nothing needs. s.mu is held.
func (s *Store) forgettable() (gone []*entry) {
	superseded := map[string][]*entry{}
	for e := range s.doubtful {
		switch {
		case e.busy() || e.load.Running(time.Now()) || time.Since(e.made) <= time.Minute:
		case len(s.pinsOf(e)) > 0:
			delete(s.doubtful, e)
		case e.isUnusedCollection():
			gone = append(gone, e)
		case s.holdsBytes(e):
			delete(s.doubtful, e)
		case e.Outdated && s.current[e.Name] != nil && s.holdsBytes(s.current[e.Name]):
			superseded[e.Name] = append(superseded[e.Name], e)
		default:
			gone = append(gone, e)
		}
	}
	for _, revisions := range superseded {
		slices.SortFunc(revisions, func(a, b *entry) int { return cmp.Or(b.LastUsed.Compare(a.LastUsed), b.made.Compare(a.made)) })
		gone = append(gone, revisions[min(len(revisions), keptRevisions):]...)
	}
	return gone
}

// holdsBytes reports whether e has anything cached that its successor lacks. s.mu is held.
func (s *Store) holdsBytes(e *entry) bool {
	successor := s.current[e.Name]
	for path, id := range e.ids {
		shared := successor != nil && successor != e && successor.ids[path] == id
		if !shared && s.cache.Info(id).DiskBytes > 0 {
			return true
		}
	}
	return false
}
