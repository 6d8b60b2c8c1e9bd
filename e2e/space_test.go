package e2e

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
)

// staysWithin samples the cache folder's allocated size while work runs. A walk of
// a changing folder can count a block before it goes and its replacement after it
// comes, so a sample is the least of three walks.
func (n *node) staysWithin(limit int64, work func()) {
	n.t.Helper()
	done, peak := make(chan struct{}), make(chan int64)
	go func() {
		var most int64
		for {
			select {
			case <-done:
				peak <- max(most, n.diskUse())
				return
			case <-time.After(2 * time.Millisecond):
				most = max(most, min(n.diskUse(), n.diskUse(), n.diskUse()))
			}
		}
	}()
	defer func() {
		close(done)
		if most := <-peak; most > limit {
			n.t.Errorf("the cache took %d bytes, with a limit of %d", most, limit)
		}
	}()
	work()
}

func TestTheCacheKeepsToItsLimit(t *testing.T) {
	t.Parallel()
	origin, big := newOrigin(t), weightsFile(200*MiB, 9)
	for i := range 4 {
		origin.Put(fmt.Sprintf("m%d/w.safetensors", i), weightsFile(48*MiB, uint64(i)))
	}
	origin.Put("big/w.safetensors", big)
	n := serve(t, origin, "--cache-size", "64MiB")
	n.staysWithin(64*MiB, func() {
		var readers errgroup.Group
		for i := range 4 {
			readers.Go(func() error {
				return compareFile(n.path(fmt.Sprintf("m%d/w.safetensors", i)), weightsFile(48*MiB, uint64(i)))
			})
		}
		check(t, readers.Wait())
		n.mustRead("big/w.safetensors", big)
	})
	if _, sent := origin.Sent("big/"); sent > big.Size*11/10 {
		t.Errorf("the window fetched %d bytes for %d", sent, big.Size)
	}
	n.stop()
	n.start("--cache-size", "8MiB")
	n.staysWithin(8*MiB, func() { mapFile(t, n.path("big/w.safetensors")).mustTouch(big, 0, big.Size) })
}

func TestShardsThatFitInAModelThatDoesNot(t *testing.T) {
	eachMode(t, func(t *testing.T, flags ...string) {
		origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 160 * MiB, Shards: 8})
		origin.PutModel("m", files)
		origin.Put("hot/w", synth.Noise(16*MiB, 1))
		n := serve(t, origin, append(flags, "--cache-size", "64MiB")...)
		n.run("pull", "hot")
		for range 2 { // Every shard stays open and mapped, before a restart and after it.
			n.staysWithin(64*MiB, func() {
				readers := map[string]*reader{}
				for name := range files {
					readers[name] = mapFile(t, n.path("m/"+name))
				}
				for name, r := range readers {
					r.mustTouch(files[name], 0, files[name].Size)
				}
				for _, r := range readers {
					r.process.Kill()
				}
			})
			n.stop()
			n.start()
		}
		if m := n.model("hot"); m.Tier != api.TierDisk {
			t.Errorf("a model that cannot fit pushed out one that can: %+v", m)
		}
	})
}

func TestWhatCannotFitIsRefused(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for name, size := range map[string]int64{"huge": 100, "a": 40, "b": 30} {
		origin.Put(name+"/w", synth.Noise(size*MiB, 1))
	}
	n := serve(t, origin, "--cache-size", "64MiB")
	n.run("pull", "b")
	for _, verb := range []string{"pull", "pin"} {
		n.fails(1, []string{verb, "huge"}, "100 MiB", "64 MiB", "--cache-size")
	}
	if gets, _ := origin.Sent("huge"); gets > 0 || n.model("b").Tier != api.TierDisk {
		t.Errorf("a refusal cost %d GETs, and left %+v", gets, n.model("b"))
	}
	n.run("pin", "a")
	if gets, _ := origin.Sent("a/"); gets > 0 {
		t.Error("a pin fetched")
	}
	n.stop()
	n.start()
	n.fails(1, []string{"pin", "b"}, "30 MiB", "40 MiB", "unpin")
	n.run("pull", "a")
	n.fails(1, []string{"evict", "a"}, "stoke unpin a")
	n.mustRead("b/w", synth.Noise(30*MiB, 1))
	if m := n.model("a"); m.Tier != api.TierDisk || !m.Pinned {
		t.Errorf("the pinned model is %+v", m)
	}
	n.run("unpin", "a")
	n.run("pull", "b")
}

func TestEvictionTakesTheColdestModelWhole(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	for i, name := range []string{"a", "b", "c"} {
		origin.PutModel(name, synth.Llama(synth.Spec{Size: 24 * MiB, Shards: 3, Seed: uint64(i)}))
	}
	n := serve(t, origin, "--cache-size", "64MiB")
	for _, name := range []string{"a", "b", "a", "c"} {
		n.run("pull", name)
	}
	if got := fmt.Sprint(n.model("a").Tier, " ", n.model("b").Tier, " ", n.model("c").Tier); got != "disk none disk" {
		t.Errorf("the tiers are %s", got)
	}
}

func TestStartsAndEvictsOnAFullVolume(t *testing.T) {
	t.Parallel()
	needRoot(t)
	volume := scratch(t)
	check(t, syscall.Mount("tmpfs", volume, "tmpfs", 0, "size=64m"))
	t.Cleanup(func() { _ = syscall.Unmount(volume, syscall.MNT_DETACH) })
	origin := newOrigin(t)
	origin.Put("a/w", synth.Noise(30*MiB, 1))
	origin.Put("b/w", synth.Noise(50*MiB, 2))
	n := serve(t, origin, "--cache-dir", volume+"/cache", "--cache-size", "100%")
	n.run("pull", "a")
	n.stop()
	if err := os.WriteFile(volume+"/filler", make([]byte, 64*MiB), 0o600); err == nil {
		t.Fatal("the volume did not fill")
	}
	n.start()
	n.mustRead("b/w", synth.Noise(50*MiB, 2))
	if m := n.model("a"); m.Tier != api.TierNone {
		t.Errorf("got %+v", m)
	}
}
