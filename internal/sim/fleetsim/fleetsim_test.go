package fleetsim

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestOutcomesOfATraceWorkedByHand(t *testing.T) {
	// One node: 10 s over the network, 1 s from disk, room for one model.
	fleet := Fleet{Nodes: 1, GPUs: 1, CacheBytes: 15e9, NetworkSpeed: 1e9, DiskSpeed: 10e9, GPUHourCost: 3600}
	var trace []Request
	for i, model := range []string{"a", "a", "b", "a"} {
		trace = append(trace, Request{time.Duration(i) * time.Hour, 10 * time.Second, model, 10e9})
	}
	for policy, idle := range map[string]float64{NoCache: 40, Blind: 31, Stoke: 31} {
		got := Run(fleet, trace, policy)
		if math.Abs(got.IdleCost-idle) > 1e-6 || got.OriginBytes != int64(idle/10)*10e9 || got.P99Seconds != 10 ||
			math.Abs(got.Utilisation-40/(40+idle)) > 1e-6 {
			t.Errorf("got %+v", got)
		}
	}
}

func TestAnEnginesStartUpAndPeersWorkedByHand(t *testing.T) {
	// Weights take 100 s from the origin, 10 s from a peer and 1 s from disk. A start cache takes 0.1 s from disk and 1 s from a peer.
	fleet := Fleet{
		Nodes: 2, GPUs: 1, CacheBytes: 1e12, NetworkSpeed: 0.1e9, PeerSpeed: 1e9, DiskSpeed: 10e9, GPUHourCost: 3600,
		ColdEngineSeconds: 100, WarmEngineSeconds: 20, StartCacheBytes: 1e9,
	}
	// The second replica finds the first's node busy, and the third finds both free.
	trace := []Request{{0, 2 * time.Hour, "a", 10e9}, {time.Hour, time.Minute, "a", 10e9}, {5 * time.Hour, time.Minute, "a", 10e9}}
	none, stoke := Run(fleet, trace, NoCache), Run(fleet, trace, Stoke)
	if math.Abs(none.IdleCost-3*(100+100)) > 1e-6 || none.PeerBytes != 0 || none.WarmShare != 0 {
		t.Errorf("got %+v", none)
	}
	const cold, fromPeer, warm = 100 + 60, 10 + 12, 0.1 + 20
	if math.Abs(stoke.IdleCost-(cold+fromPeer+warm)) > 1e-6 || stoke.OriginBytes != 10e9 || stoke.PeerBytes != 11e9 {
		t.Errorf("got %+v", stoke)
	}
}

func TestPlacementBeatsABlindCache(t *testing.T) {
	fleet, trace := Fleet{Nodes: 8, GPUs: 4, CacheBytes: 200e9, NetworkSpeed: 400e6, DiskSpeed: 3e9}, Generate(1500, 60, 32, 0.5, 1)
	none, blind, stoke := Run(fleet, trace, NoCache), Run(fleet, trace, Blind), Run(fleet, trace, Stoke)
	if stoke.OriginBytes >= blind.OriginBytes || blind.OriginBytes >= none.OriginBytes || stoke.IdleHours >= blind.IdleHours ||
		stoke != Run(fleet, trace, Stoke) {
		t.Errorf("got\n%+v\n%+v\n%+v", none, blind, stoke)
	}
}

func TestReadCSV(t *testing.T) {
	want := []Request{{0, time.Minute, "a", 16e9}, {0, time.Minute, "a", 16e9}, {90 * time.Second, 5 * time.Second, "b,c", 1 << 30}}
	for _, text := range []string{
		"time,model,size,duration,replicas\n10,a,16GB,60,2\n100,\"b,c\",1GiB,5s,\n",
		"\uFEFFLast week\r\n\r\nModel; Time; Size; Duration; Note\r\n" +
			"b,c;2026-01-01 10:01:30;1 GiB;5;x\r\n;;;\r\na;2026-01-01T10:00:00Z;16G;1m\r\na;2026-01-01T11:00:00+01:00;16G;1m",
	} {
		if got, err := ReadCSV([]byte(text)); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q gave %v, %v", text, got, err)
		}
	}
	for row, want := range map[string]string{
		"01/02/2026,a,1GB,1": "line 2: the time", "0,a,16,1": "line 2: the size", "0,a,1GB,1\n0,a,2GB,1": "line 3: a had",
		"0,,1GB,1": "empty", "# note\n#REF!,a,1GB,1": "line 3: the time", "": "no requests",
	} {
		if _, err := ReadCSV([]byte("time,model,size,duration\n" + row)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v", row, err)
		}
	}
}

func FuzzReadCSV(f *testing.F) {
	f.Add([]byte("time,model,size,duration,replicas\r\n0,a,1GiB,60,2\r\n5,b,2GiB,1m,1\r\n"))
	f.Fuzz(func(t *testing.T, text []byte) {
		if trace, err := ReadCSV(text); err == nil && len(trace) == 0 {
			t.Error("an empty trace was accepted")
		}
	})
}
