package fleetsim

// What a node caches, where it gets that, and what it reports.

import (
	"maps"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/evict"
)

// A cached is a model on a node. Its start cache is evicted with it, and counted in its Bytes.
type cached struct {
	evict.Candidate
	weights    int64
	users      int
	arrives    time.Time
	startCache time.Time // When the node has one, or zero.

	cold, warm float64 // The engine's measured seconds, once startCache has come.
}

func (m *cached) hasStartCache(now time.Time) bool {
	return m != nil && !m.startCache.IsZero() && !m.startCache.After(now)
}

type node struct {
	name                   string
	busy                   int       // GPUs.
	network, disk, sending time.Time // When each is free.
	models                 map[string]*cached
	used                   int64
	isChanging             bool // Its models may differ from its last report's.
}

func (r *run) hasPeers() bool { return r.policy != NoCache && r.PeerSpeed > 0 }

// findStartCache gives how long one takes to get. It is small, and has a lane of its own.
func (r *run) findStartCache(n *node, model string) (restore time.Duration, found bool) {
	if n.models[model].hasStartCache(r.now) {
		return takes(r.StartCacheBytes, r.DiskSpeed), true
	}
	if !r.hasPeers() || !slices.ContainsFunc(r.nodes, func(peer *node) bool { return peer.models[model].hasStartCache(r.now) }) {
		return 0, false
	}
	r.PeerBytes += r.StartCacheBytes
	return takes(r.StartCacheBytes, min(r.PeerSpeed, r.DiskSpeed)), true
}

// fetch takes a model from the holder that is free soonest, or from the origin if there is none.
func (r *run) fetch(n *node, req Request) *cached {
	var from *node
	for _, peer := range r.nodes {
		held := peer.models[req.Model]
		if r.hasPeers() && held != nil && !held.arrives.After(r.now) && (from == nil || peer.sending.Before(from.sending)) {
			from = peer
		}
	}
	begins := later(n.network, r.now)
	if from == nil {
		n.network = begins.Add(takes(req.Bytes, r.NetworkSpeed))
		r.OriginBytes += req.Bytes
	} else {
		n.network = later(begins, from.sending).Add(takes(req.Bytes, r.PeerSpeed))
		from.sending = n.network
		r.PeerBytes += req.Bytes
	}
	m := &cached{Candidate: evict.Candidate{Name: req.Model, Bytes: req.Bytes + r.StartCacheBytes}, weights: req.Bytes, arrives: n.network}
	if r.policy != NoCache {
		r.keep(n, m)
	}
	return m
}

// keep caches a model if room can be made, as the store would.
func (r *run) keep(n *node, m *cached) {
	var idle []evict.Candidate
	for _, name := range slices.Sorted(maps.Keys(n.models)) {
		if other := n.models[name]; other.users == 0 {
			idle = append(idle, other.Candidate)
		}
	}
	victims, enough := evict.Victims(idle, n.used+m.Bytes-r.CacheBytes, r.now)
	if !enough {
		return
	}
	for _, v := range victims {
		delete(n.models, v.Name)
		n.used -= v.Bytes
	}
	n.models[m.Name] = m
	n.used += m.Bytes
}

func (r *run) noteStart(n *node, m *cached, ready time.Time, isWarm bool) {
	n.busy++
	n.isChanging = true
	m.users++
	m.Starts++
	if r.StartCacheBytes == 0 {
		return
	}
	saved := ready
	if isWarm {
		saved = r.now
		m.warm = r.WarmEngineSeconds
	} else {
		m.cold = r.ColdEngineSeconds
	}
	if m.startCache.IsZero() || saved.Before(m.startCache) {
		m.startCache = saved
	}
}

var revision = strings.Repeat("0", 40)

// reportOf is a heartbeat unless the node's models have changed.
func (r *run) reportOf(n *node) api.Report {
	report := api.Report{
		Node: n.name, FreeBytes: r.CacheBytes - n.used, QueuedBytes: int64(max(0, n.network.Sub(r.now).Seconds()) * float64(r.NetworkSpeed)),
		Speeds: api.Speeds{Network: float64(r.NetworkSpeed), Disk: float64(r.DiskSpeed)},
	}
	if r.hasPeers() {
		report.PeerURL = "http://" + n.name
	}
	if !n.isChanging {
		return report
	}
	n.isChanging = false
	report.Models = []api.Holding{}
	for _, m := range n.models {
		h := api.Holding{Model: m.Name, Revision: revision, Tier: api.TierDisk, TotalBytes: m.weights, CachedBytes: m.weights}
		if left := m.arrives.Sub(r.now); left > 0 {
			h.Tier = api.TierPartial
			h.Fetching = true
			h.CachedBytes = max(0, m.weights-int64(left.Seconds()*float64(r.NetworkSpeed)))
		}
		report.Models = append(report.Models, h)
		if m.hasStartCache(r.now) {
			report.StartCaches = append(report.StartCaches, api.StartCache{Model: m.Name, Revision: revision, Bytes: r.StartCacheBytes})
			report.EngineStarts = append(report.EngineStarts, api.EngineStart{Model: m.Name, ColdSeconds: m.cold, WarmSeconds: m.warm})
		}
		n.isChanging = n.isChanging || h.Fetching || m.startCache.After(r.now)
	}
	return report
}
