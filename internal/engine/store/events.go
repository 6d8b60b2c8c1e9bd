package store

// The cache says what has happened to a blob, and the store finds the revisions that
// have it. Nothing here looks at any other file.

import (
	"maps"
	"slices"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
)

// index enters a revision in the ledger. s.mu is held, as for unindex.
func (s *Store) index(e *entry) {
	e.owner = s.ledgerTenants.Owner(e.Name)
	s.ledger.Add(e, e.owner.Name, slices.Collect(maps.Values(e.ids)))
	s.reservePins(e.Name)
	s.unchecked[e] = true // It may have blobs that another revision completed.
	s.doubtful[e] = true
}

func (s *Store) unindex(e *entry) {
	s.ledger.Remove(e)
	s.reservePins(e.Name)
	delete(s.unchecked, e)
	delete(s.doubtful, e)
}

// followTenants gives the revisions their new owners after a reload. s.handling is held.
func (s *Store) followTenants() {
	table := s.tenants()
	if table == s.ledgerTenants {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ledgerTenants = table
	for _, e := range s.entries {
		before := e.owner
		e.owner = table.Owner(e.Name)
		if e.owner.Name != before.Name {
			s.ledger.Add(e, e.owner.Name, slices.Collect(maps.Values(e.ids)))
		}
	}
}

// OnCondemned names the function that is told of each revision whose weights were found
// wrong, after they may have been read. It must drop their copies, and not call the store.
func (s *Store) OnCondemned(drop func(name, revision string)) {
	s.handling.Lock()
	defer s.handling.Unlock()
	s.condemned = drop
}

// followEvents runs until the store closes.
func (s *Store) followEvents(waiting <-chan struct{}) {
	for {
		select {
		case <-waiting:
			s.handleEvents()
		case <-s.ctx.Done():
			return
		}
	}
}

// handleEvents returns once every event so far has been handled, here or by another
// caller. So what has been condemned by then is given to no later attach.
func (s *Store) handleEvents() {
	s.handling.Lock()
	defer s.handling.Unlock()
	s.followTenants()
	var wrong []*entry
	for _, id := range s.cache.TakeEvents(cache.Resized) {
		s.resized(id)
	}
	for _, id := range s.cache.TakeEvents(cache.Completed) {
		s.completed(id)
	}
	for _, id := range s.cache.TakeEvents(cache.Invalidated) {
		wrong = append(wrong, slices.DeleteFunc(s.ledger.Blob(id).Users, func(e *entry) bool { return !e.hasWeightsIn(id) })...)
	}
	for _, e := range wrong {
		s.condemned(e.Name, e.Revision)
	}
}

func (s *Store) resized(id cache.ID) {
	disk := s.cache.Info(id).DiskBytes
	s.ledger.Resize(id, disk)
	if disk > 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.ledger.Blob(id).Users {
		s.doubtful[e] = true
	}
}

// completed has the blob checked along with the revision that used it last.
func (s *Store) completed(id cache.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if users := s.ledger.Blob(id).Users; len(users) > 0 {
		s.unchecked[slices.MaxFunc(users, func(a, b *entry) int { return a.LastUsed.Compare(b.LastUsed) })] = true
	}
}

func (e *entry) hasWeightsIn(id cache.ID) bool {
	return slices.ContainsFunc(e.Files, func(f model.File) bool { return e.ids[f.Path] == id && model.IsWeights(f) })
}
