package e2e

// Ways in which a reader could get weights that it did not ask for.

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

func TestALoadKeepsItsRevisionAcrossARestart(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*node){"stop": (*node).stop, "kill": (*node).kill} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			origin, old, next := newOrigin(t), twoShards(4*MiB, 0), twoShards(4*MiB, 1)
			origin.PutModel("m", old)
			n := newNode(t, origin.URL, "--metadata-ttl", "1h")
			n.keep()
			n.start().run("pull", "m")
			origin.PutModel("m", next)
			n.mustRead("m/"+shard1, old[shard1])
			end(n)
			n.start().mustRead("m/"+shard2, old[shard2])

			eventually(t, "the next load gets the new revision", func() bool { return compareFile(n.path("m/"+shard1), next[shard1]) == nil })
			n.mustRead("m/"+shard2, next[shard2])
		})
	}
}

// damagingTensors damages each range but the first, so that a header stays sound.
func damagingTensors(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
	return !strings.HasPrefix(r.Header.Get("Range"), "bytes=0-") && flipping(w, r, next)
}

// damagedHub serves a file that is damaged in transit, to a node that reads it before its check.
func damagedHub(t *testing.T, file synth.Content, flags ...string) (*hubstub.Hub, *node) {
	hub := hubstub.Start(t)
	hub.Commit("org/m", "main", synth.Model{"model.safetensors": file})
	hub.Set(hubstub.Settings{Files: damagingTensors})
	return hub, hubNode(t, hub, append(flags, "--prefetch", "off")...)
}

// attachedBytes attaches a model of one file, and compares its tensors with that file's.
func (n *node) attachedBytes(name string, file synth.Content) (io.Closer, error) {
	n.t.Helper()
	lease, err := n.Attach(n.t.Context(), api.ResidentRequest{Model: name, Device: "cpu"})
	check(n.t, err)
	n.t.Cleanup(func() { lease.Close() })
	at := int64(len(file.Head))
	for _, tensor := range lease.Tensors {
		got := make([]byte, tensor.Bytes)
		_, err := lease.File.ReadAt(got, tensor.Offset)
		check(n.t, err)
		if !file.Matches(got, at) {
			return lease, errWrongBytes
		}
		at += tensor.Bytes
	}
	return lease, nil
}

func TestACopyInRAMGoesWithTheFileThatFailedItsChecksum(t *testing.T) {
	t.Parallel()
	for _, held := range []bool{false, true} {
		file := weightsFile(24*MiB, 1)
		hub, n := damagedHub(t, file, "--no-mount")
		first, err := n.start().attachedBytes("org/m", file)
		if !errors.Is(err, errWrongBytes) {
			t.Fatalf("the damaged transfer gave %v", err)
		}
		if !held {
			first.Close()
		}
		hub.Set(hubstub.Settings{})
		n.run("pull", "org/m")
		if m := n.model("org/m"); m.Tier != api.TierDisk {
			t.Errorf("held=%v: with only a damaged copy in RAM, the model is %+v", held, m)
		}
		second, err := n.attachedBytes("org/m", file)
		if err != nil {
			t.Errorf("held=%v: after the repair, an attach gave %v", held, err)
		}
		first.Close()
		second.Close()
		n.awaitResidents("org/m cpu 0")
	}
}

func TestTheKernelsPagesGoWithTheFileThatFailedItsChecksum(t *testing.T) {
	t.Parallel()
	file := weightsFile(24*MiB, 1)
	hub, n := damagedHub(t, file, "--passthrough", "off")
	n.keep()
	n.start()
	f := n.open("org/m/model.safetensors")
	_, err := io.Copy(io.Discard, f)
	check(t, err)
	if err := compare(f, file, 0, file.Size); !errors.Is(err, errWrongBytes) {
		t.Fatalf("the damaged transfer gave %v", err)
	}
	f.Close()
	hub.Set(hubstub.Settings{})
	n.run("pull", "org/m")
	for range 2 {
		n.stop()
		n.start()
	}
	n.mustRead("org/m/model.safetensors", file)
}
