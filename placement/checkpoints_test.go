package placement

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/api"
)

// A reporting is a fleet whose nodes name their checkpoints.
type reporting struct {
	*Fleet
	now time.Time
}

// report gives a node one revision. Each checkpoint is NAME=WEIGHTS, with a + if it is
// on the disk. The first is the selected one.
func (f *reporting) report(node, model string, revision int, checkpoints ...string) {
	f.now = f.now.Add(time.Millisecond)
	r := api.Report{Node: node, Digest: f.now.String()}
	for i, c := range checkpoints {
		c, cached := strings.CutSuffix(c, "+")
		name, weights, _ := strings.Cut(c, "=")
		h := api.Holding{
			Model:      model,
			Revision:   fmt.Sprintf("%040x", revision),
			Tier:       api.TierNone,
			TotalBytes: 1e9,
			Checkpoint: name,
			Weights:    weights,
		}
		if cached {
			h.Tier, h.CachedBytes = api.TierDisk, h.TotalBytes
		}
		if len(checkpoints) > 1 {
			r.Checkpoints = append(r.Checkpoints, api.HeldCheckpoint{Holding: h, Sets: []string{name}})
		}
		if i == 0 {
			h.Confirmed = f.now
			r.Models = []api.Holding{h}
		}
	}
	r.RoomBytes = 1e12
	f.Apply(r, f.now)
}

func (f *reporting) expect(t *testing.T, want map[string]string) {
	t.Helper()
	for name, nodes := range want {
		var got []string
		for _, n := range f.Locality(name, 0, f.now).Nodes {
			if n.Tier == api.TierDisk {
				got = append(got, n.Node)
			}
		}
		if strings.Join(got, " ") != nodes {
			t.Errorf("%s is on %q; want %q", name, got, nodes)
		}
	}
}

func TestANamedCheckpointIsOnlyWhereItIs(t *testing.T) {
	f := &reporting{NewFleet(), time.Unix(1e9, 0)}
	f.report("a", "m", 1, "q4.gguf=4+", "Q8/q8.gguf=8")
	f.report("b", "m", 1, "Q8/q8.gguf=8+", "q4.gguf=4")
	f.report("c", "m", 1, "q4.gguf=4+", "Q8/q8.gguf=8+")
	f.expect(t, map[string]string{
		"m": "a b c", "m/q4.gguf": "a c", "/models/m/Q8/q8-00002-of-00003.gguf": "b c", "m/Q8": "b c", "m/config.json": "a b c",
		"m/q5.gguf": "", "m/Q5/q5.gguf": "", "m/other-model": "", fmt.Sprintf("m@%040x/q4.gguf", 1): "a c",
	})

	// A node that is to get one quantisation does not count as getting another.
	f.report("d", "m", 1, "q4.gguf=4", "Q8/q8.gguf=8")
	f.Prewarm(api.PrewarmRequest{Model: "m/q4.gguf", Nodes: []string{"d"}}, f.now)
	chosen, name := f.Prewarm(api.PrewarmRequest{Model: "m/Q8", Count: 2}, f.now)
	if name != "m/Q8" || chosen.Nodes[0].Node != "b" || chosen.Nodes[1].Node != "c" || f.nodes["d"].claimed(f.resolve("m/Q8"), f.now) {
		t.Errorf("it chose %+v for %s", chosen, name)
	}
}

func TestANewRevisionKeepsTheNodesThatHaveItsWeights(t *testing.T) {
	f := &reporting{NewFleet(), time.Unix(1e9, 0)}
	f.report("a", "m", 1, "model.safetensors=w1+")
	f.report("b", "m", 2, "model.safetensors=w1", "lora/adapter_model.safetensors=l+")
	f.expect(t, map[string]string{"m": "a", "m/model.safetensors": "a", "m/lora": "b", fmt.Sprintf("m@%040x", 2): ""})
	labels, row := f.Complete("a", f.now), f.Overview("", "", 10, f.now).Models[0]
	if len(labels) != 1 || row.Holders != 1 || row.Tiers[0] != api.TierDisk {
		t.Errorf("the node has %+v, and the fleet %+v", labels, row)
	}

	f.report("b", "m", 3, "model.safetensors=w2+")
	f.expect(t, map[string]string{"m": "b", "m/model.safetensors": "b"})
	if labels := f.Complete("a", f.now); len(labels) != 0 {
		t.Errorf("the node with old weights has %+v", labels)
	}
}

func TestANestedModelIsFoundInTheFolderAroundIt(t *testing.T) {
	f := &reporting{NewFleet(), time.Unix(1e9, 0)}
	f.report("a", "cache", 1, "snapshots/abc/model.safetensors=w+")
	f.expect(t, map[string]string{"cache/snapshots/abc": "a", "cache/snapshots/def": ""})
	f.report("b", "cache/snapshots/abc", 2, "model.safetensors=w+")
	f.expect(t, map[string]string{"cache/snapshots/abc": "a b"})
}

func TestNodesThatNameNoCheckpointsCountForAnyFile(t *testing.T) {
	f := &reporting{NewFleet(), time.Unix(1e9, 0)}
	f.report("a", "m", 1, "+")
	f.expect(t, map[string]string{"m": "a", "m/q4.gguf": "a"})
}
