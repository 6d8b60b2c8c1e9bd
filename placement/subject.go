package placement

// How the name in a request becomes the nodes that have what it names.

import (
	"cmp"
	"hash/maphash"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	names "stoke.dev/stoke/internal/engine/model"
)

const (
	// maxCheckpoints bounds what is remembered of one revision.
	maxCheckpoints = 1024

	// These bound the search for other revisions that have a subject's weights: how many
	// revisions and checkpoints are looked at, and how many finds are kept.
	maxRelated = 4096
	maxSources = 64
)

// A digest stands for a checkpoint's weights. It is 0 where a node has not said. It is
// short, since it is compared only among one model's checkpoints.
type digest uint32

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
	selected bool            // Some node takes the model's bare name to mean it.
	holders  *table[holding] // Nil while no node has listed it apart from its revision.
}

// setCheckpoints records the checkpoints that a node lists apart from its revisions.
func (f *Fleet) setCheckpoints(n *node, listed []api.HeldCheckpoint) {
	for _, row := range listed {
		rev := f.find(f.models[row.Model], row.Revision)
		if rev == nil || !rev.holders.has(n) {
			continue
		}
		h := holdingOf(row.Holding)
		c := rev.checkpoint(row.Checkpoint, h)
		if c == nil {
			continue
		}
		c.sets = row.Sets
		if !h.begun() {
			continue
		}
		if c.holders == nil {
			c.holders = &table[holding]{}
		}
		c.holders.set(n, h)
	}
}

func (rev *revision) findCheckpoint(name string, weights digest) *checkpoint {
	for _, c := range rev.checkpoints {
		if c.weights == weights && c.name == name {
			return c
		}
	}
	return nil
}

// checkpoint finds or makes the record of the checkpoint that h is a holding of. It is
// nil if h names no weights, or the revision has too many.
func (rev *revision) checkpoint(name string, h holding) *checkpoint {
	if c := rev.findCheckpoint(name, h.weights); c != nil {
		return c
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
	engine     usualEngine
}

// A source is some nodes that may have a subject.
type source struct {
	holders *table[holding]
	weights []digest // Only a holding of one of these counts. With nil, any does.
}

func (from source) counts(h holding) bool {
	return from.weights == nil || slices.Contains(from.weights, h.weights)
}

func (s subject) is(other subject) bool {
	return s.name == other.name && s.checkpoint == other.checkpoint
}

// heldBy gives the most that a node has of the subject.
func (s subject) heldBy(n *node) (best holding, held bool) {
	if len(s.sources) == 1 && s.sources[0].weights == nil { // The usual case, and it is asked of every node.
		best, held = s.sources[0].holders.all()[n]
		return best, held
	}
	for _, from := range s.sources {
		h, ok := from.holders.all()[n]
		if !ok || !from.counts(h) {
			continue
		}
		fetching := h.fetching || best.fetching
		more := cmp.Or(cmp.Compare(h.tier, best.tier), cmp.Compare(h.cached, best.cached)) > 0
		if !held || more {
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
		for n := range from.holders.all() {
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
	name := f.expand(f.relative(given))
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
	s := subject{name: name, revision: &revision{revisionKey: revisionKey{id: id}}}
	m := f.models[name]
	if m == nil || m.current == nil {
		return s
	}
	s.size = m.current.size
	rev := f.find(m, id)
	if rev == nil {
		return s
	}
	s.revision = rev
	s.size = rev.size
	s.sources = []source{{holders: rev.holders}}
	if narrowed, ok := part(s, []*revision{rev}, rel); ok || narrowed.checkpoint != "" {
		return narrowed
	}
	return s
}

// related gives the revisions that may have a model's weights: its own, and those of
// the folders around it. The nearest and newest come first, up to maxRelated.
func (f *Fleet) related(m *model) (revisions []*revision) {
	looked := 0
	for name := m.name; name != ""; name = names.Parent(name) {
		outer := f.models[name]
		if outer == nil {
			continue
		}
		for _, rev := range slices.Backward(outer.revisions) {
			looked += 1 + len(rev.checkpoints)
			if looked > maxRelated {
				return revisions
			}
			revisions = append(revisions, rev)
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
		case rev.model == m:
			s.addSelected(rev, all)
			s.addListed(rev, selected)
		default:
			s.addSelected(rev, selected)
			s.addListed(rev, selected)
		}
	}
	return s
}

func (s *subject) addSource(from source) {
	if len(s.sources) < maxSources {
		s.sources = append(s.sources, from)
	}
}

// addSelected adds the nodes whose selected checkpoint of a revision has some weights.
func (s *subject) addSelected(rev *revision, weights []digest) {
	if slices.ContainsFunc(rev.checkpoints, func(c *checkpoint) bool { return slices.Contains(weights, c.weights) }) {
		s.addSource(source{rev.holders, weights})
	}
}

// addListed adds the nodes that list such a checkpoint apart.
func (s *subject) addListed(rev *revision, weights []digest) {
	for _, c := range rev.checkpoints {
		if len(c.holders.all()) > 0 && slices.Contains(weights, c.weights) {
			s.addSource(source{holders: c.holders})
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
	setOfFile := names.SetOf(rel)
	for _, c := range whole.revision.checkpoints {
		isFile := slices.Contains(c.sets, setOfFile)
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
