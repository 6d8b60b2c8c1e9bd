package revision

// A crowded cache has thousands of revisions that are only ever listed. Their trees would be
// half of the daemon's memory, so an idle revision keeps just a summary.

import (
	"iter"
	"slices"

	"stoke.dev/stoke/internal/engine/model"
)

// A Summary is what it takes to describe a choice. It never changes.
type Summary struct {
	Choice        model.Choice
	Checkpoint    string // Its name, or empty for the whole folder.
	WeightsDigest string
	Missing       string // The first file that it needs, and the source lacks.
	LacksWeights  bool
	// IsOnlyCheckpoint says that the revision has no other, and that this one is named like its files.
	IsOnlyCheckpoint bool

	revision      *Revision
	files, needed []int32 // Indexes of the revision's files.
}

// Summarize answers a choice.
func (r *Revision) Summarize(c model.Choice) *Summary {
	selected, tree := r.Select(c), r.Tree()
	s := &Summary{
		Choice: c, Checkpoint: selected.Checkpoint.Name, WeightsDigest: selected.WeightsDigest, LacksWeights: selected.LacksWeights,
		revision: r, files: r.indexesOf(selected.Files), needed: r.indexesOf(selected.Needed),
	}
	if len(selected.Missing) > 0 {
		s.Missing = selected.Missing[0]
	}
	if len(tree.Checkpoints) == 1 {
		only := tree.Checkpoints[0]
		s.IsOnlyCheckpoint = only.Name == s.Checkpoint && slices.Equal(only.SetNames(), []string{only.Name})
	}
	return s
}

func (r *Revision) indexesOf(files []model.File) []int32 {
	indexes := make([]int32, len(files))
	for i, f := range files {
		at, _ := r.search(f.Path)
		indexes[i] = int32(at)
	}
	return indexes
}

// Summary is Summarize of Selected. It is remembered, and leaves no tree behind that was not there.
func (r *Revision) Summary() *Summary {
	r.mu.Lock()
	known, changes, hadTree := r.summary, r.changes, r.view != nil
	r.mu.Unlock()
	if known != nil {
		return known
	}
	made := r.Summarize(r.Selected())
	if !hadTree {
		r.DropTree()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.changes == changes {
		r.summary = made
	}
	return made
}

// outdateSummaryLocked follows a change of the selected choice, or of the facts.
func (r *Revision) outdateSummaryLocked() {
	r.summary = nil
	r.changes++
}

// DropTree frees a small tree, which is quick to arrange again.
func (r *Revision) DropTree() {
	if len(r.Files) > largeTree {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.view = nil
}

// Files yields the files that the choice takes, its checkpoint's weights first.
func (s *Summary) Files() iter.Seq[File] { return s.revision.at(s.files) }

// Needed yields the weights that make a choice with patterns a model, taken or not.
func (s *Summary) Needed() iter.Seq[File] { return s.revision.at(s.needed) }

func (r *Revision) at(indexes []int32) iter.Seq[File] {
	return func(yield func(File) bool) {
		for _, i := range indexes {
			if !yield(File{r.Files[i], r, r.ids[i]}) {
				return
			}
		}
	}
}
