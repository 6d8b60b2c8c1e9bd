// Package placement scores nodes by the seconds until a model could be ready on
// them. It does no I/O and reads no clock, so the hint service and the fleet
// simulator run the same code. All of its state is rebuilt from node reports.
package placement

import (
	"cmp"
	"slices"
	"time"

	"stoke.dev/stoke/api"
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
	nodes  map[string]*node
	list   []*node // The same, for scans.
	models map[string]*model
	mounts map[string]bool
}

type node struct {
	api.Report // Without Models.
	seen       time.Time
	models     []*model
	claims     []claim
}

func (n *node) live(now time.Time) bool { return now.Sub(n.seen) < Silence }

type model struct {
	name      string
	current   *revision // The one that a source confirmed last.
	revisions []*revision
}

type revision struct {
	id        string
	confirmed time.Time
	size      int64 // As last reported.
	holders   map[*node]holding
	joined    map[*node]membership // Nodes that have asked for peers.

	checkpoints []*checkpoint // Empty if only nodes that name none have reported it.
}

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
	return &Fleet{nodes: map[string]*node{}, models: map[string]*model{}, mounts: map[string]bool{}}
}

// Apply changes the fleet by a report. It returns false for a heartbeat whose
// digest it does not know; the node must then send its models.
func (f *Fleet) Apply(r api.Report, now time.Time) bool {
	n := f.nodes[r.Node]
	switch {
	case r.Leaving:
		f.remove(func(other *node) bool { return other == n })
		return true
	case r.Models == nil && (n == nil || n.Digest != r.Digest):
		return false
	case n == nil:
		n = &node{}
		f.nodes[r.Node], f.list = n, append(f.list, n)
	}
	if r.Models != nil {
		f.setModels(n, r.Models, r.Checkpoints, now)
	}
	if r.Mount != "" && len(f.mounts) < 64 {
		f.mounts[r.Mount] = true
	}
	r.Models, r.Checkpoints = nil, nil
	n.Report, n.seen = r, now
	n.claims = slices.DeleteFunc(n.claims, func(c claim) bool { return !now.Before(c.until) })
	return true
}

func (f *Fleet) setModels(n *node, holdings []api.Holding, checkpoints []api.HeldCheckpoint, now time.Time) {
	before := n.models
	for _, m := range before {
		for _, rev := range m.revisions {
			delete(rev.holders, n)
			for _, c := range rev.checkpoints {
				delete(c.holders, n)
			}
		}
	}
	n.models = make([]*model, 0, len(holdings))
	for _, h := range holdings {
		m, rev := f.revision(h.Model, h.Revision)
		held := holdingOf(h)
		rev.holders[n] = held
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
			rev.confirmed = h.Confirmed
		}
		if m.current == nil || rev.confirmed.After(m.current.confirmed) {
			m.current = rev
		}
		n.models = append(n.models, m)
	}
	f.setCheckpoints(n, checkpoints)
	for _, m := range before {
		f.prune(m)
	}
}

func (f *Fleet) revision(name, id string) (*model, *revision) {
	m := f.models[name]
	if m == nil {
		m = &model{name: name}
		f.models[name] = m
	}
	rev := m.find(id)
	if rev == nil {
		rev = &revision{id: id, holders: map[*node]holding{}}
		m.revisions = append(m.revisions, rev)
	}
	return m, rev
}

func (m *model) find(id string) *revision {
	for _, rev := range m.revisions {
		if rev.id == id {
			return rev
		}
	}
	return nil
}

// prune forgets what no node has. The current revision stays as long as any other
// does, or an outdated one would count as cached again.
func (f *Fleet) prune(m *model) {
	unused := func(rev *revision) bool { return len(rev.holders)+len(rev.joined) == 0 }
	m.revisions = slices.DeleteFunc(m.revisions, func(rev *revision) bool { return unused(rev) && rev != m.current })
	if len(m.revisions) == 0 || len(m.revisions) == 1 && unused(m.revisions[0]) {
		delete(f.models, m.name)
	}
}

func (f *Fleet) remove(gone func(*node) bool) {
	f.list = slices.DeleteFunc(f.list, func(n *node) bool {
		if !gone(n) {
			return false
		}
		f.setModels(n, nil, nil, time.Time{})
		delete(f.nodes, n.Node)
		return true
	})
}

// Expire changes the fleet by freeing what has been silent. Answers leave it out
// even before that.
func (f *Fleet) Expire(now time.Time) {
	f.remove(func(n *node) bool { return !n.live(now) })
	for _, m := range f.models {
		for _, rev := range m.revisions {
			for n, member := range rev.joined {
				if !member.active(now) {
					delete(rev.joined, n)
				}
			}
		}
		f.prune(m)
	}
}

// Live reports whether a node has been heard from lately.
func (f *Fleet) Live(name string, now time.Time) bool {
	n := f.nodes[name]
	return n != nil && n.live(now)
}

// Name gives the name that a model goes by here, without its revision.
func (f *Fleet) Name(given string) string { return f.resolve(given).name }

// Complete gives the name and tier of each model whose current weights a node has
// whole, largest first.
func (f *Fleet) Complete(name string, now time.Time) (list []api.Holding) {
	if !f.Live(name, now) {
		return nil
	}
	n := f.nodes[name]
	for _, m := range n.models {
		h := m.current.holders[n]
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
	return slices.Compact(list) // A node that has two revisions has the model once.
}
