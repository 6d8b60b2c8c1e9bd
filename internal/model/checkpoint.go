package model

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
)

// Configs, tokenizers and the like come along with a checkpoint, smallest first,
// within these limits. A folder may also hold a data set.
const (
	smallFile       = 64 << 20
	smallFilesBytes = 256 << 20
	smallFilesCount = 512
)

// A Checkpoint is one loadable set of weights.
type Checkpoint struct {
	Name    string
	Format  string
	Weights []File // In natural order.
	Indexes []File
}

// Facts are what reading has revealed beyond names. The zero value is valid.
type Facts struct {
	Indexes map[string][]string `json:"indexes,omitempty"` // An index's path, and the files that it names.
	Unsplit map[string]bool     `json:"unsplit,omitempty"` // GGUF files that are named as a part, but say they are whole.
}

// A Layout is a model's files, sorted into checkpoints.
type Layout struct {
	Checkpoints []Checkpoint
	files       []File
}

// Arrange finds the checkpoints among files, which are sorted by path. An index
// that has been read says which files belong together; names say it otherwise.
func Arrange(files []File, facts Facts) Layout {
	sets := map[string]*Checkpoint{}
	add := func(name string, f File) {
		if sets[name] == nil {
			sets[name] = &Checkpoint{Name: name, Format: formatOf(f)}
		}
		sets[name].Weights = append(sets[name].Weights, f)
	}
	indexed := map[string]bool{}
	for _, index := range slices.Sorted(maps.Keys(facts.Indexes)) {
		for _, name := range facts.Indexes[index] {
			// Only a listed file can match, so a hostile name leads nowhere.
			if f, ok := Find(files, path.Join(Parent(index), name)); ok {
				add(indexedSet(index), f)
				indexed[f.Path] = true
			}
		}
	}
	read := maps.Clone(sets)
	for _, f := range files {
		if formatOf(f) == "" || indexed[f.Path] {
			continue
		}
		name := SetName(f.Path)
		if facts.Unsplit[f.Path] {
			name = f.Path
		} else if read[name] != nil || sets[name] != nil && shardCount(sets[name].Weights[0].Path) != shardCount(f.Path) {
			name += " (" + cmp.Or(strings.TrimPrefix(shardCount(f.Path), "-"), "unindexed") + ")" // Left from an earlier save.
		}
		add(name, f)
	}
	for _, f := range files {
		if set := sets[indexedSet(f.Path)]; set != nil {
			set.Indexes = append(set.Indexes, f)
		}
	}

	l := Layout{files: files}
	for _, name := range slices.SortedFunc(maps.Keys(sets), CompareNatural) {
		slices.SortFunc(sets[name].Weights, func(a, b File) int { return CompareNatural(a.Path, b.Path) })
		l.Checkpoints = append(l.Checkpoints, *sets[name])
	}
	if _, ok := Find(files, PipelineMarker); ok {
		l.Checkpoints = joinComponents(l.Checkpoints)
	}
	return l
}

// shardCount gives "-of-00004" for a shard of four, else "".
func shardCount(p string) string {
	shard := shardOfN.FindString(p)
	return shard[max(0, strings.Index(shard, "-of-")):]
}

// joinComponents makes a pipeline's checkpoints: one for each format and
// variant, across its component folders. A component that lacks the variant
// gives its plain weights, as diffusers would load it.
func joinComponents(sets []Checkpoint) []Checkpoint {
	type kind struct{ format, variant string }
	var joined []Checkpoint
	var kinds []kind
	parts := map[string]map[kind][]Checkpoint{}
	for _, set := range sets {
		folder, _, inFolder := strings.Cut(set.Name, "/")
		if !inFolder {
			joined = append(joined, set)
			continue
		}
		k := kind{set.Format, variantOf(set.Name)}
		if !slices.Contains(kinds, k) {
			kinds = append(kinds, k)
		}
		if parts[folder] == nil {
			parts[folder] = map[kind][]Checkpoint{}
		}
		parts[folder][k] = append(parts[folder][k], set)
	}
	// Plain kinds come first, so that a file which several share selects them.
	slices.SortStableFunc(kinds, func(a, b kind) int { return cmp.Compare(a.variant, b.variant) })
	for _, k := range kinds {
		c := Checkpoint{Name: strings.Replace("pipeline."+k.variant+"."+k.format, "..", ".", 1), Format: k.format}
		for _, folder := range slices.Sorted(maps.Keys(parts)) {
			chosen := parts[folder][k]
			if chosen == nil {
				chosen = parts[folder][kind{format: k.format}]
			}
			for _, set := range chosen {
				c.Weights, c.Indexes = append(c.Weights, set.Weights...), append(c.Indexes, set.Indexes...)
			}
		}
		joined = append(joined, c)
	}
	return joined
}

// Containing gives the checkpoint that has p among its weights or indexes.
func (l Layout) Containing(p string) (Checkpoint, bool) {
	for _, c := range l.Checkpoints {
		if c.Has(p) {
			return c, true
		}
	}
	return Checkpoint{}, false
}

// Has reports whether p is among the checkpoint's weights or indexes.
func (c Checkpoint) Has(p string) bool {
	is := func(f File) bool { return f.Path == p }
	return slices.ContainsFunc(c.Weights, is) || slices.ContainsFunc(c.Indexes, is)
}

// An AmbiguousError lists one file of each checkpoint that could be meant.
type AmbiguousError struct{ Choices []string }

func (e *AmbiguousError) Error() string {
	const most = 20
	choices := strings.Join(e.Choices[:min(most, len(e.Choices))], ", ")
	if len(e.Choices) > most {
		choices += ", …"
	}
	return fmt.Sprintf("it holds %d checkpoints; name one by adding its file to the model's path: %s", len(e.Choices), choices)
}

// Default gives the checkpoint that a loader takes when it is told nothing. A
// folder with no weights that Stoke knows gives the zero Checkpoint.
func (l Layout) Default() (Checkpoint, error) {
	best := l.Checkpoints
	for _, better := range []func(Checkpoint) bool{
		func(c Checkpoint) bool { return !IsCompanion(c.Name) },
		func(c Checkpoint) bool { return c.Format == "safetensors" },
		func(c Checkpoint) bool { return Parent(c.Name) == "" },
		func(c Checkpoint) bool {
			stem := strings.TrimSuffix(c.Name, path.Ext(c.Name))
			return slices.Contains([]string{"model", "pytorch_model", "diffusion_pytorch_model", "pipeline"}, stem) && !strings.HasSuffix(c.Name, ")")
		},
		func(c Checkpoint) bool { return c.Format == "bin" },
	} {
		if kept := slices.DeleteFunc(slices.Clone(best), func(c Checkpoint) bool { return !better(c) }); len(kept) > 0 {
			best = kept
		}
	}
	if len(best) > 1 {
		err := &AmbiguousError{}
		for _, c := range best {
			err.Choices = append(err.Choices, c.Weights[0].Path)
		}
		return Checkpoint{}, err
	}
	if len(best) == 0 {
		return Checkpoint{}, nil
	}
	return best[0], nil
}

// IsCompanion reports whether p is a vision projector, which is loaded beside a
// GGUF model and is never the model.
func IsCompanion(p string) bool { return strings.HasPrefix(path.Base(p), "mmproj") }

// Files gives all that loading c may read: its weights, then its small files.
// For the zero Checkpoint that is the whole folder.
func (l Layout) Files(c Checkpoint) []File {
	if len(c.Weights) == 0 {
		return l.files
	}
	owned := map[string]bool{}
	foreign := map[string]bool{} // Folders of other checkpoints alone, such as original/.
	for _, other := range l.Checkpoints {
		for _, f := range slices.Concat(other.Weights, other.Indexes) {
			owned[f.Path], foreign[Parent(f.Path)] = true, true
		}
	}
	for _, f := range c.Weights {
		delete(foreign, Parent(f.Path))
	}
	delete(foreign, "")
	var small []File
	for _, f := range l.files {
		if !owned[f.Path] && !IsIndex(f.Path) && !foreign[Parent(f.Path)] && f.Size <= smallFile {
			small = append(small, f)
		}
	}
	slices.SortStableFunc(small, func(a, b File) int { return cmp.Compare(a.Size, b.Size) })
	n := 0
	for room := int64(smallFilesBytes); n < min(len(small), smallFilesCount) && small[n].Size <= room; n++ {
		room -= small[n].Size
	}
	return slices.Concat(c.Weights, c.Indexes, small[:n])
}
