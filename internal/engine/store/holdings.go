package store

// What a node tells the hint service of its cache.

import (
	"cmp"
	"slices"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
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
	revisions := s.revisions.Under("")
	slices.SortFunc(revisions, func(a, b *revision.Revision) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Revision, b.Revision))
	})
	list := make([]Holding, 0, len(revisions))
	for _, r := range revisions {
		if len(r.Files) == 0 || r.StartCache != nil || r.History().Fragment || r.IsUnusedCollection() {
			continue
		}
		activity, summary := s.space.Activity(r), r.Summary()
		holding := Holding{Held: s.held(r, summary, activity)}
		if !summary.IsOnlyCheckpoint {
			holding.Checkpoints = s.heldCheckpoints(r, activity)
		}
		list = append(list, holding)
	}
	return list
}

func (s *Store) held(r *revision.Revision, summary *revision.Summary, activity space.Activity) Held {
	h := Held{Model: s.measure(r, summary, activity)}
	if summary.Choice.All { // It has more than the model, and is no worse for lacking one more adapter.
		h.Digest = r.Select(model.Choice{}).WeightsDigest
	}
	bringsIt := func(files []model.File) bool {
		checkpoint := r.Select(summary.Choice).Checkpoint
		return checkpoint.IsZero() || slices.Contains(files, checkpoint.Weights[0])
	}
	h.Fetching = h.CachedBytes < h.TotalBytes && slices.ContainsFunc(activity.Promised, bringsIt)
	return h
}

func (s *Store) heldCheckpoints(r *revision.Revision, activity space.Activity) (list []Held) {
	tree := r.Tree()
	uncached := 0
	for _, c := range tree.Checkpoints {
		cached := slices.ContainsFunc(c.Weights, func(f model.File) bool { return s.cache.Info(r.ID(f)).CachedBytes > 0 })
		if !cached && (!c.IsModel() || uncached == maxUncached) {
			continue
		}
		file := tree.FileOf(c)
		if file == "" {
			continue
		}
		h := s.held(r, r.Summarize(model.Choice{File: file, Load: true}), activity)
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
