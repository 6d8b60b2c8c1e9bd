package placement

// What an engine adds to a start: its imports and its compiling, which a start cache cuts short.

import (
	"cmp"
	"hash/maphash"
	"slices"
	"time"

	"stoke.dev/stoke/api"
)

// An engine is what one node has measured and kept for one model.
type engine struct {
	cold, warm float64 // In seconds, or 0.
	caches     []api.StartCache
}

// enginesOf gives a report's, by model. It is nil if there are none.
func enginesOf(r *api.Report) map[string]*engine {
	if len(r.EngineStarts)+len(r.StartCaches) == 0 {
		return nil
	}
	engines := map[string]*engine{}
	of := func(model string) *engine {
		if engines[model] == nil {
			engines[model] = &engine{}
		}
		return engines[model]
	}
	for _, start := range r.EngineStarts {
		e := of(start.Model)
		e.cold = start.ColdSeconds
		e.warm = start.WarmSeconds
	}
	for _, c := range r.StartCaches {
		c.Saved = c.Saved.UTC() // Any other zone is an allocation of its own.
		e := of(c.Model)
		e.caches = append(e.caches, c)
	}
	return engines
}

// cacheBytes gives the size of a start cache that it has for a revision, or 0. e may be nil.
func (e *engine) cacheBytes(revision string) int64 {
	if e == nil {
		return 0
	}
	for _, c := range e.caches {
		if c.Revision == revision {
			return c.Bytes
		}
	}
	return 0
}

// A usualEngine is what the fleet knows of one model's. It stands in for what a node has not measured.
type usualEngine struct {
	cold, warm float64 // Medians.
	peerBytes  int64   // Of a start cache that a node could get from another, or 0.
	isKnown    bool
}

func (f *Fleet) usualEngine(s subject, now time.Time) (usual usualEngine) {
	var cold, warm []float64
	for _, n := range f.list {
		e := n.engines[s.name]
		if e == nil || !n.live(now) {
			continue
		}
		usual.isKnown = true
		cold = append(cold, e.cold)
		warm = append(warm, e.warm)
		if n.PeerURL != "" {
			usual.peerBytes = max(usual.peerBytes, e.cacheBytes(s.revision.id))
		}
	}
	usual.cold = medianOfMeasured(cold)
	usual.warm = medianOfMeasured(warm)
	return usual
}

func medianOfMeasured(seconds []float64) float64 {
	seconds = slices.DeleteFunc(seconds, func(s float64) bool { return s == 0 })
	if len(seconds) == 0 {
		return 0
	}
	slices.Sort(seconds)
	return seconds[len(seconds)/2]
}

// toStart is resolve for a replica that is to be scored.
func (f *Fleet) toStart(given string, now time.Time) subject {
	s := f.resolve(given)
	s.engine = f.usualEngine(s, now)
	return s
}

// usualGain is the share of a start that is taken to be left with a start cache, until both have been measured.
const usualGain = 0.6

// engineSeconds gives what a node's engine would take, and whether the node has a start cache. A request does not
// say which command or image it is for, so any start cache of the revision counts.
func (n *node) engineSeconds(s subject) (seconds float64, hasCache bool) {
	if !s.engine.isKnown {
		return 0, false
	}
	var own engine
	if e := n.engines[s.name]; e != nil {
		own = *e
	}
	cold := cmp.Or(own.cold, s.engine.cold)
	warm := cmp.Or(own.warm, s.engine.warm, usualGain*cold)
	cold = max(cmp.Or(cold, warm/usualGain), warm)
	switch {
	case own.cacheBytes(s.revision.id) > 0:
		return warm, true
	case s.engine.peerBytes > 0 && n.PeerURL != "":
		return warm + float64(s.engine.peerBytes)/cmp.Or(n.Speeds.Network, usualNetwork), false
	}
	return cold, false
}

// FindStartCache gives the latest saving of a start cache on the other nodes, and a few that have it.
// One that is draining is not Complete.
func (f *Fleet) FindStartCache(req api.StartCacheRequest, now time.Time) api.FoundStartCache {
	found := api.FoundStartCache{Peers: []api.Peer{}}
	for _, n := range f.list {
		e := n.engines[req.Model]
		if e == nil || n.Node == req.Node || n.PeerURL == "" || !n.live(now) {
			continue
		}
		i := slices.IndexFunc(e.caches, func(c api.StartCache) bool { return c.ID == req.ID })
		if i < 0 {
			continue
		}
		c, best := e.caches[i], found.StartCache
		if c.SHA256 != best.SHA256 {
			if cmp.Or(cmp.Compare(c.Generation, best.Generation), c.Saved.Compare(best.Saved)) < 0 {
				continue
			}
			found = api.FoundStartCache{StartCache: c}
		}
		found.Peers = append(found.Peers, api.Peer{Node: n.Node, URL: n.PeerURL, Complete: !n.Draining})
	}
	turn := func(p api.Peer) uint64 { return maphash.Comparable(shuffle, [2]string{req.Node, p.Node}) }
	slices.SortFunc(found.Peers, func(a, b api.Peer) int { return cmp.Compare(turn(a), turn(b)) })
	found.Peers = found.Peers[:min(len(found.Peers), maxHolders)]
	return found
}
