// Package fleetsim replays replica requests over a simulated fleet, through the
// real placement and eviction code.
//
// Each replica takes one GPU, from its placement until its engine is ready and has served. A node's
// network and its disk each serve one load at a time, and the two overlap. The origin has no limit
// of its own. With a cache, a node fills from a peer that has the whole model, and that peer sends to
// one node at a time.
//
// An engine imports, loads its weights, and compiles. With no cache, a download comes before all three.
// Under `stoke run` the fetch overlaps the imports, and a start cache shortens the imports and the compiling.
package fleetsim

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/placement"
)

// A Fleet is the machines, and their engine. Speeds are in bytes a second.
type Fleet struct {
	Nodes        int     `json:"nodes"`
	GPUs         int     `json:"gpus_per_node"`
	CacheBytes   int64   `json:"cache_bytes"`
	NetworkSpeed int64   `json:"network_bytes_per_second"`
	DiskSpeed    int64   `json:"disk_bytes_per_second"`
	PeerSpeed    int64   `json:"peer_bytes_per_second"` // Zero means that nodes do not fill from each other.
	GPUHourCost  float64 `json:"gpu_hour_cost"`

	ColdEngineSeconds float64 `json:"engine_seconds"`      // Its own start-up, with no start cache
	WarmEngineSeconds float64 `json:"warm_engine_seconds"` // and with one.
	StartCacheBytes   int64   `json:"start_cache_bytes"`   // Zero means that there are none.
}

// importShare is the part of an engine's start-up that comes before its weights.
const importShare = 0.4

// The policies that are compared.
const (
	NoCache = "no-cache"
	Blind   = "blind-placement" // Stoke on each node, and a scheduler that takes the emptiest.
	Stoke   = "stoke"
)

// An Outcome is how one policy did.
type Outcome struct {
	Policy      string  `json:"policy"`
	P50Seconds  float64 `json:"cold_start_p50_seconds"` // From the request until the engine is ready.
	P99Seconds  float64 `json:"cold_start_p99_seconds"`
	OriginBytes int64   `json:"origin_bytes"`
	PeerBytes   int64   `json:"peer_bytes"`
	WarmShare   float64 `json:"start_cache_hit_share"`
	Utilisation float64 `json:"gpu_allocation_utilisation"` // The share of allocated GPU time spent serving.
	IdleHours   float64 `json:"idle_gpu_hours"`
	IdleCost    float64 `json:"idle_gpu_cost"`
}

type run struct {
	Fleet
	policy  string
	now     time.Time
	nodes   []*node
	byName  map[string]*node
	hints   *placement.Fleet
	rng     *rand.Rand
	ends    endings
	waiting []Request
	starts  []float64
	hits    int
	serving float64 // Hours.
	Outcome
}

var epoch = time.Unix(1e9, 0)

// Run replays a trace, which is in order of time, under one policy.
func Run(fleet Fleet, trace []Request, policy string) Outcome {
	r := &run{Fleet: fleet, policy: policy, byName: map[string]*node{}, hints: placement.NewFleet(), rng: rand.New(rand.NewPCG(1, 1))}
	for i := range fleet.Nodes {
		n := &node{name: fmt.Sprint("node-", i), models: map[string]*cached{}, isChanging: true}
		r.nodes = append(r.nodes, n)
		r.byName[n.name] = n
	}
	for len(trace) > 0 || len(r.ends) > 0 {
		if len(trace) > 0 && (len(r.ends) == 0 || epoch.Add(trace[0].At).Before(r.ends[0].at)) {
			r.now = epoch.Add(trace[0].At)
			r.waiting = append(r.waiting, trace[0])
			trace = trace[1:]
		} else {
			r.end(heap.Pop(&r.ends).(ending))
		}
		for len(r.waiting) > 0 && len(r.ends) < fleet.Nodes*fleet.GPUs {
			r.start(r.choose(r.waiting[0]), r.waiting[0])
			r.waiting = r.waiting[1:]
		}
	}
	return r.outcome()
}

func (r *run) outcome() Outcome {
	slices.Sort(r.starts)
	r.Policy = r.policy
	r.P50Seconds = r.starts[len(r.starts)/2]
	r.P99Seconds = r.starts[len(r.starts)*99/100]
	r.WarmShare = float64(r.hits) / float64(len(r.starts))
	r.Utilisation = r.serving / (r.serving + r.IdleHours)
	r.IdleCost = r.IdleHours * r.GPUHourCost
	return r.Outcome
}

// choose gives a node that has a free GPU. There is one.
func (r *run) choose(req Request) *node {
	free := slices.DeleteFunc(slices.Clone(r.nodes), func(n *node) bool { return n.busy == r.GPUs })
	if r.policy != Stoke {
		r.rng.Shuffle(len(free), func(i, j int) { free[i], free[j] = free[j], free[i] })
		return slices.MinFunc(free, func(a, b *node) int { return a.busy - b.busy })
	}
	for _, n := range r.nodes { // A full node still has start caches to give.
		r.hints.Apply(r.reportOf(n), r.now)
	}
	// As with the extender, the scheduler filters for free GPUs, and Stoke ranks what is left.
	ask := api.PlaceRequest{Model: req.Model, Replicas: 1}
	for _, n := range free {
		ask.Nodes = append(ask.Nodes, n.name)
	}
	return r.byName[r.hints.Place(ask, r.now).Placements[0].Node]
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func durationOf(n float64) time.Duration { return time.Duration(n * float64(time.Second)) }

func takes(bytes, speed int64) time.Duration { return durationOf(float64(bytes) / float64(speed)) }

func (r *run) start(n *node, req Request) {
	restore, isWarm := r.findStartCache(n, req.Model)
	engine := r.ColdEngineSeconds
	if isWarm {
		engine = r.WarmEngineSeconds
		r.hits++
	}
	m := n.models[req.Model]
	if m == nil {
		m = r.fetch(n, req)
	}
	n.disk = later(n.disk, r.now).Add(takes(req.Bytes, r.DiskSpeed))
	weights := later(n.disk, m.arrives)

	imported := r.now.Add(restore + durationOf(importShare*engine))
	if r.policy == NoCache {
		imported = weights.Add(durationOf(importShare * engine))
	}
	ready := later(imported, weights).Add(durationOf((1 - importShare) * engine))
	r.noteStart(n, m, ready, isWarm)

	r.starts = append(r.starts, ready.Sub(epoch.Add(req.At)).Seconds())
	r.IdleHours += ready.Sub(r.now).Hours()
	r.serving += req.Runs.Hours()
	heap.Push(&r.ends, ending{ready.Add(req.Runs), n, m})
}

func (r *run) end(e ending) {
	r.now = e.at
	e.node.busy--
	e.model.users--
	e.model.LastUsed = e.at
}

type ending struct {
	at    time.Time
	node  *node
	model *cached
}

// endings is a heap, soonest first.
type endings []ending

func (e endings) Len() int           { return len(e) }
func (e endings) Less(i, j int) bool { return e[i].at.Before(e[j].at) }
func (e endings) Swap(i, j int)      { e[i], e[j] = e[j], e[i] }
func (e *endings) Push(x any)        { *e = append(*e, x.(ending)) }

func (e *endings) Pop() (last any) {
	last, *e = (*e)[len(*e)-1], (*e)[:len(*e)-1]
	return last
}
