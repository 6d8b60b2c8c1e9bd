package model

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
)

// A role says what a set of weights is to its model.
type role int

const (
	roleModel role = iota
	roleAdapter
	roleProjector
	roleTraining
)

// A set is the shards of one saving of some weights, and their index.
type set struct {
	name    string // Unique in its tree.
	plain   string // The name without the note that tells two savings apart.
	format  string
	weights []File // In natural order.
	indexes []File
	missing []string // Shards that it should have.

	folder          *folder
	home            string // See homeOf.
	family, variant string // See splitVariant.
	role            role
	indexed         bool // An index that has been read says which files it has.
	leftover        bool // Another set is the later saving under the same name.
}

// maxMissing bounds the shards that are named as missing, since a name may claim any number.
const maxMissing = 100

// findSets groups the weights of the tree.
func (t *Tree) findSets() {
	byName := map[string]*set{}
	for _, index := range slices.Sorted(maps.Keys(t.facts.Indexes)) {
		if s := t.readIndex(index); s != nil && byName[s.name] == nil {
			byName[s.name] = s
			for _, f := range s.weights {
				t.setOf[f.Path] = cmp.Or(t.setOf[f.Path], s)
			}
		}
	}

	// The files that no index names: by set, and then by the count in their names.
	savings := map[string]map[string][]File{}
	for _, f := range t.files {
		if t.setOf[f.Path] != nil || !t.isShard(f) {
			continue
		}
		name := SetName(f.Path)
		count := shardCount(f.Path)
		if t.facts.Unsplit[f.Path] && count != "" {
			count = "merged " + path.Base(f.Path)
		}
		if savings[name] == nil {
			savings[name] = map[string][]File{}
		}
		savings[name][count] = append(savings[name][count], f)
	}
	for name, byCount := range savings {
		for _, s := range t.nameSavings(name, byCount, byName[name] != nil) {
			byName[s.name] = s
			for _, f := range s.weights {
				t.setOf[f.Path] = s
			}
		}
	}

	for _, f := range t.files {
		if s := byName[indexedSet(f.Path)]; s != nil {
			s.indexes = append(s.indexes, f)
			t.setOf[f.Path] = s
		}
	}
	for _, name := range slices.SortedFunc(maps.Keys(byName), CompareNatural) {
		s := byName[name]
		s.folder.sets = append(s.folder.sets, s)
		t.sets = append(t.sets, s)
	}
}

// isShard reports whether f belongs in a set. A .bin file beside an ONNX graph may be
// the graph's external data, so it is left among the files that Stoke does not know.
func (t *Tree) isShard(f File) bool {
	format := formatOf(f)
	if format != pickle || torchStem.MatchString(path.Base(f.Path)) {
		return format != ""
	}
	return !t.folders[Parent(f.Path)].hasGraph
}

// readIndex gives the set that an index names, or nil if it is stale: none of its shards are there.
func (t *Tree) readIndex(index string) *set {
	name := indexedSet(index)
	if _, ok := Find(t.files, index); !ok || name == "" {
		return nil
	}
	var weights []File
	var missing []string
	for _, shard := range t.facts.Indexes[index] {
		// A name that leaves the index's folder, or is of another format, is nobody's shard.
		if !fs.ValidPath(path.Clean(shard)) || path.Ext(shard) != path.Ext(name) {
			continue
		}
		shard = path.Join(Parent(index), shard)
		if f, ok := Find(t.files, shard); ok {
			weights = append(weights, f)
		} else if len(missing) < maxMissing {
			missing = append(missing, shard)
		}
	}
	if len(weights) == 0 {
		return nil
	}
	s := t.newSet(name, weights)
	s.indexed = true
	s.missing = missing
	return s
}

// nameSavings makes the sets of files that share a name, and differ in their count of
// shards. The one that a loader would take gets the name, unless an index has taken it.
func (t *Tree) nameSavings(name string, byCount map[string][]File, taken bool) []*set {
	var sets []*set
	for _, count := range slices.Sorted(maps.Keys(byCount)) {
		s := t.newSet(name, byCount[count])
		s.name = fmt.Sprintf("%s (%s)", name, cmp.Or(count, "unindexed"))
		if strings.HasPrefix(count, "merged ") {
			s.name = s.weights[0].Path
			taken = true
		} else if count != "" {
			s.missing = s.gaps()
			s.leftover = true
		}
		sets = append(sets, s)
	}
	if taken {
		return sets
	}
	latest := slices.IndexFunc(sets, func(s *set) bool { return s.leftover && len(s.missing) == 0 })
	latest = max(latest, 0)
	sets[latest].name = name
	sets[latest].leftover = false
	return sets
}

func (t *Tree) newSet(name string, weights []File) *set {
	slices.SortFunc(weights, func(a, b File) int { return CompareNatural(a.Path, b.Path) })
	s := &set{name: name, plain: name, format: formatOfSet(name), weights: slices.Compact(weights), folder: t.folders[Parent(name)]}
	s.home = homeOf(s.folder.path, s.format)
	s.family, s.variant = splitVariant(name, s.folder.pipeline != nil)
	switch base := path.Base(name); {
	case adapterName.MatchString(base):
		s.role = roleAdapter
	case projectorName.MatchString(base):
		s.role = roleProjector
	case trainingName.MatchString(base):
		s.role = roleTraining
	}
	return s
}

// gaps gives the shards that the names of the others show to be absent. Some writers
// count from 0. Data sets are named in the same way, so it judges only what is surely weights.
func (s *set) gaps() (missing []string) {
	if s.format != safetensors && s.format != gguf && s.family != mainFamily {
		return nil
	}
	present := map[int]bool{}
	for _, f := range s.weights {
		number, _ := strconv.Atoi(shardOfN.FindStringSubmatch(path.Base(f.Path))[1]) // One that overflows is no shard's.
		present[number] = true
	}
	dir, name := path.Split(s.weights[0].Path)
	at := shardOfN.FindStringSubmatchIndex(name)
	last, _ := strconv.Atoi(name[at[4]:at[5]])
	if present[0] {
		last--
	}
	for number := 1; number <= last && len(missing) < maxMissing; number++ {
		if !present[number] {
			missing = append(missing, fmt.Sprintf("%s%s%0*d%s", dir, name[:at[2]], at[3]-at[2], number, name[at[3]:]))
		}
	}
	return missing
}

// inFormatFolder reports whether the set lies in a folder like onnx, under its home.
func (s *set) inFormatFolder() bool { return s.folder.path != s.home }

// isSingleFile reports whether the set is one file that has the set's own name.
func (s *set) isSingleFile() bool { return len(s.weights) == 1 && s.weights[0].Path == s.plain }

// rivals reports whether two sets are known to be the same weights, in another format,
// precision or saving.
func (s *set) rivals(other *set) bool {
	singleBesideIndex := func(a, b *set) bool { return a.plain == b.plain && a.isSingleFile() && b.indexed }
	ggufOfModel := func(a, b *set) bool { return a.format == gguf && b.isWholeModel() }
	switch {
	case s == other || s.home != other.home || s.role != other.role || s.folder.opaque:
		return false
	case singleBesideIndex(s, other) || singleBesideIndex(other, s):
		return false // transformers takes the single file, and vLLM the index.
	case s.family == other.family:
		return true
	case ggufOfModel(s, other) || ggufOfModel(other, s):
		return true
	}
	// An export may cut a model into several graphs: onnx/encoder_model.onnx.
	return s.folder != other.folder && s.isNamedAsModel() && other.isNamedAsModel()
}

// isWholeModel reports whether the set is surely all of a model, and not one part of it.
func (s *set) isWholeModel() bool { return s.format == gguf || s.family == mainFamily }

func (s *set) isNamedAsModel() bool { return s.family == "weight" || weightsStem.MatchString(s.family) }

// A group is some sets of one home that may be rivals. A folder can hold 100,000 sets,
// so each is compared with one set of each group, and not with all.
type group struct {
	home string
	role role
	kind string
}

// groups gives the groups that s is in, and those in which its rivals are.
func (s *set) groups() (own, rivals []group) {
	in := func(kind string) group { return group{s.home, s.role, kind} }
	own = []group{in("family " + s.family)}
	rivals = []group{in("family " + s.family), in("family " + mainFamily), in(gguf), in("models")}
	if s.format == gguf {
		own = append(own, in(gguf))
	}
	if s.isNamedAsModel() {
		own = append(own, in("models"))
	}
	return own, rivals
}
