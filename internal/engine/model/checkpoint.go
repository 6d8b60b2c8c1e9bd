package model

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// A Checkpoint is one loadable set of weights. A pipeline's has those of all its components.
type Checkpoint struct {
	Name    string
	Format  string
	Weights []File // In load order.
	Indexes []File

	sets     []*set
	home     string
	pipeline bool
}

// Has reports whether p is among the checkpoint's weights or indexes.
func (c Checkpoint) Has(p string) bool {
	is := func(f File) bool { return f.Path == p }
	return slices.ContainsFunc(c.Weights, is) || slices.ContainsFunc(c.Indexes, is)
}

// IsZero reports whether c stands for no checkpoint.
func (c Checkpoint) IsZero() bool { return len(c.sets) == 0 }

// IsModel reports whether c is a model's weights, and not an adapter, a projector or training state.
func (c Checkpoint) IsModel() bool {
	return !c.IsZero() && c.sets[0].role == roleModel && c.sets[0].folder.aside == nil
}

// rivals reports whether two checkpoints are known to be the same weights.
func (c Checkpoint) rivals(other Checkpoint) bool {
	if c.pipeline || other.pipeline {
		return c.home == other.home && c.Name != other.Name && c.sets[0].role == other.sets[0].role
	}
	return c.sets[0].rivals(other.sets[0])
}

func checkpointOf(name, home string, sets ...*set) Checkpoint {
	c := Checkpoint{Name: name, Format: sets[0].format, sets: sets, home: home}
	for _, s := range sets {
		c.Weights = append(c.Weights, s.weights...)
		c.Indexes = append(c.Indexes, s.indexes...)
	}
	return c
}

// findCheckpoints makes a checkpoint of each set, but joins the components of a pipeline.
func (t *Tree) findCheckpoints() {
	var pipelines []*folder
	components := map[*folder][]*set{}
	for _, s := range t.sets {
		root := s.folder.pipeline
		if root == nil || s.home == root.path || s.role != roleModel || s.folder.aside != root.aside {
			t.Checkpoints = append(t.Checkpoints, checkpointOf(s.name, s.home, s))
			continue
		}
		if components[root] == nil {
			pipelines = append(pipelines, root)
		}
		components[root] = append(components[root], s)
	}
	for _, root := range pipelines {
		t.Checkpoints = append(t.Checkpoints, joinComponents(root.path, components[root])...)
	}
	for i, c := range slices.Backward(t.Checkpoints) {
		for _, f := range slices.Concat(c.Weights, c.Indexes) {
			t.holder[f.Path] = i
		}
	}
}

// A flavour is a format and a variant.
type flavour struct{ format, variant string }

func (s *set) flavour() flavour { return flavour{s.format, s.variant} }

// joinComponents makes a pipeline's checkpoints: one for each flavour. A component that
// lacks the flavour gives what diffusers would load in its place.
func joinComponents(root string, components []*set) (joined []Checkpoint) {
	var flavours []flavour
	for _, s := range components {
		if !slices.Contains(flavours, s.flavour()) {
			flavours = append(flavours, s.flavour())
		}
	}
	// The usual flavour comes first, so that a file which several share selects it.
	slices.SortStableFunc(flavours, func(a, b flavour) int {
		return cmp.Or(cmp.Compare(a.variant, b.variant), cmp.Compare(formatRank(a.format), formatRank(b.format)))
	})
	for _, want := range flavours {
		usable := slices.DeleteFunc(slices.Clone(components), func(s *set) bool {
			standsIn := isTorch(s.format) && isTorch(want.format)
			return s.format != want.format && !standsIn
		})
		name := strings.Replace("pipeline."+want.variant+"."+want.format, "..", ".", 1)
		c := checkpointOf(path.Join(root, name), root, closest(usable, want)...)
		c.Format = want.format
		c.pipeline = true
		joined = append(joined, c)
	}
	return joined
}

func isTorch(format string) bool { return format == safetensors || format == pickle }

// formatRank is lower for the format that loaders prefer.
func formatRank(format string) int {
	switch format {
	case safetensors:
		return 0
	case pickle:
		return 1
	}
	return 2
}

// closest gives the sets that no rival beats, for a loader that wants a flavour.
func closest(sets []*set, want flavour) []*set {
	rank := func(s *set) []int {
		return []int{
			demerit(s.leftover), demerit(s.inFormatFolder()), demerit(s.variant != want.variant), demerit(s.variant != ""),
			demerit(s.format != want.format), formatRank(s.format), demerit(strings.Contains(path.Base(s.plain), "consolidated")),
		}
	}
	beats := func(a, b *set) bool { return slices.Compare(rank(a), rank(b)) < 0 }
	best := map[group]*set{}
	for _, s := range sets {
		own, _ := s.groups()
		for _, g := range own {
			if best[g] == nil || beats(s, best[g]) {
				best[g] = s
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(sets), func(s *set) bool {
		_, rivals := s.groups()
		return slices.ContainsFunc(rivals, func(g group) bool { return best[g] != nil && best[g].rivals(s) && beats(best[g], s) })
	})
}

func demerit(is bool) int {
	if is {
		return 1
	}
	return 0
}

// Containing gives the checkpoint that has p among its weights or indexes.
func (t *Tree) Containing(p string) (Checkpoint, bool) {
	i, ok := t.holder[p]
	if !ok {
		return Checkpoint{}, false
	}
	return t.Checkpoints[i], true
}

// FileOf gives a file that names the checkpoint, or "" if each of its files names another.
func (t *Tree) FileOf(c Checkpoint) string {
	for _, f := range c.Weights {
		if t.Checkpoints[t.holder[f.Path]].Name == c.Name {
			return f.Path
		}
	}
	return ""
}

// SetNames gives what SetOf makes of the checkpoint's files, each name once.
func (c Checkpoint) SetNames() []string {
	var names []string
	for _, f := range slices.Concat(c.Weights, c.Indexes) {
		names = append(names, SetOf(f.Path))
	}
	slices.Sort(names)
	return slices.Compact(names)
}
