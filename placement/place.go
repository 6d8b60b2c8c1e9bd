package placement

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
)

// A bid is what one node offers for one more replica.
type bid struct {
	score
	devices   []string
	replicas  int // Of this model, just placed here.
	spare     int // Devices that would still take such a replica.
	onDevices deviceClaims
}

// deviceClaims sums a node's claims by the UUID of each GPU.
type deviceClaims map[string]struct {
	memory   int64
	replicas int
}

// with adds a claim, and may change d.
func (d deviceClaims) with(c claim) deviceClaims {
	if d == nil && len(c.devices) > 0 {
		d = deviceClaims{}
	}
	for _, uuid := range c.devices {
		sum := d[uuid]
		sum.memory += c.memory
		sum.replicas++
		d[uuid] = sum
	}
	return d
}

func (n *node) deviceClaims(now time.Time) (sums deviceClaims) {
	for _, c := range n.claims {
		if now.Before(c.until) {
			sums = sums.with(c)
		}
	}
	return sums
}

// Place chooses a node and GPUs for each replica. Unless it is a dry run, it
// changes the fleet: the answer counts as load for ClaimTime, so that a burst of
// requests does not pile onto one GPU.
func (f *Fleet) Place(req api.PlaceRequest, now time.Time) api.Placements {
	if req.GPUs == 0 && req.GPUMemoryBytes > 0 {
		req.GPUs = 1
	}
	s := f.toStart(req.Model, now)
	var bids []bid
	for _, n := range f.among(req.Nodes) {
		if !n.live(now) || n.Draining {
			continue
		}
		if b, ok := n.bid(s, req, n.deviceClaims(now), now); ok {
			b.onDevices = nil // Only a winner's are needed again.
			bids = append(bids, b)
		}
	}
	out := api.Placements{Model: s.name, Placements: []api.Placement{}}
	shared, bytes := s.forClaims(), s.bytes()
	for len(out.Placements) < req.Replicas && len(bids) > 0 {
		i := 0
		for other := range bids {
			if prefer(req.Strategy, &bids[other], &bids[i]) < 0 {
				i = other
			}
		}
		won := bids[i]
		out.Placements = append(out.Placements, api.Placement{NodeScore: won.wire(), Devices: won.devices})
		if req.DryRun {
			n, before := won.node, won.claims
			defer func() { n.claims = before }()
		}
		if won.onDevices == nil {
			won.onDevices = won.deviceClaims(now)
		}
		c := claim{subject: shared, devices: won.devices, memory: req.GPUMemoryBytes, replica: true}
		won.claim(c, now)
		bytes += claimBytes + textBytes(won.devices...)

		next, ok := won.bid(s, req, won.onDevices.with(c), now)
		if ok {
			bids[i] = next
		} else {
			bids = slices.Delete(bids, i, i+1)
		}
	}
	if !req.DryRun && len(out.Placements) > 0 {
		f.claimed.add(bytes, now)
	}
	out.Unplaced = req.Replicas - len(out.Placements)
	return out
}

// forClaims gives a copy that does not keep a forgotten revision in memory.
func (s subject) forClaims() *subject {
	s.revision = nil
	s.name = strings.Clone(s.name) // Either may be a part of a longer string.
	s.checkpoint = strings.Clone(s.checkpoint)
	return &s
}

// maxClaims bounds a node's claims, however fast requests come.
const maxClaims = 2048

func (got score) claim(c claim, now time.Time) {
	c.fetch = got.fetch
	c.until = now.Add(ClaimTime)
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

func (n *node) dropEndedClaims(now time.Time) {
	n.claims = deleteAndShrink(n.claims, func(c claim) bool { return !now.Before(c.until) })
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

// An offer is a GPU that would take a replica.
type offer struct {
	uuid     string
	left     int64 // Its free memory after that.
	users    int
	resident bool // It has the model's weights.
}

// takesAnother reports whether a GPU with so many users may have one more.
func takesAnother(g api.GPU, users int) bool {
	if users == 0 {
		return true
	}
	return g.Kind == api.GPUShared && (g.Slots == 0 || users < g.Slots)
}

func (b *bid) offers(s subject, req api.PlaceRequest) (offers []offer) {
	weights := s.name + "@" + s.revision.id
	for _, g := range b.GPUs {
		measured := g.FreeBytes != nil && g.Processes != nil
		isolated := g.Kind == api.GPUSlice && req.GPUs > 1 // A replica's ranks must reach each other.
		if !measured || isolated {
			continue
		}
		claimed := b.onDevices[g.UUID]
		o := offer{
			uuid:     g.UUID,
			left:     *g.FreeBytes + g.IdleBytes - claimed.memory - req.GPUMemoryBytes,
			users:    *g.Processes + claimed.replicas,
			resident: slices.Contains(g.Resident, weights),
		}
		if o.resident { // It attaches to the weights, and needs room only for the rest.
			o.left += max(0, min(b.total, req.GPUMemoryBytes)-g.IdleBytes)
		}
		if o.left >= 0 && takesAnother(g, o.users) {
			offers = append(offers, o)
		}
	}
	return offers
}

func (n *node) bid(s subject, req api.PlaceRequest, claimed deviceClaims, now time.Time) (bid, bool) {
	b := bid{score: n.score(s, now), devices: []string{}, onDevices: claimed}
	for _, c := range n.claims {
		if c.replica && c.name == s.name && now.Before(c.until) {
			b.replicas++
		}
	}
	if req.GPUs == 0 {
		return b, true
	}
	offers := b.offers(s, req)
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
	b.spare = len(offers) - req.GPUs
	if b.tier == gpu && !offers[0].resident { // It is on a GPU, but not on this one.
		b.tier = disk
		b.loading = float64(b.total) / cmp.Or(n.Speeds.Disk, usualDisk)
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
	if len(req.Nodes) == 0 { // A node that is draining still fetches for a pod that is bound to it.
		isPlain := req.PullOptions == api.PullOptions{Task: req.Task}
		nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *node) bool { return n.Draining || n.isTooOld() && !isPlain })
	}
	scores := best(nodes, s, count, now, coming)
	if len(scores) < count {
		more := best(nodes, s, count-len(scores), now, func(got score) bool { return !coming(got) && got.total <= got.RoomBytes })
		f.claimPrewarm(s, more, now)
		scores = append(scores, more...)
	}
	slices.SortFunc(scores, better)
	return s.locality(scores), f.expand(f.relative(req.Model))
}

// claimPrewarm counts a prewarm as load, unless that would crowd out placements.
func (f *Fleet) claimPrewarm(s subject, chosen []score, now time.Time) {
	bytes := s.bytes() + len(chosen)*claimBytes
	if len(chosen) == 0 || f.claimed.bytesAt(now)+bytes > maxClaimBytes/2 {
		return
	}
	f.claimed.add(bytes, now)
	shared := s.forClaims()
	for _, got := range chosen {
		got.claim(claim{subject: shared}, now)
	}
}

func (n *node) claimed(s subject, now time.Time) bool {
	return slices.ContainsFunc(n.claims, func(c claim) bool { return c.is(s) && now.Before(c.until) })
}
