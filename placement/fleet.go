// Package placement scores nodes by the seconds until a model could be ready on
// them. It does no I/O and reads no clock, so the hint service and the fleet
// simulator run the same code. All of its state is rebuilt from node reports.
package placement

import (
	"cmp"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/choice"
)

const (
	// Heartbeat is the longest that a live node is silent.
	Heartbeat = 4 * time.Second
	// Silence is how long a node counts without a report.
	Silence = 3 * Heartbeat
)

// A Fleet is what is known of all nodes. Methods that change it say so; the
// others may run side by side.
type Fleet struct {
	nodes     map[string]*node
	list      []*node // The same, for scans.
	models    map[string]*model
	revisions map[revisionKey]*revision
	mounts    map[string]bool
	chosen    chosen

	stateBytes int // At least what the fields above take.
	claimed    claimLedger
}

// maxMounts bounds how many nodes' mount points are known as prefixes of names.
const maxMounts = 64

type node struct {
	api.Report // Without its lists of models.
	seen       time.Time
	revisions  []*revision // Those that it is a holder of, each once.
	claims     []claim

	engines   map[string]*engine // By model.
	tasks     []api.Task
	listBytes int // Of both.
}

func (n *node) live(now time.Time) bool { return now.Sub(n.seen) < Silence }

// understands is false for a heartbeat whose digest stands for models that the node has
// not listed. n may be nil.
func (n *node) understands(r *api.Report) bool {
	return r.Models != nil || n != nil && n.Digest == r.Digest
}

type model struct {
	name      string
	current   *revision   // The one that a source confirmed last.
	revisions []*revision // In the order in which they were first seen.
}

type revisionKey struct {
	model *model
	id    string
}

type revision struct {
	revisionKey
	confirmed time.Time
	size      int64 // As last reported.
	holders   *table[holding]
	joined    table[membership] // Nodes that have asked for peers.

	checkpoints []*checkpoint // Empty if only nodes that name none have reported it.
}

func (rev *revision) unused() bool { return len(rev.holders.all())+len(rev.joined.all()) == 0 }

// A holding is kept small: a large fleet has a million.
type holding struct {
	cached, total int64
	weights       digest
	tier          tier
	fetching      bool
}

func holdingOf(h api.Holding) holding {
	return holding{h.CachedBytes, h.TotalBytes, digestOf(h.Weights), tier(max(0, slices.Index(tierNames, h.Tier))), h.Fetching}
}

// begun reports whether the node has, or is fetching, any of it.
func (h holding) begun() bool { return h.cached > 0 || h.fetching || h.tier > none }

type tier uint8

const (
	none tier = iota
	partial
	disk
	memory
	gpu
)

var tierNames = []api.Tier{api.TierNone, api.TierPartial, api.TierDisk, api.TierMemory, api.TierGPU}

// NewFleet returns a fleet with no nodes.
func NewFleet() *Fleet {
	f := &Fleet{
		nodes:     map[string]*node{},
		models:    map[string]*model{},
		revisions: map[revisionKey]*revision{},
		mounts:    map[string]bool{},
		chosen:    chosen{set: choice.Set{}},
	}
	f.mergeChoices(nil)
	return f
}

// Apply changes the fleet by a report. It returns false for a heartbeat whose
// digest it does not know; the node must then send its models.
func (f *Fleet) Apply(r api.Report, now time.Time) bool {
	n := f.nodes[r.Node]
	if r.Leaving {
		f.remove(func(other *node) bool { return other == n })
		return true
	}
	if !n.understands(&r) {
		return false
	}
	f.stateBytes += f.reportGrowth(&r)
	if n == nil {
		n = &node{}
		f.nodes[r.Node] = n
		f.list = append(f.list, n)
	}
	if r.Models != nil {
		f.mergeChoices(r.Choices)
		n.tasks = r.Tasks
		f.setModels(n, r.Models, r.Checkpoints, now)
		n.engines = enginesOf(&r)
		n.listBytes = listBytes(&r)
	}
	if r.Mount != "" && len(f.mounts) < maxMounts {
		f.mounts[r.Mount] = true
	}
	n.Report = trimmed(r)
	n.seen = now
	n.dropEndedClaims(now)
	return true
}

// trimmed gives the part of a report that a node keeps.
func trimmed(r api.Report) api.Report {
	r.Models = nil
	r.Checkpoints = nil
	r.StartCaches = nil
	r.EngineStarts = nil
	r.Choices = nil
	r.Tasks = nil
	r.GPUs = slices.Clone(r.GPUs)
	for i := range r.GPUs {
		r.GPUs[i].Name = ""
		r.GPUs[i].PIDs = nil
	}
	return r
}

func (f *Fleet) setModels(n *node, holdings []api.Holding, checkpoints []api.HeldCheckpoint, now time.Time) {
	before := n.revisions
	for _, rev := range before {
		rev.holders.remove(n)
		for _, c := range rev.checkpoints {
			c.holders.remove(n)
		}
	}
	n.revisions = make([]*revision, 0, len(holdings))
	for _, h := range holdings {
		f.addHolding(n, h, now)
	}
	if len(n.revisions) < len(holdings) { // Some came twice.
		n.revisions = slices.Clone(n.revisions)
	}
	f.setCheckpoints(n, checkpoints)

	pruned := map[*model]bool{}
	for _, rev := range before {
		if rev.unused() && !pruned[rev.model] {
			pruned[rev.model] = true
			f.prune(rev.model)
		}
	}
}

func (f *Fleet) addHolding(n *node, h api.Holding, now time.Time) {
	rev := f.revision(h.Model, h.Revision)
	if !rev.holders.has(n) {
		n.revisions = append(n.revisions, rev)
	}
	held := holdingOf(h)
	rev.holders.set(n, held)
	if c := rev.checkpoint(h.Checkpoint, held); c != nil {
		c.selected = true
	}
	if h.CachedBytes > 0 || rev.size == 0 {
		rev.size = h.TotalBytes
	}
	// A clock that runs ahead must not keep its revision current for ever.
	if h.Confirmed.After(now) {
		h.Confirmed = now
	}
	if h.Confirmed.After(rev.confirmed) {
		rev.confirmed = h.Confirmed.UTC() // Any other zone is an allocation of its own.
	}
	if m := rev.model; m.current == nil || rev.confirmed.After(m.current.confirmed) {
		m.current = rev
	}
	if f.chosen.set[h.Model].Revision != "" {
		f.elect(rev.model)
	}
}

// revision finds or makes a revision's record.
func (f *Fleet) revision(name, id string) *revision {
	m := f.models[name]
	if m == nil {
		m = &model{name: name}
		f.models[name] = m
	}
	rev := f.find(m, id)
	if rev == nil {
		rev = &revision{revisionKey: revisionKey{m, id}, holders: &table[holding]{}}
		f.revisions[rev.revisionKey] = rev
		m.revisions = append(m.revisions, rev)
	}
	return rev
}

// find gives a revision's record, or nil. m may be nil.
func (f *Fleet) find(m *model, id string) *revision { return f.revisions[revisionKey{m, id}] }

// prune forgets what no node has. The current revision stays as long as any other
// does, or an outdated one would count as cached again.
func (f *Fleet) prune(m *model) {
	inUse := slices.ContainsFunc(m.revisions, func(rev *revision) bool { return !rev.unused() })
	m.revisions = deleteAndShrink(m.revisions, func(rev *revision) bool {
		if !rev.unused() || inUse && rev == m.current {
			return false
		}
		delete(f.revisions, rev.revisionKey)
		return true
	})
	if !inUse {
		delete(f.models, m.name)
	}
}

// deleteAndShrink is slices.DeleteFunc, but it also frees the room that is left over.
func deleteAndShrink[T any](list []T, gone func(T) bool) []T {
	kept := slices.DeleteFunc(list, gone)
	if len(kept) == len(list) {
		return list
	}
	return append([]T(nil), kept...)
}

func (f *Fleet) remove(gone func(*node) bool) {
	f.list = slices.DeleteFunc(f.list, func(n *node) bool {
		if !gone(n) {
			return false
		}
		f.setModels(n, nil, nil, time.Time{})
		delete(f.nodes, n.Node)
		*n = node{} // A revision's joined table may point at it for a little longer.
		return true
	})
}

// Expire changes the fleet by freeing what has been silent. Answers leave it out
// even before that.
func (f *Fleet) Expire(now time.Time) {
	f.remove(func(n *node) bool { return !n.live(now) })
	for _, m := range f.models {
		for _, rev := range m.revisions {
			for n, member := range rev.joined.all() {
				if !member.active(now) {
					rev.joined.remove(n)
				}
			}
		}
		f.prune(m)
	}
	f.stateBytes = f.countStateBytes()
}

// Live reports whether a node has been heard from lately.
func (f *Fleet) Live(name string, now time.Time) bool {
	n := f.nodes[name]
	return n != nil && n.live(now)
}

// isOpen reports whether replicas may be sent to a node.
func (f *Fleet) isOpen(name string, now time.Time) bool {
	return f.Live(name, now) && !f.nodes[name].Draining
}

// Name gives the name that a model goes by here, without its revision.
func (f *Fleet) Name(given string) string { return f.resolve(given).name }

// Complete gives the name and tier of each model whose current weights a node has
// whole, largest first. A node that is draining has none.
func (f *Fleet) Complete(name string, now time.Time) (list []api.Holding) {
	if !f.isOpen(name, now) {
		return nil
	}
	n := f.nodes[name]
	judged := map[*model]bool{} // A node that has two revisions has the model once.
	for _, rev := range n.revisions {
		m := rev.model
		if judged[m] {
			continue
		}
		if len(m.revisions) > 1 {
			judged[m] = true
		}
		h := m.current.holders.all()[n]
		if h.tier < disk && len(m.revisions) > 1 {
			h, _ = f.whole(m).heldBy(n)
		}
		if h.tier >= disk {
			list = append(list, api.Holding{Model: m.name, Tier: tierNames[h.tier], TotalBytes: h.total})
		}
	}
	slices.SortFunc(list, func(a, b api.Holding) int {
		return cmp.Or(cmp.Compare(b.TotalBytes, a.TotalBytes), cmp.Compare(a.Model, b.Model))
	})
	return list
}
