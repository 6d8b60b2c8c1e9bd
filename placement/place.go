package placement

import (
	"cmp"
	"slices"
	"time"

	"stoke.dev/stoke/api"
)

// A bid is what one node offers for one more replica.
type bid struct {
	score
	devices  []string
	replicas int // Of this model, just placed here.
	spare    int // Devices that would still take such a replica.
}

// Place chooses a node and GPUs for each replica. Unless it is a dry run, it
// changes the fleet: the answer counts as load for ClaimTime, so that a burst of
// requests does not pile onto one GPU.
func (f *Fleet) Place(req api.PlaceRequest, now time.Time) api.Placements {
	if req.GPUs == 0 && req.GPUMemoryBytes > 0 {
		req.GPUs = 1
	}
	s := f.resolve(req.Model)
	var bids []bid
	for _, n := range f.among(req.Nodes) {
		if b, ok := n.bid(s, req, now); ok && n.live(now) {
			bids = append(bids, b)
		}
	}
	out := api.Placements{Model: s.name, Placements: []api.Placement{}}
	for len(out.Placements) < req.Replicas && len(bids) > 0 {
		i := 0
		for other := range bids {
			if prefer(req.Strategy, &bids[other], &bids[i]) < 0 {
				i = other
			}
		}
		won := bids[i]
		out.Placements = append(out.Placements, api.Placement{NodeScore: won.wire(), Devices: won.devices})
		if n, before := won.node, len(won.claims); req.DryRun {
			defer func() { n.claims = n.claims[:before] }()
		}
		won.claim(s, claim{devices: won.devices, memory: req.GPUMemoryBytes, replica: true}, now)
		var ok bool
		if bids[i], ok = won.bid(s, req, now); !ok {
			bids = slices.Delete(bids, i, i+1)
		}
	}
	out.Unplaced = req.Replicas - len(out.Placements)
	return out
}

// maxClaims bounds a node's claims, however fast requests come.
const maxClaims = 2048

func (got score) claim(s subject, c claim, now time.Time) {
	c.subject, c.fetch, c.until = s, got.fetch, now.Add(ClaimTime)
	if c.replica { // It joins the queue for the disk.
		c.loaded = now
		for _, other := range got.claims {
			if other.loaded.After(c.loaded) {
				c.loaded = other.loaded
			}
		}
		c.loaded = c.loaded.Add(time.Duration(max(got.loading, attachSeconds) * float64(time.Second)))
	}
	if len(got.claims) < maxClaims {
		got.claims = append(got.claims, c)
	}
}

func prefer(strategy string, a, b *bid) int {
	switch {
	case strategy == api.StrategySpread && a.replicas != b.replicas:
		return cmp.Compare(a.replicas, b.replicas)
	case strategy == api.StrategyPack && a.replicas != b.replicas:
		return cmp.Compare(b.replicas, a.replicas)
	case a.seconds != b.seconds:
		return cmp.Compare(a.seconds, b.seconds)
	case strategy == api.StrategyPack && a.spare != b.spare:
		return cmp.Compare(a.spare, b.spare)
	}
	return better(a.score, b.score)
}

func (n *node) bid(s subject, req api.PlaceRequest, now time.Time) (bid, bool) {
	b := bid{score: n.score(s, now), devices: []string{}}
	for _, c := range n.claims {
		if c.replica && c.name == s.name && now.Before(c.until) {
			b.replicas++
		}
	}
	if req.GPUs == 0 {
		return b, true
	}
	type offer struct {
		uuid     string
		left     int64
		users    int
		resident bool
	}
	var offers []offer
	for _, g := range n.GPUs {
		// A replica's ranks must reach each other, which MIG slices cannot.
		if g.FreeBytes == nil || g.Processes == nil || g.Kind == api.GPUSlice && req.GPUs > 1 {
			continue
		}
		o := offer{g.UUID, *g.FreeBytes - req.GPUMemoryBytes, *g.Processes, slices.Contains(g.Resident, s.name+"@"+s.revision.id)}
		if o.left += g.IdleBytes; o.resident { // It attaches to the weights, and needs room only for the rest.
			o.left += max(0, min(b.total, req.GPUMemoryBytes)-g.IdleBytes)
		}
		for _, c := range n.claims {
			if now.Before(c.until) && slices.Contains(c.devices, g.UUID) {
				o.left, o.users = o.left-c.memory, o.users+1
			}
		}
		if o.left >= 0 && (o.users == 0 || g.Kind == api.GPUShared && (g.Slots == 0 || o.users < g.Slots)) {
			offers = append(offers, o)
		}
	}
	if len(offers) < req.GPUs {
		return b, false
	}
	// The tightest fit keeps large devices for large replicas.
	slices.SortStableFunc(offers, func(x, y offer) int {
		switch {
		case x.resident != y.resident && x.resident:
			return -1
		case x.resident != y.resident:
			return 1
		case req.Strategy != api.StrategyPack && x.users != y.users:
			return cmp.Compare(x.users, y.users)
		}
		return cmp.Compare(x.left, y.left)
	})
	for _, o := range offers[:req.GPUs] {
		b.devices = append(b.devices, o.uuid)
	}
	if b.spare = len(offers) - req.GPUs; b.tier == gpu && !offers[0].resident { // It is on a GPU, but not on this one.
		b.tier, b.loading = disk, float64(b.total)/cmp.Or(n.Speeds.Disk, usualDisk)
		b.seconds += b.loading
	}
	return b, true
}

// Prewarm chooses the nodes that should have a model: those that have it already,
// then those with room where it would arrive soonest. It changes the fleet, as
// Place does. name is what to have them pull.
func (f *Fleet) Prewarm(req api.PrewarmRequest, now time.Time) (chosen api.Locality, name string) {
	s, count := f.resolve(req.Model), cmp.Or(req.Count, len(req.Nodes), 1)
	coming := func(got score) bool { return got.tier >= disk || got.fetching || got.claimed(s, now) }
	nodes := f.among(req.Nodes)
	scores := best(nodes, s, count, now, coming)
	if len(scores) < count {
		more := best(nodes, s, count-len(scores), now, func(got score) bool { return !coming(got) && got.total <= got.RoomBytes })
		for _, got := range more {
			got.claim(s, claim{}, now)
		}
		scores = append(scores, more...)
	}
	slices.SortFunc(scores, better)
	return s.locality(scores), f.relative(req.Model)
}

func (n *node) claimed(s subject, now time.Time) bool {
	return slices.ContainsFunc(n.claims, func(c claim) bool { return c.is(s) && now.Before(c.until) })
}
