package placement

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/api"
)

const gb = 1_000_000_000

var (
	now        = time.Unix(1e9, 0)
	rev1, rev2 = strings.Repeat("1", 40), strings.Repeat("2", 40)
)

func has(tier api.Tier, cached int64) api.Holding {
	return api.Holding{Model: "m", Revision: rev1, Tier: tier, TotalBytes: 10 * gb, CachedBytes: cached * gb, Confirmed: now.Add(-time.Hour)}
}

func report(name string, models ...api.Holding) api.Report {
	return api.Report{
		Node:      name,
		Models:    append([]api.Holding{}, models...),
		RoomBytes: 100 * gb,
		Speeds:    api.Speeds{Network: gb, Disk: 5 * gb, Device: 10 * gb},
	}
}

func fleetOf(reports ...api.Report) *Fleet {
	f := NewFleet()
	for _, r := range reports {
		f.Apply(r, now)
	}
	return f
}

func ranking(l api.Locality) string {
	var parts []string
	for _, n := range l.Nodes {
		parts = append(parts, fmt.Sprint(n.Node, " ", n.Tier, " ", n.ReadySeconds))
	}
	return strings.Join(parts, ", ")
}

func expect(t *testing.T, got any, want string) {
	t.Helper()
	if fmt.Sprint(got) != want {
		t.Errorf("got  %v\nwant %s", got, want)
	}
}

func TestSecondsUntilReady(t *testing.T) {
	queued := report("queued")
	queued.QueuedBytes = 20 * gb
	f := fleetOf(report("cold"), queued, report("half", has(api.TierPartial, 5)), report("disk", has(api.TierDisk, 10)),
		report("ram", has(api.TierMemory, 10)), report("gpu", has(api.TierGPU, 10)))
	for _, name := range []string{"m", "/models/m/", "m@" + rev1, "m/w.gguf"} {
		expect(t, ranking(f.Locality(name, 0, now)),
			"gpu gpu 0.01, ram memory 1.01, disk disk 2.01, half partial 5.5, cold none 10.5, queued none 30.5")
	}
	expect(t, len(f.Locality("m", 0, now.Add(Silence)).Nodes), "0")
	expect(t, f.Preferences([]string{"m"}, []string{"disk", "cold", "stranger"}, now), "[1 0 0]")
	expect(t, f.Preferences([]string{"unknown"}, []string{"disk", "cold"}, now), "[0 0]")
}

func TestAnOutdatedRevisionIsNotCached(t *testing.T) {
	seen := has(api.TierNone, 0)
	seen.Revision, seen.Confirmed = rev2, now
	f := fleetOf(report("b", seen), report("a", has(api.TierDisk, 10)))
	expect(t, ranking(f.Locality("m", 0, now)), "a none 10.5, b none 10.5")
	expect(t, ranking(f.Locality("m@"+rev1, 1, now)), "a disk 2.01")
	f.Apply(api.Report{Node: "b", Leaving: true}, now)
	expect(t, ranking(f.Locality("m", 0, now)), "a none 10.5")
	expect(t, f.Complete("a", now), "[]")
	f.Expire(now.Add(Silence))
	expect(t, len(f.models)+len(f.nodes)+len(f.list), "0")
}

func TestAHeartbeatNeedsAKnownDigest(t *testing.T) {
	full := report("a", has(api.TierDisk, 10))
	full.Digest = "x"
	f, beat := NewFleet(), api.Report{Node: "a", Digest: "x"}
	expect(t, []bool{
		f.Apply(beat, now), f.Apply(full, now), f.Apply(beat, now), f.Apply(api.Report{Node: "a", Digest: "y"}, now),
	}, "[false true true false]")
	expect(t, f.Locality("m", 1, now).Nodes[0].Tier, "disk")
}

func TestTheTopIsTheStartOfTheWholeRanking(t *testing.T) {
	rng, f := rand.New(rand.NewPCG(1, 1)), NewFleet()
	for i := range 300 {
		f.Apply(report(fmt.Sprint(i), has(api.TierPartial, rng.Int64N(10))), now)
	}
	all := f.Locality("m", 0, now).Nodes
	for _, limit := range []int{1, 2, 20, 299, 1000} {
		if got := f.Locality("m", limit, now).Nodes; !slices.Equal(got, all[:min(limit, len(all))]) {
			t.Errorf("the top %d differ", limit)
		}
	}
}

func device(uuid, kind string, freeGB int64, processes int) api.GPU {
	return api.GPU{UUID: uuid, Kind: kind, Slots: 3, FreeBytes: new(freeGB * gb), Processes: &processes}
}

func withGPUs(r api.Report, gpus ...api.GPU) api.Report {
	r.GPUs = gpus
	return r
}

func placed(p api.Placements) string {
	var devices []string
	for _, replica := range p.Placements {
		devices = append(devices, strings.Join(replica.Devices, "+"))
	}
	return fmt.Sprint(devices, p.Unplaced)
}

func TestPlaceRespectsEachKindOfGPU(t *testing.T) {
	f := fleetOf(withGPUs(report("a"),
		device("whole", api.GPUWhole, 80, 0), device("busy", api.GPUWhole, 70, 1),
		device("slice", api.GPUSlice, 20, 0), device("small", api.GPUSlice, 10, 0),
		device("shared", api.GPUShared, 70, 1), api.GPU{UUID: "unknown", Kind: api.GPUWhole}))
	ask := api.PlaceRequest{Model: "m", Replicas: 9, GPUMemoryBytes: 15 * gb, DryRun: true}
	expect(t, placed(f.Place(ask, now)), "[slice whole shared shared] 5")
	ask.GPUMemoryBytes = 40 * gb
	expect(t, placed(f.Place(ask, now)), "[whole shared] 7")
	ask.GPUMemoryBytes, ask.GPUs = 15*gb, 2
	expect(t, placed(f.Place(ask, now)), "[whole+shared] 8")
}

func TestStrategies(t *testing.T) {
	two := func(r api.Report) api.Report {
		return withGPUs(r, device(r.Node+"0", api.GPUWhole, 80, 0), device(r.Node+"1", api.GPUWhole, 80, 0))
	}
	f := fleetOf(two(report("a", has(api.TierDisk, 10))), two(report("b", has(api.TierDisk, 10))), two(report("c")))
	for strategy, want := range map[string]string{"fastest": "[a0 b0 a1] 0", "pack": "[a0 a1 b0] 0", "spread": "[a0 b0 c0] 0"} {
		expect(t, placed(f.Place(api.PlaceRequest{Model: "m", Replicas: 3, GPUMemoryBytes: gb, Strategy: strategy, DryRun: true}, now)), want)
	}
}

func TestRecentAnswersCountAsLoad(t *testing.T) {
	a := withGPUs(report("a", has(api.TierDisk, 10)), device("a0", api.GPUWhole, 80, 0))
	f := fleetOf(a, withGPUs(report("b"), device("b0", api.GPUWhole, 80, 0)))
	ask := api.PlaceRequest{Model: "m", Replicas: 1, GPUMemoryBytes: gb}
	for _, want := range []string{"[a0] 0", "[b0] 0", "[] 1"} {
		expect(t, placed(f.Place(ask, now)), want)
	}
	expect(t, ranking(f.Locality("m", 1, now)), "a disk 4.01")
	f.Apply(a, now.Add(ClaimTime))
	expect(t, placed(f.Place(ask, now.Add(ClaimTime))), "[a0] 0")
}

func TestPrewarmCountsWhatIsThereAndSkipsFullNodes(t *testing.T) {
	full := report("a")
	full.RoomBytes = gb
	f := fleetOf(full, report("b", has(api.TierDisk, 10)), report("c"), report("d"))
	for range 2 {
		chosen, _ := f.Prewarm(api.PrewarmRequest{Model: "m", Count: 2}, now)
		expect(t, ranking(chosen), "b disk 2.01, c none 10.5")
	}
}
