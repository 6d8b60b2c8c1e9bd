package store

// The cache says what has happened to a blob, and the store finds the revisions that
// have it. Nothing here looks at any other file.

import (
	"slices"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/model"
)

// index records which blobs a revision has. s.mu is held, as for unindex.
func (s *Store) index(e *entry) {
	for _, id := range e.ids {
		users := s.users[id]
		if len(users) == 0 || users[len(users)-1] != e { // A Hub's repo may have one blob twice.
			s.users[id] = append(users, e)
		}
	}
	s.unchecked[e] = true // It may have blobs that another revision completed.
}

func (s *Store) unindex(e *entry) {
	for _, id := range e.ids {
		s.users[id] = slices.DeleteFunc(s.users[id], func(other *entry) bool { return other == e })
		if len(s.users[id]) == 0 {
			delete(s.users, id)
		}
	}
	delete(s.unchecked, e)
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
	events := s.cache.TakeEvents()
	if len(events) == 0 {
		return
	}
	var wrong []*entry
	s.mu.Lock()
	for _, event := range events {
		users := s.users[event.ID]
		switch {
		case len(users) == 0:
		case event.Kind == cache.Completed:
			s.unchecked[slices.MaxFunc(users, func(a, b *entry) int { return a.LastUsed.Compare(b.LastUsed) })] = true
		case event.Kind == cache.Invalidated:
			wrong = append(wrong, slices.DeleteFunc(slices.Clone(users), func(e *entry) bool { return !e.hasWeightsIn(event.ID) })...)
		}
	}
	s.mu.Unlock()
	for _, e := range wrong {
		s.condemned(e.Name, e.Revision)
	}
}

func (e *entry) hasWeightsIn(id cache.ID) bool {
	return slices.ContainsFunc(e.Files, func(f model.File) bool { return e.ids[f.Path] == id && model.IsWeights(f) })
}
