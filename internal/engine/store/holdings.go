package store

// What a node tells the hint service of its cache.

import (
	"cmp"
	"slices"

	"stoke.dev/stoke/internal/engine/model"
)

// A revision may have any number of checkpoints. These bound those that are reported.
const (
	maxHeld     = 128
	maxUncached = 32
)

// A Held is the state of one checkpoint.
type Held struct {
	Model
	Sets []string // See model.Checkpoint.SetNames. Nil for a Holding's own.
}

// A Holding is a revision's selected checkpoint, and those that can be asked for by name.
type Holding struct {
	Held
	// Checkpoints is nil if the selected one is the only one, and is named like its files.
	Checkpoints []Held
}

// Holdings describes every revision that has been seen here lately, cached or not.
func (s *Store) Holdings() []Holding {
	var list []Holding
	s.eachEntry(func(e *entry) {
		if len(e.Files) > 0 && !e.Fragment && !e.isUnusedCollection() {
			list = append(list, Holding{s.held(e, e.selected()), s.heldCheckpoints(e)})
		}
	})
	slices.SortFunc(list, func(a, b Holding) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Revision, b.Revision))
	})
	return list
}

// held is called with s.mu held, as is heldCheckpoints.
func (s *Store) held(e *entry, c model.Choice) Held {
	selected := e.selection(c)
	h := Held{Model: s.measure(e, c)}
	if c.All { // It has more than the model, and is no worse for lacking one more adapter.
		h.Digest = e.selection(model.Choice{}).digest
	}
	for l := range e.tasks {
		isMeant := l.files != nil
		if isMeant && !selected.Checkpoint.IsZero() {
			isMeant = slices.ContainsFunc(l.files, func(f model.File) bool { return f == selected.Checkpoint.Weights[0] })
		}
		h.Fetching = h.Fetching || isMeant && h.CachedBytes < h.TotalBytes
	}
	return h
}

func (s *Store) heldCheckpoints(e *entry) (list []Held) {
	tree := e.arranged()
	if len(tree.Checkpoints) == 1 {
		only := tree.Checkpoints[0]
		if only.Name == e.selection(e.selected()).Checkpoint.Name && slices.Equal(only.SetNames(), []string{only.Name}) {
			return nil
		}
	}
	uncached := 0
	for _, c := range tree.Checkpoints {
		cached := slices.ContainsFunc(c.Weights, func(f model.File) bool { return s.cache.Info(e.ids[f.Path]).CachedBytes > 0 })
		if !cached && (!c.IsModel() || uncached == maxUncached) {
			continue
		}
		file := tree.FileOf(c)
		if file == "" {
			continue
		}
		h := s.held(e, model.Choice{File: file, Load: true})
		h.Sets = c.SetNames()
		if !cached { // A tokenizer that it shares is not a part of this checkpoint worth the name.
			h.CachedBytes = 0
			uncached++
		}
		list = append(list, h)
		if len(list) == maxHeld {
			break
		}
	}
	return list
}
