package placement

import (
	"encoding/json"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/api"
)

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // Pools take two.
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// decoded gives each string an allocation of its own, as a real report has.
func decoded(t *testing.T, r api.Report) (out api.Report) {
	text, err := json.Marshal(r)
	if err != nil || json.Unmarshal(text, &out) != nil {
		t.Fatal("the report does not survive JSON")
	}
	return out
}

func holdingsOf(prefix string, count int) []api.Holding {
	list := make([]api.Holding, count)
	for i := range list {
		list[i] = api.Holding{
			Model: fmt.Sprint(prefix, i), Revision: fmt.Sprintf("%040x", i), Tier: api.TierDisk, TotalBytes: 9, CachedBytes: 9,
			Checkpoint: "model.safetensors", Weights: fmt.Sprint(i),
		}
	}
	return list
}

func TestTheCountedBytesCoverTheHeap(t *testing.T) {
	now := time.Now()
	var f *Fleet
	apply := func(node any, r api.Report) {
		r.Node = fmt.Sprint("node-", node)
		f.Apply(decoded(t, r), now)
	}
	shared := func(nodes int) {
		for i := range nodes {
			apply(i, api.Report{Models: holdingsOf("m", 100)})
		}
	}
	for name, fill := range map[string]func(){
		"models of one node": func() { apply(0, api.Report{Models: holdingsOf("m", 15_000)}) },
		"long names":         func() { apply(0, api.Report{Models: holdingsOf(strings.Repeat("x", 897), 4000)}) },
		"maps just grown":    func() { shared(449) },
		"maps just split":    func() { shared(897) },
		"holders that left": func() {
			shared(897)
			for i := range 890 {
				apply(i, api.Report{Leaving: true})
			}
		},
		"checkpoints": func() {
			r := api.Report{Models: holdingsOf("m", 1000)}
			for i := range 10_000 {
				h := r.Models[i%1000]
				h.Weights = fmt.Sprint("w", i)
				r.Checkpoints = append(r.Checkpoints, api.HeldCheckpoint{Holding: h, Sets: []string{"a", "b", "c"}})
			}
			apply(0, r)
		},
		"start caches": func() {
			for i := range 100 {
				r := api.Report{Models: []api.Holding{}}
				for j := range 113 {
					r.EngineStarts = append(r.EngineStarts, api.EngineStart{Model: fmt.Sprint("measured", j), ColdSeconds: 1})
					r.StartCaches = append(r.StartCaches, api.StartCache{Model: fmt.Sprint("m", j%(i+1)), Revision: rev1, ID: rev2, SHA256: rev1})
				}
				apply(i, r)
			}
		},
		"GPUs": func() {
			g := api.GPU{UUID: "u", Kind: api.GPUShared, FreeBytes: new(int64), Processes: new(int), PIDs: make([]int, 50), Resident: []string{"a"}}
			for i := range 2000 {
				apply(i, api.Report{Models: []api.Holding{}, GPUs: []api.GPU{g, g, g, g, g}})
			}
		},
		"peers": func() {
			for i := range 449 {
				apply(i, api.Report{Models: []api.Holding{}})
				for j := range 40 {
					f.Peers(api.PeersRequest{Node: fmt.Sprint("node-", i), Model: fmt.Sprint("m", j), Revision: "r"}, now)
				}
			}
		},
		"claims": func() {
			shared(20)
			for i := range 5000 {
				f.Place(api.PlaceRequest{Model: fmt.Sprint("m", i%100), Replicas: 1}, now)
			}
		},
	} {
		f = NewFleet()
		before := liveHeap()
		fill()
		charged := f.stateBytes
		f.Expire(now)
		counted := f.stateBytes + f.claimed.bytesAt(now)
		used := liveHeap() - before
		const noise = 64 << 10
		if used > counted+noise || counted > 3*used || charged < f.stateBytes {
			t.Errorf("%s: the heap has %d bytes, %d were counted, and %d charged beforehand", name, used, counted, charged)
		}
	}
}

func TestAFullFleetRefusesOnlyWhatWouldGrowIt(t *testing.T) {
	f, now := NewFleet(), time.Now()
	known := api.Report{Node: "a", Digest: "d", Models: holdingsOf("m", 3)}
	f.Apply(known, now)
	f.stateBytes = maxStateBytes - heartbeatReserve

	heartbeat := api.Report{Node: "a", Digest: "d", GPUs: []api.GPU{{UUID: "new"}}}
	for _, r := range []api.Report{known, heartbeat, {Node: "a", Models: known.Models[:1]}, {Node: "a", Leaving: true}} {
		if err := f.AdmitReport(r); err != nil {
			t.Errorf("%+v: %v", r, err)
		}
	}
	larger := api.Report{Node: "a", Models: holdingsOf("m", 4)}
	for _, err := range []error{
		f.AdmitReport(larger),
		f.AdmitReport(api.Report{Node: "b", Models: known.Models}),
		f.AdmitPeers(api.PeersRequest{Node: "a", Model: "new", Revision: "r"}),
	} {
		if err == nil || !strings.Contains(err.Error(), "limit of 144 MiB") {
			t.Errorf("got %v", err)
		}
	}
	f.Expire(now)
	if err := f.AdmitReport(larger); err != nil {
		t.Errorf("after a fresh count: %v", err)
	}
}

func TestPlacementsAreRefusedUntilEarlierOnesEnd(t *testing.T) {
	f, now := NewFleet(), time.Now()
	for i := range 100 {
		f.Apply(api.Report{Node: fmt.Sprint(i), Models: []api.Holding{}}, now)
	}
	req := api.PlaceRequest{Model: "m", Replicas: 1000}
	requests := 0
	for ; f.AdmitPlace(req, now) == nil && requests < 100; requests++ {
		f.Place(req, now)
	}
	if requests < 30 || requests == 100 {
		t.Errorf("it took %d requests", requests)
	}
	if err := f.AdmitPlace(req, now.Add(ClaimTime)); err != nil {
		t.Error(err)
	}
	req.DryRun = true
	if err := f.AdmitPlace(req, now); err != nil {
		t.Error(err)
	}
}
