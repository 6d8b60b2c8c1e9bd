package revision

// Which of a revision's files a choice means, and which choice is the model's own.

import (
	"slices"
	"sync"

	"stoke.dev/stoke/internal/engine/model"
)

const (
	largeTree = 500 // In files.

	// Callers can vary a choice without end, so a revision remembers only so many answers,
	// and only as many files in them as a few of its whole trees have, or some thousands.
	maxSelections   = 512
	rememberedTrees = 4
	rememberedFiles = 4096
)

// judging has a value for each large tree whose files are being judged. That takes memory by
// the file and waits for nothing, so more at once would only add memory.
var judging = make(chan struct{}, 4)

func (r *Revision) takeTurn() (end func()) {
	if len(r.Files) <= largeTree {
		return func() {}
	}
	judging <- struct{}{}
	return func() { <-judging }
}

// A Selection is the answer to a choice, without the files that it leaves out. It never changes.
type Selection struct {
	model.Selection
	WeightsDigest string // See model.Selection.Digest.
	Alternative   bool   // Its checkpoint is the model's weights, in some format or precision.
	LacksWeights  bool   // The folder has weights, but none that the choice could mean.
}

// A view is a revision's files as one set of facts arranges them. A large tree takes long
// to arrange, so that is done under no lock of the revision's.
type view struct {
	tree func() *model.Tree

	mu         sync.Mutex
	selections []remembered // The oldest first.
	files      int          // In all of them.
}

type remembered struct {
	choice model.Choice
	answer *Selection
}

func (r *Revision) currentView() *view {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.view == nil {
		facts := r.history.Facts
		r.view = &view{tree: sync.OnceValue(func() *model.Tree { return model.Arrange(r.Files, facts) })}
	}
	return r.view
}

func (v *view) recall(c model.Choice) *Selection {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, known := range v.selections {
		if known.choice == c {
			return known.answer
		}
	}
	return nil
}

func (v *view) remember(c model.Choice, answer *Selection, maxFiles int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.selections = append(v.selections, remembered{c, answer})
	v.files += len(answer.Files)
	for len(v.selections) > maxSelections || v.files > maxFiles {
		v.files -= len(v.selections[0].answer.Files)
		v.selections = slices.Delete(v.selections, 0, 1)
	}
}

// Tree gives the files sorted into checkpoints, by what has been learnt so far.
func (r *Revision) Tree() *model.Tree { return r.currentView().tree() }

// Learn changes a copy of the facts, since the old ones may be being saved.
func (r *Revision) Learn(change func(model.Facts)) {
	r.update(func(h *History) {
		h.Facts = h.Facts.Clone()
		change(h.Facts)
		r.view = nil
		r.outdateSummaryLocked()
	})
}

// Select answers a choice.
func (r *Revision) Select(c model.Choice) *Selection {
	v := r.currentView()
	if known := v.recall(c); known != nil {
		return known
	}
	tree := v.tree()
	picked := &Selection{Selection: r.selectQuickly(tree, c)}
	picked.Omitted = nil
	picked.WeightsDigest = picked.Digest(func(f model.File) string { return string(r.ID(f)) })
	picked.Alternative = tree.IsAlternative(picked.Checkpoint)
	picked.LacksWeights = picked.Ambiguous != nil && !slices.ContainsFunc(picked.Files, model.IsWeights)
	v.remember(c, picked, rememberedTrees*len(r.Files)+rememberedFiles)
	return picked
}

// selectQuickly spares the read of a small checkpoint a judgement of every file. A large
// tree may hold thousands of them, as a data set does.
func (r *Revision) selectQuickly(tree *model.Tree, c model.Choice) model.Selection {
	if !c.Load || len(r.Files) <= largeTree {
		return r.selectIn(tree, c)
	}
	own, isCheckpoint := tree.Containing(c.File)
	if !isCheckpoint || tree.IsAlternative(own) {
		return r.selectIn(tree, c)
	}
	return model.Selection{Checkpoint: own, Files: slices.Concat(own.Weights, own.Indexes), Missing: own.Missing()}
}

// selectIn takes a file at the top of a source for a whole model, whatever it is named like.
func (r *Revision) selectIn(tree *model.Tree, c model.Choice) model.Selection {
	defer r.takeTurn()()
	if !r.IsOneFile() {
		return tree.Select(c)
	}
	c.File = r.Files[0].Path
	selected := tree.Select(c)
	selected.Missing = nil
	selected.Ambiguous = nil
	return selected
}

// Unread gives the files that must be read, and learnt from, before the answer to a choice can be trusted.
func (r *Revision) Unread(c model.Choice) []model.File {
	if r.IsOneFile() {
		return nil
	}
	tree := r.Tree()
	defer r.takeTurn()()
	return tree.Unread(c)
}

// Omitted gives the files that a choice leaves out, and why.
func (r *Revision) Omitted(c model.Choice) []model.Omission { return r.selectIn(r.Tree(), c).Omitted }

// Selected gives the choice that `ls` and the hints go by: the one last used, if that
// is the model's weights.
func (r *Revision) Selected() model.Choice {
	last := r.History().Choice
	if last.File != "" && !r.Select(last).Alternative {
		return model.Choice{Load: last.Load}
	}
	return last
}

// ChoiceFor gives the choice that describes a file or folder of the model, or the model itself.
func (r *Revision) ChoiceFor(rel string) model.Choice {
	selected := r.Selected()
	if rel == "" || r.Select(selected).Checkpoint.Has(rel) {
		return selected
	}
	return model.Choice{File: rel}
}

// Settle gives the choice of the checkpoint last used, where a bare name could mean
// several. To load one into memory, only a pull or a pin counts as a use: what a
// replica gets must not depend on what others have read.
func (r *Revision) Settle(c model.Choice) model.Choice {
	if !isBare(c) {
		return c
	}
	bare := r.Select(c)
	if bare.Ambiguous == nil {
		return c
	}
	var last model.Choice
	named := r.History().Named
	switch {
	case c.Load && named != nil:
		last = *named
	case !c.Load && bare.Err() != nil:
		last = r.Selected()
	}
	if last.File != "" && r.Select(last).Alternative {
		c.File = last.File
	}
	return c
}

func isBare(c model.Choice) bool { return c.File == "" && !c.All && c.Include == "" }

// NeedsAll reports whether a choice is the bare name of a folder of other models. A
// Hub's repo with one checkpoint is that model, wherever in the repo it lies.
func (r *Revision) NeedsAll(c model.Choice) bool {
	if !isBare(c) || !r.Tree().IsCollection() {
		return false
	}
	return r.Commit() == "" || r.Select(c).Ambiguous != nil
}

// NoteRead selects the checkpoint that has a file which is being loaded.
func (r *Revision) NoteRead(file string) {
	selected := r.Selected()
	wasChosen := selected.Load || r.History().Named != nil
	if wasChosen && r.Select(selected).Checkpoint.Has(file) {
		return
	}
	read := model.Choice{File: file, Load: true}
	if _, isCheckpoint := r.Tree().Containing(file); isCheckpoint && r.Select(read).Alternative {
		r.update(func(h *History) {
			h.Choice = read
			r.outdateSummaryLocked()
		})
	}
}

// NoteNamed selects what has been pulled or pinned, if that is the model's weights.
func (r *Revision) NoteNamed(c model.Choice) {
	picked := r.Select(c)
	switch {
	case c.IsFiltered() && picked.Alternative && picked.hasAllWeights():
		c = model.Choice{File: r.Tree().FileOf(picked.Checkpoint), Load: true}
	case c.IsFiltered(), c.File != "" && !picked.Alternative:
		r.Save()
		return
	}
	r.update(func(h *History) {
		h.Choice = c
		h.Named = &c
		r.outdateSummaryLocked()
	})
}

func (s *Selection) hasAllWeights() bool {
	return !slices.ContainsFunc(s.Checkpoint.Weights, func(f model.File) bool { return !slices.Contains(s.Files, f) })
}

// IsUnusedCollection reports whether the revision is a folder of other models that has only
// been looked at. Their bytes are no reason to show it, or to keep it.
func (r *Revision) IsUnusedCollection() bool {
	return r.History().LastUsed.IsZero() && r.Tree().IsCollection()
}

// Owns reports whether a file or folder in the tree is loaded with this model, and not
// with one that is nested in it.
func (r *Revision) Owns(rel string) bool {
	if _, isFile := r.Find(rel); isFile {
		rel = model.Parent(rel)
	}
	return rel == "" || r.Commit() != "" || r.Tree().Owns(rel)
}

// MeansLoad reports whether using the file means that its model is being loaded.
func (f File) MeansLoad() bool {
	return model.IsWeights(f.File) || len(f.Revision.Tree().Checkpoints) == 0
}
