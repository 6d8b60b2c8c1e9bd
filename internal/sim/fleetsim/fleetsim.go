// Package fleetsim replays replica requests over a simulated fleet, through the
// real placement and eviction code.
//
// Each replica takes one GPU. A node's network and its disk each serve one load at
// a time, and the two overlap. The origin has no limit of its own, nodes do not
// fill from each other, and an engine's own start-up is left out.
package fleetsim

import (
	"container/heap"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/evict"
	"stoke.dev/stoke/placement"
)

// A Fleet is the machines. Speeds are in bytes a second.
type Fleet struct {
	Nodes        int     `json:"nodes"`
	GPUs         int     `json:"gpus_per_node"`
	CacheBytes   int64   `json:"cache_bytes"`
	NetworkSpeed int64   `json:"network_bytes_per_second"`
	DiskSpeed    int64   `json:"disk_bytes_per_second"`
	GPUHourCost  float64 `json:"gpu_hour_cost"`
}

// The policies that are compared.
const (
	NoCache = "no-cache"
	Blind   = "blind-placement" // A cache, and a scheduler that takes the emptiest node.
	Stoke   = "stoke"
)

// An Outcome is how one policy did.
type Outcome struct {
	Policy      string  `json:"policy"`
	P50Seconds  float64 `json:"cold_start_p50_seconds"` // From the request until the weights are loaded.
	P99Seconds  float64 `json:"cold_start_p99_seconds"`
	OriginBytes int64   `json:"origin_bytes"`
	Utilisation float64 `json:"gpu_allocation_utilisation"` // The share of allocated GPU time spent serving.
	IdleHours   float64 `json:"idle_gpu_hours"`
	IdleCost    float64 `json:"idle_gpu_cost"`
}

type cached struct {
	evict.Candidate
	users   int
	arrives time.Time
}

type node struct {
	name              string
	busy              int // GPUs.
	network, disk     time.Time
	models            map[string]*cached
	used              int64
	reported, pending int // Changes to models, as last reported and now.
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
	serving float64 // Hours.
	Outcome
}

var epoch = time.Unix(1e9, 0)

// Run replays a trace, which is in order of time, under one policy.
func Run(fleet Fleet, trace []Request, policy string) Outcome {
	r := &run{Fleet: fleet, policy: policy, byName: map[string]*node{}, hints: placement.NewFleet(), rng: rand.New(rand.NewPCG(1, 1))}
	for i := range fleet.Nodes {
		n := &node{name: fmt.Sprint("node-", i), models: map[string]*cached{}, pending: 1}
		r.nodes, r.byName[n.name] = append(r.nodes, n), n
	}
	for len(trace) > 0 || len(r.ends) > 0 {
		if len(trace) > 0 && (len(r.ends) == 0 || epoch.Add(trace[0].At).Before(r.ends[0].at)) {
			r.now, r.waiting, trace = epoch.Add(trace[0].At), append(r.waiting, trace[0]), trace[1:]
		} else {
			end := heap.Pop(&r.ends).(ending)
			r.now, end.node.busy, end.model.users, end.model.LastUsed = end.at, end.node.busy-1, end.model.users-1, end.at
		}
		for len(r.waiting) > 0 && len(r.ends) < fleet.Nodes*fleet.GPUs {
			r.start(r.choose(r.waiting[0]), r.waiting[0])
			r.waiting = r.waiting[1:]
		}
	}
	slices.Sort(r.starts)
	r.Policy, r.P50Seconds, r.P99Seconds = policy, r.starts[len(r.starts)/2], r.starts[len(r.starts)*99/100]
	r.Utilisation, r.IdleCost = r.serving/(r.serving+r.IdleHours), r.IdleHours*fleet.GPUHourCost
	return r.Outcome
}

// choose gives a node that has a free GPU. There is one.
func (r *run) choose(req Request) *node {
	free := slices.DeleteFunc(slices.Clone(r.nodes), func(n *node) bool { return n.busy == r.GPUs })
	if r.policy != Stoke {
		r.rng.Shuffle(len(free), func(i, j int) { free[i], free[j] = free[j], free[i] })
		return slices.MinFunc(free, func(a, b *node) int { return a.busy - b.busy })
	}
	// As with the extender, the scheduler filters for free GPUs, and Stoke ranks what is left.
	ask := api.PlaceRequest{Model: req.Model, Replicas: 1}
	for _, n := range free {
		r.report(n)
		ask.Nodes = append(ask.Nodes, n.name)
	}
	return r.byName[r.hints.Place(ask, r.now).Placements[0].Node]
}

var revision = strings.Repeat("0", 40)

func (r *run) report(n *node) {
	report := api.Report{
		Node: n.name, FreeBytes: r.CacheBytes - n.used, QueuedBytes: int64(max(0, n.network.Sub(r.now).Seconds()) * float64(r.NetworkSpeed)),
		Speeds: api.Speeds{Network: float64(r.NetworkSpeed), Disk: float64(r.DiskSpeed)},
	}
	if n.reported != n.pending {
		n.reported, report.Models = n.pending, []api.Holding{}
		for _, m := range n.models {
			h := api.Holding{Model: m.Name, Revision: revision, Tier: api.TierDisk, TotalBytes: m.Bytes, CachedBytes: m.Bytes}
			if left := m.arrives.Sub(r.now); left > 0 {
				h.Tier, h.Fetching, h.CachedBytes = api.TierPartial, true, max(0, m.Bytes-int64(left.Seconds()*float64(r.NetworkSpeed)))
				n.pending++ // It will have changed by the next report.
			}
			report.Models = append(report.Models, h)
		}
	}
	r.hints.Apply(report, r.now)
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func takes(bytes, speed int64) time.Duration {
	return time.Duration(float64(bytes) / float64(speed) * float64(time.Second))
}

func (r *run) start(n *node, req Request) {
	m := n.models[req.Model]
	if m == nil {
		n.network = later(n.network, r.now).Add(takes(req.Bytes, r.NetworkSpeed))
		m = &cached{Candidate: evict.Candidate{Name: req.Model, Bytes: req.Bytes}, arrives: n.network}
		r.OriginBytes += req.Bytes
		if r.policy != NoCache {
			r.keep(n, m)
		}
	}
	n.disk = later(n.disk, r.now).Add(takes(req.Bytes, r.DiskSpeed))
	ready := later(n.disk, m.arrives)
	n.busy, m.users, m.Starts = n.busy+1, m.users+1, m.Starts+1
	r.starts = append(r.starts, ready.Sub(epoch.Add(req.At)).Seconds())
	r.IdleHours, r.serving = r.IdleHours+ready.Sub(r.now).Hours(), r.serving+req.Runs.Hours()
	heap.Push(&r.ends, ending{ready.Add(req.Runs), n, m})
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
	n.models[m.Name], n.used, n.pending = m, n.used+m.Bytes, n.pending+1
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
