package model

import (
	"path"
	"slices"
)

// A selector holds what one Choice has settled, while each file is judged.
type selector struct {
	*Tree
	choice    Choice
	chosen    Checkpoint
	inChosen  map[*set]bool
	ambiguous *AmbiguousError
	base      string // The folder that is being loaded: "", or one nested in the model.
	version   string // The one version that is wanted, if any.
	loadOnly  bool
	verdicts  map[*set]Reason   // Empty for a set that is taken.
	dropped   map[string]Reason // Format folders that are left out whole.
	snapshots map[int64]bool    // The sizes of the files in a cache's snapshots.
}

// Select gives the files that a choice takes, and why it leaves out each of the others.
// It leaves out only what it knows to be an alternative, unless the choice says more.
func (t *Tree) Select(choice Choice) Selection {
	s := &selector{Tree: t, choice: choice}
	s.findChosen()
	s.judgeSets()

	reasons := make([]Reason, len(t.files))
	include, exclude := choice.Include.List(), choice.Exclude.List()
	for i, f := range t.files {
		switch {
		case matchesAny(exclude, f.Path):
			reasons[i] = Filtered
		case choice.All || include != nil:
			reasons[i] = s.judgeAsked(f, include)
		case f.Path != choice.File:
			reasons[i] = s.judge(f)
		}
	}
	if s.loadOnly && !choice.All && include == nil {
		s.limitSmallFiles(reasons)
	}
	return s.selection(reasons)
}

// findChosen settles the checkpoint, and the folder that is being loaded.
func (s *selector) findChosen() {
	named := s.choice.File
	c, isCheckpoint := s.Containing(named)
	if _, exists := Find(s.files, named); !exists && named != "" {
		// A pin outlives its revision, and the next one may have more shards.
		at := slices.IndexFunc(s.sets, func(other *set) bool { return other.name == SetName(named) })
		if at >= 0 {
			c, isCheckpoint = s.Containing(s.sets[at].weights[0].Path)
		}
	}
	switch {
	case isCheckpoint:
		s.chosen = c
		s.version = c.sets[0].folder.version
		s.base = s.baseOf(c.home)
		// Where nothing marks the folder as one model, it may hold many unrelated ones.
		s.loadOnly = s.folders[s.base].layout == unmarked || !s.isLoadable(c)
	case named != "" && s.folders[named] != nil:
		s.chosen, s.ambiguous = s.defaultIn(named)
		s.version = s.folders[named].version
		s.base = named
		if !s.chosen.IsZero() && !Inside(s.chosen.home, named) { // It is a component, or a format folder.
			s.base = s.baseOf(s.chosen.home)
		}
	default:
		s.version = s.currentVersion()
		s.chosen, s.ambiguous = s.defaultIn(s.version)
	}
	s.loadOnly = s.loadOnly || s.choice.Load
	s.inChosen = map[*set]bool{}
	for _, each := range s.chosen.sets {
		s.inChosen[each] = true
	}
}

// baseOf gives the folder of the model that weights with this home belong to.
func (s *selector) baseOf(home string) string {
	if f := s.folders[home]; f.part && f.aside == nil {
		return ""
	}
	return home
}

// isLoadable reports whether a loader takes c as its model, or as an adapter of one.
func (s *selector) isLoadable(c Checkpoint) bool {
	role := c.sets[0].role
	return role == roleModel || role == roleAdapter
}

// judgeAsked gives why a choice of all files, or of those that match, leaves f out, or "".
func (s *selector) judgeAsked(f File, include []string) Reason {
	if s.folders[s.choice.File] != nil && !Inside(f.Path, s.choice.File) {
		return Unnamed
	}
	if include != nil && !matchesAny(include, f.Path) && !s.isNamed(f) {
		return Filtered
	}
	return ""
}

// isNamed reports whether the choice names f, or another file of its checkpoint.
func (s *selector) isNamed(f File) bool {
	named := s.setOf[s.choice.File]
	return f.Path == s.choice.File || named != nil && s.inChosen[s.setOf[f.Path]]
}

// judge gives why a plain pull leaves f out, or "".
func (s *selector) judge(f File) Reason {
	dir, name := s.folders[Parent(f.Path)], path.Base(f.Path)
	own := s.setOf[f.Path]
	namedByChosenIndex := own != nil && own.indexed && s.chosen.Has(f.Path)
	switch {
	case s.inChosen[own] || namedByChosenIndex:
		return ""
	case sidecarName.MatchString(name) || dir.asideOf(s.base) == Sidecar:
		return Sidecar
	case !dir.opaque && dir.asideOf(s.base) != "":
		return dir.asideOf(s.base)
	case !dir.opaque && dir.hasTraining && (trainingName.MatchString(name) || besideTraining.MatchString(name)):
		return Training
	case s.version != "" && dir.version != "" && dir.version != s.version:
		return OtherVersion
	case s.isDuplicate(f):
		return Duplicate
	case s.verdicts[own] != "":
		return s.verdicts[own]
	}
	for above := dir; above.parent != nil; above = above.parent {
		if reason := s.dropped[above.path]; reason != "" {
			return reason
		}
	}
	if !Inside(dir.path, s.base) {
		// A nested model may use the tokenizer of the one around it.
		if Inside(s.base, dir.path) && own == nil && !isBulk(f) {
			return ""
		}
		return Unnamed
	}
	if s.loadOnly && !s.isLoaded(f, dir) {
		return Unnamed
	}
	return ""
}

// isDuplicate reports whether f is a blob of a cache that was synced with its links followed.
func (s *selector) isDuplicate(f File) bool {
	if s.layout.versions != cacheSnapshot || Parent(f.Path) != "blobs" {
		return false
	}
	if s.snapshots == nil {
		s.snapshots = map[int64]bool{}
		for _, other := range Under(s.files, "snapshots") {
			s.snapshots[other.Size] = true
		}
	}
	return s.snapshots[f.Size]
}

// selection puts the verdict on each file together.
func (s *selector) selection(reasons []Reason) Selection {
	taken := map[string]bool{}
	var out Selection
	for i, f := range s.files {
		if reasons[i] == "" {
			taken[f.Path] = true
		} else {
			out.Omitted = append(out.Omitted, Omission{f, reasons[i]})
		}
	}
	whole := func(files []File) bool {
		return !slices.ContainsFunc(files, func(f File) bool { return !taken[f.Path] })
	}

	out.Checkpoint, out.Ambiguous = s.chosen, s.ambiguous
	if s.choice.IsFiltered() && (s.chosen.IsZero() || !whole(s.chosen.Weights)) {
		out.Checkpoint, out.Ambiguous = s.settledByPatterns(whole)
	}
	out.Missing = s.missing(out.Checkpoint, whole)
	if s.choice.IsFiltered() {
		out.Needed = s.needed(out.Checkpoint)
	}
	if s.choice.All {
		out.Checkpoint, out.Ambiguous = Checkpoint{}, nil
	}

	first := slices.Concat(out.Checkpoint.Weights, out.Checkpoint.Indexes)
	for _, f := range slices.Concat(first, s.files) {
		if taken[f.Path] {
			out.Files = append(out.Files, f)
			delete(taken, f.Path)
		}
	}
	return out
}

// settledByPatterns gives the one checkpoint that the patterns have left whole. If there
// is none, it gives the one that they have cut into.
func (s *selector) settledByPatterns(whole func([]File) bool) (Checkpoint, *AmbiguousError) {
	left := slices.DeleteFunc(slices.Clone(s.Checkpoints), func(c Checkpoint) bool { return !whole(c.Weights) })
	left = keep(left, Checkpoint.IsModel)
	switch {
	case len(left) == 1:
		return left[0], nil
	case len(left) > 1 && s.choice.Include == "" && s.ambiguous != nil:
		return Checkpoint{}, ambiguous(left)
	}
	return s.chosen, nil
}

// needed gives the weights without which the files that patterns have picked are no model.
func (s *selector) needed(c Checkpoint) []File {
	if !c.IsZero() && !c.sets[0].folder.opaque {
		return c.Weights
	}
	return slices.DeleteFunc(s.Select(Choice{File: s.choice.File}).Files, func(f File) bool { return !isBulk(f) })
}
