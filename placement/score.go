package placement

import (
	"cmp"
	"math"
	"slices"
	"time"

	"stoke.dev/stoke/api"
)

// What is assumed of a node until it has measured itself, in bytes a second.
const (
	usualNetwork = 250e6
	usualDisk    = 1e9
	usualDevice  = 10e9
)

const (
	attachSeconds = 0.01 // To a model that is already on the GPU.
	originSeconds = 0.5  // Listings and first bytes, whatever the size.

	// ClaimTime is how long an answer counts as load. By then the replica shows in
	// its node's own reports.
	ClaimTime = 30 * time.Second
)

// A claim is a replica that has just been placed, or a prewarm.
type claim struct {
	*subject           // Shared by the claims of one request, and without its revision.
	fetch    int64     // Bytes that it adds to the node's queue.
	loaded   time.Time // When it should be done with the disk.
	devices  []string
	memory   int64 // On each.
	replica  bool
	until    time.Time
}

// A score is a node's state for one model.
type score struct {
	*node
	holding
	seconds float64
	loading float64 // The part that keeps the disk busy.
	fetch   int64   // Bytes that nobody has asked this node for yet.

	engine        float64 // The part that is the engine's own.
	hasStartCache bool
}

// score is the time for the weights, and then the engine's own.
func (n *node) score(s subject, now time.Time) score {
	out := n.scoreWeights(s, now)
	out.engine, out.hasStartCache = n.engineSeconds(s)
	out.seconds += out.engine
	return out
}

// scoreWeights is the queue ahead, plus the slowest of the stages, since they overlap.
func (n *node) scoreWeights(s subject, now time.Time) score {
	h, held := s.heldBy(n)
	if !held {
		h.total = s.size
	}
	out := score{node: n, holding: h}
	if h.tier == gpu {
		out.seconds = attachSeconds
		return out
	}
	out.loading = float64(h.total) / cmp.Or(n.Speeds.Device, usualDevice)
	if h.tier < memory {
		out.loading = max(out.loading, float64(h.total)/cmp.Or(n.Speeds.Disk, usualDisk))
	}
	missing, queued, asked := h.total-h.cached, n.QueuedBytes, h.fetching
	var busy float64
	for _, c := range n.claims {
		if !now.Before(c.until) {
			continue
		}
		busy = max(busy, c.loaded.Sub(now).Seconds())
		if c.is(s) {
			asked = true
		} else if other, _ := c.heldBy(n); !other.fetching && other.tier < disk { // Not in its reports yet.
			queued += c.fetch
		}
	}
	out.seconds = attachSeconds + busy + out.loading
	if h.tier < disk {
		if h.fetching {
			queued = max(0, queued-missing)
		}
		if !asked {
			out.fetch = missing
		}
		out.seconds = originSeconds + max(out.seconds, float64(queued+missing)/cmp.Or(n.Speeds.Network, usualNetwork))
	}
	return out
}

// better orders scores, best first.
func better(a, b score) int {
	if a.seconds != b.seconds {
		return cmp.Compare(a.seconds, b.seconds)
	}
	return cmp.Or(
		cmp.Compare(b.tier, a.tier),
		cmp.Compare(b.cached, a.cached),
		cmp.Compare(b.FreeBytes, a.FreeBytes),
		cmp.Compare(a.Node, b.Node),
	)
}

func (s score) wire() api.NodeScore {
	return api.NodeScore{
		Node:          s.Node,
		Tier:          tierNames[s.tier],
		CachedBytes:   s.cached,
		TotalBytes:    s.total,
		ReadySeconds:  math.Round(s.seconds*1000) / 1000,
		EngineSeconds: math.Round(s.engine*1000) / 1000,
		StartCache:    s.hasStartCache,
	}
}

// among gives the named nodes, or all if none is named. They may not be live.
func (f *Fleet) among(names []string) []*node {
	if len(names) == 0 {
		return f.list
	}
	var nodes []*node
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if n := f.nodes[name]; n != nil {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// best gives the best limit of the live nodes that fit, or all of them if limit is 0.
func best(nodes []*node, s subject, limit int, now time.Time, fits func(score) bool) (top []score) {
	cut := func() {
		slices.SortFunc(top, better)
		if limit > 0 {
			top = top[:min(limit, len(top))]
		}
	}
	full := false // top[limit-1] is then a score that a newcomer has to beat.
	for _, n := range nodes {
		if !n.live(now) {
			continue
		}
		got := n.score(s, now)
		beaten := full && better(got, top[limit-1]) >= 0
		if beaten || !fits(got) {
			continue
		}
		top = append(top, got)
		if len(top) == 2*limit {
			cut()
			full = true
		}
	}
	cut()
	return top
}

func (s subject) locality(scores []score) api.Locality {
	out := api.Locality{Model: s.name, Revision: s.revision.id, Nodes: make([]api.NodeScore, len(scores))}
	for i, score := range scores {
		out.Nodes[i] = score.wire()
	}
	return out
}

// Locality ranks the live nodes that are not draining for a model, and gives the best limit of them, or
// all if limit is 0. An outdated revision counts only if its weights are the current ones.
func (f *Fleet) Locality(name string, limit int, now time.Time) api.Locality {
	s := f.toStart(name, now)
	return s.locality(best(f.list, s, limit, now, func(got score) bool { return !got.Draining }))
}

// Preferences rates each named node for a replica that needs all the models: 1 for
// the soonest ready, down to 0 for the slowest. A node that has none of their bytes
// gets 0, so the ratings are neutral when nothing is cached.
func (f *Fleet) Preferences(models, nodes []string, now time.Time) []float64 {
	subjects := make([]subject, len(models))
	var worst float64 // At least what a node that knows nothing would take.
	for i, name := range models {
		subjects[i] = f.toStart(name, now)
		worst += new(node).score(subjects[i], now).seconds
	}
	soonest := math.Inf(1)
	seconds := make(map[string]float64, len(nodes)) // 0 for a node that has none of the bytes.
	for _, name := range nodes {
		if _, scored := seconds[name]; scored || !f.isOpen(name, now) {
			continue
		}
		var sum float64
		cached := false
		for _, s := range subjects {
			got := f.nodes[name].score(s, now)
			sum += got.seconds
			cached = cached || got.tier > none || got.hasStartCache
		}
		worst = max(worst, sum)
		seconds[name] = 0
		if cached {
			seconds[name] = sum
			soonest = min(soonest, sum)
		}
	}
	ratings := make([]float64, len(nodes))
	for i, name := range nodes {
		if s := seconds[name]; s > 0 && worst > soonest {
			ratings[i] = (worst - s) / (worst - soonest)
		}
	}
	return ratings
}
