package placement

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"stoke.dev/stoke/api"
)

func startCacheOf(revision, sum string, generation int) api.StartCache {
	return api.StartCache{Model: "m", Revision: revision, ID: "id", SHA256: sum, Bytes: gb, Generation: generation}
}

func started(r api.Report, cold, warm float64, caches ...api.StartCache) api.Report {
	r.EngineStarts = []api.EngineStart{{Model: "m", ColdSeconds: cold, WarmSeconds: warm}}
	r.StartCaches = caches
	return r
}

func asPeer(r api.Report) api.Report {
	r.PeerURL = "http://" + r.Node
	return r
}

func TestAStartCacheOutweighsTheWeights(t *testing.T) {
	onDisk := report("weights", has(api.TierDisk, 10))
	compiled := started(report("kernels"), 400, 100, startCacheOf(rev1, "a", 1))
	for name, c := range map[string]struct {
		reports []api.Report
		want    []string
	}{
		"on its own node": {[]api.Report{onDisk, compiled}, []string{"kernels 110.5 100 true", "weights 402.01 400 false"}},
		"from a peer":     {[]api.Report{asPeer(onDisk), asPeer(compiled)}, []string{"weights 103.01 101 false", "kernels 110.5 100 true"}},
		"of another revision": {
			[]api.Report{onDisk, started(report("kernels"), 400, 100, startCacheOf(rev2, "a", 1))},
			[]string{"weights 402.01 400 false", "kernels 410.5 400 false"},
		},
		"by a node's own measure": {
			[]api.Report{started(onDisk, 50, 20), compiled}, []string{"weights 52.01 50 false", "kernels 110.5 100 true"},
		},
		"before its first hit": {
			[]api.Report{onDisk, started(report("kernels"), 100, 0, startCacheOf(rev1, "a", 1))},
			[]string{"kernels 70.5 60 true", "weights 102.01 100 false"},
		},
	} {
		f := fleetOf(c.reports...)
		var got []string
		for _, n := range f.Locality("m", 0, now).Nodes {
			got = append(got, fmt.Sprint(n.Node, " ", n.ReadySeconds, " ", n.EngineSeconds, " ", n.StartCache))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q", name, got)
		}
		best := f.Locality("m", 1, now).Nodes[0].Node
		placed := f.Place(api.PlaceRequest{Model: "m", Replicas: 1, DryRun: true}, now).Placements[0].Node
		if rating := f.Preferences([]string{"m"}, []string{best, "weights", "kernels"}, now)[0]; placed != best || rating != 1 {
			t.Errorf("%s: %s is best, is rated %v, and %s is chosen", name, best, rating, placed)
		}
	}
}

func TestPeersOfAStartCacheHaveItsLatestSaving(t *testing.T) {
	holder := func(name, sum string, generation int) api.Report {
		return asPeer(started(report(name), 0, 0, startCacheOf(rev1, sum, generation)))
	}
	hidden := holder("hidden", "newest", 4)
	hidden.PeerURL = ""
	f := fleetOf(holder("a", "old", 1), holder("b", "new", 2), holder("c", "old", 1), holder("d", "new", 2), holder("self", "own", 3), hidden)
	ask := api.StartCacheRequest{Node: "self", Model: "m", ID: "id"}
	found := f.FindStartCache(ask, now)
	var peers []string
	for _, p := range found.Peers {
		peers = append(peers, p.Node)
	}
	slices.Sort(peers)
	if found.StartCache.SHA256 != "new" || !slices.Equal(peers, []string{"b", "d"}) {
		t.Errorf("got %+v", found)
	}
	silent := f.FindStartCache(ask, now.Add(time.Minute))
	ask.ID = "another"
	if len(silent.Peers)+len(f.FindStartCache(ask, now).Peers) > 0 {
		t.Error("a silent node, or another start cache, counts")
	}
}
