package placement

// How the name in a request becomes the nodes that have what it names.

import (
	"hash/maphash"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	names "stoke.dev/stoke/internal/engine/model"
)

// maxCheckpoints bounds what is remembered of one revision.
const maxCheckpoints = 1024

// A digest stands for a checkpoint's weights. It is 0 where a node has not said.
type digest uint64

var digestSeed = maphash.MakeSeed()

func digestOf(weights string) digest {
	if weights == "" {
		return 0
	}
	return digest(maphash.String(digestSeed, weights))
}

// A checkpoint is one of a revision's.
type checkpoint struct {
	name     string
	sets     []string
	weights  digest
	size     int64
	selected bool              // Some node takes the model's bare name to mean it.
	holders  map[*node]holding // Nil while no node has listed it apart from its revision.
}

// setCheckpoints records the checkpoints that a node lists apart from its revisions.
func (f *Fleet) setCheckpoints(n *node, listed []api.HeldCheckpoint) {
	for _, row := range listed {
		var rev *revision
		if m := f.models[row.Model]; m != nil {
			rev = m.find(row.Revision)
		}
		if rev == nil {
			continue
		}
		h := holdingOf(row.Holding)
		_, holds := rev.holders[n]
		c := rev.checkpoint(row.Checkpoint, h)
		if !holds || c == nil {
			continue
		}
		c.sets = row.Sets
		if h.cached > 0 || h.fetching || h.tier > none {
			if c.holders == nil {
				c.holders = map[*node]holding{}
			}
			c.holders[n] = h
		}
	}
}

// checkpoint gives the record of what h is of, or nil if it can have none.
func (rev *revision) checkpoint(name string, h holding) *checkpoint {
	for _, c := range rev.checkpoints {
		if c.weights == h.weights && c.name == name {
			return c
		}
	}
	if h.weights == 0 || len(rev.checkpoints) == maxCheckpoints {
		return nil
	}
	c := &checkpoint{name: name, sets: []string{name}, weights: h.weights, size: h.total}
	rev.checkpoints = append(rev.checkpoints, c)
	return c
}

// A subject is a model, or one of its checkpoints, as a request named it.
type subject struct {
	name       string
	checkpoint string    // Empty for the bare name.
	revision   *revision // Never nil. It has no holders if the model is unknown.
	size       int64
	sources    []source
}

// A source is some nodes that may have a subject.
type source struct {
	holders map[*node]holding
	weights []digest // Only a holding of one of these counts. With nil, any does.
}

func (s subject) is(other subject) bool {
	return s.name == other.name && s.checkpoint == other.checkpoint
}

// heldBy gives the most that a node has of the subject.
func (s subject) heldBy(n *node) (best holding, held bool) {
	if len(s.sources) == 1 && s.sources[0].weights == nil { // The usual case, and it is asked of every node.
		best, held = s.sources[0].holders[n]
		return best, held
	}
	for _, from := range s.sources {
		h, ok := from.holders[n]
		if !ok || from.weights != nil && !slices.Contains(from.weights, h.weights) {
			continue
		}
		fetching := h.fetching || best.fetching
		if !held || h.tier > best.tier || h.tier == best.tier && h.cached > best.cached {
			best = h
		}
		best.fetching = fetching && best.tier < disk
		held = true
	}
	return best, held
}

// countHolders counts the live nodes that have any of the subject.
func (s subject) countHolders(now time.Time) (count int) {
	for i, from := range s.sources {
		earlier := subject{sources: s.sources[:i]}
		for n := range from.holders {
			h, _ := subject{sources: s.sources[i : i+1]}.heldBy(n)
			if h.tier == none || !n.live(now) {
				continue
			}
			if counted, _ := earlier.heldBy(n); counted.tier == none {
				count++
			}
		}
	}
	return count
}

// relative gives a name as a path under the mount, as nodes take it.
func (f *Fleet) relative(name string) string {
	name = path.Clean(strings.TrimSpace(name))
	for dir := name; path.IsAbs(dir) && dir != "/"; dir = path.Dir(dir) {
		if f.mounts[dir] || dir == "/models" {
			name = name[len(dir):]
			break
		}
	}
	return strings.Trim(name, "/")
}

// resolve takes a model, NAME@REVISION, or a file or folder in either.
func (f *Fleet) resolve(given string) subject {
	name := f.relative(given)
	for root := name; root != ""; root = names.Parent(root) {
		rel := strings.TrimPrefix(name[len(root):], "/")
		if m := f.models[root]; m != nil && m.current != nil { // A Hub's commit is part of a model's name.
			if s, ok := part(f.whole(m), f.related(m), rel); ok {
				return s
			}
		}
		if base, id := names.CutRevision(root); id != "" {
			return f.atRevision(base, id, rel)
		}
	}
	return subject{name: name, revision: &revision{}}
}

// atRevision is resolve for one revision, which no other stands in for.
func (f *Fleet) atRevision(name, id, rel string) subject {
	s := subject{name: name, revision: &revision{id: id}}
	m := f.models[name]
	if m == nil || m.current == nil {
		return s
	}
	s.size = m.current.size
	rev := m.find(id)
	if rev == nil {
		return s
	}
	s.revision, s.size, s.sources = rev, rev.size, []source{{holders: rev.holders}}
	if narrowed, ok := part(s, []*revision{rev}, rel); ok || narrowed.checkpoint != "" {
		return narrowed
	}
	return s
}

// related gives the revisions that may have a model's weights: its own, and those of
// the folders around it.
func (f *Fleet) related(m *model) []*revision {
	revisions := slices.Clip(m.revisions)
	for dir := names.Parent(m.name); dir != ""; dir = names.Parent(dir) {
		if outer := f.models[dir]; outer != nil {
			revisions = append(revisions, outer.revisions...)
		}
	}
	return revisions
}

// whole gives the subject of a model's bare name. A node that has not yet seen a new
// revision still has the model, if the weights are the same in both.
func (f *Fleet) whole(m *model) subject {
	s := subject{name: m.name, revision: m.current, size: m.current.size, sources: []source{{holders: m.current.holders}}}
	var all, selected []digest
	for _, c := range m.current.checkpoints {
		all = append(all, c.weights)
		if c.selected {
			selected = append(selected, c.weights)
		}
	}
	for _, rev := range f.related(m) {
		switch {
		case rev == m.current:
		case slices.Contains(m.revisions, rev):
			s.addSelected(rev, all)
			s.addListed(rev, selected)
		default:
			s.addSelected(rev, selected)
			s.addListed(rev, selected)
		}
	}
	return s
}

// addSelected adds the nodes whose selected checkpoint of a revision has some weights.
func (s *subject) addSelected(rev *revision, weights []digest) {
	if slices.ContainsFunc(rev.checkpoints, func(c *checkpoint) bool { return slices.Contains(weights, c.weights) }) {
		s.sources = append(s.sources, source{rev.holders, weights})
	}
}

// addListed adds the nodes that list such a checkpoint apart.
func (s *subject) addListed(rev *revision, weights []digest) {
	for _, c := range rev.checkpoints {
		if len(c.holders) > 0 && slices.Contains(weights, c.weights) {
			s.sources = append(s.sources, source{holders: c.holders})
		}
	}
}

// part narrows a model to the checkpoint that a file or folder of it names. It reports
// false for a folder that no node knows, which may be a model of its own.
func part(whole subject, related []*revision, rel string) (subject, bool) {
	if rel == "" {
		return whole, true
	}
	s := subject{name: whole.name, checkpoint: rel, revision: whole.revision}
	var weights []digest
	for _, c := range whole.revision.checkpoints {
		isFile := slices.Contains(c.sets, names.SetOf(rel))
		inFolder := slices.ContainsFunc(c.sets, func(set string) bool { return names.Inside(set, rel) })
		// A file that several checkpoints share names the first.
		if isFile && (weights == nil || c.name == s.checkpoint) {
			s.checkpoint = c.name
		} else if isFile || !inFolder {
			continue
		}
		weights = append(weights, c.weights)
		s.size = max(s.size, c.size)
	}
	for _, rev := range related {
		s.addSelected(rev, weights)
		s.addListed(rev, weights)
	}

	namesWeights := names.IsWeights(names.File{Path: rel, Size: math.MaxInt64}) || names.IsIndex(rel)
	switch {
	case weights != nil:
		return s, true
	case namesWeights && len(whole.revision.checkpoints) > 0: // No node has it.
		return s, names.Parent(rel) == ""
	}
	return whole, names.Parent(rel) == "" && (namesWeights || path.Ext(rel) == ".json")
}
