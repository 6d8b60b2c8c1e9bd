package e2e

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
)

func TestAReplacedObjectIsNeverABlend(t *testing.T) {
	t.Parallel()
	for _, size := range []int64{64 * MiB, 65 * MiB} {
		origin, old, next := newOrigin(t), synth.Noise(64*MiB, 1), synth.Noise(size, 2)
		origin.Put("m/w", old)
		n := serve(t, origin, "--metadata-ttl", "1h")
		f, r := n.open("m/w"), mapFile(t, n.path("m/w"))
		check(t, compare(f, old, 0, MiB))
		n.quiet()
		origin.Put("m/w", next)
		if err := compare(f, old, 0, old.Size); !errors.Is(err, syscall.EIO) {
			t.Errorf("reading on gave %v; want old bytes, then EIO", err)
		}
		n.mustRead("m/w", next) // At once, though the TTL is an hour.
		check(t, compare(f, old, 0, MiB))
		if got := r.touch(old, 40*MiB, MiB); got != "SIGBUS" {
			t.Errorf("the old mapping gave %s", got)
		}
	}
}

func TestANewVersionShowsAfterTheTTL(t *testing.T) {
	eachMode(t, func(t *testing.T, flags ...string) {
		t.Parallel()
		origin, old, next := newOrigin(t), synth.Noise(MiB, 1), synth.Noise(MiB, 2)
		origin.Put("m/w", old)
		n := serve(t, origin, append(flags, "--metadata-ttl", "1s")...)
		n.run("pull", "m")
		idle := n.open("m/w")
		origin.Put("m/w", next)
		// Opening all the while must not hold the old version. An open begun after
		// the promised time is judged, however long it takes.
		for promised := time.Now().Add(6 * time.Second); ; time.Sleep(50 * time.Millisecond) {
			late := time.Now().After(promised)
			if compareFile(n.path("m/w"), next) == nil {
				break
			} else if late {
				t.Fatal("a new open still gives the old version")
			}
		}
		check(t, compare(idle, old, 0, old.Size))
	})
}

func TestALoadUnderWayKeepsItsRevision(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	old, next := synth.Llama(synth.Spec{Size: 4 * MiB, Shards: 2}), synth.Llama(synth.Spec{Size: 4 * MiB, Shards: 2, Seed: 1})
	origin.PutModel("m", old)
	n := serve(t, origin, "--metadata-ttl", "0")
	n.run("pull", "m")
	n.open("m/model-00001-of-00002.safetensors")
	origin.PutModel("m", next)
	n.mustRead("m/model-00002-of-00002.safetensors", old["model-00002-of-00002.safetensors"])
}

func TestARevisionNamesOneSetOfBytes(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	old := synth.Model{"config.json": text("{}"), "sub/w": synth.Noise(MiB, 1)}
	origin.PutModel("org/m", old)
	n := serve(t, origin)
	first := "org/m@" + n.model("org/m").Revision
	n.run("pull", first, "--pin")
	origin.Put("org/m/sub/w", synth.Noise(MiB, 2))
	var pulled api.Model
	n.runJSON(&pulled, "pull", n.path("org/m")+"/")
	if "org/m@"+pulled.Revision == first || pulled.Pinned {
		t.Errorf("after an overwrite the pull gave %+v", pulled)
	}
	n.stop()
	n.start()
	n.mustReadModel(first, old)
	n.mustRead("org/m/sub/w", synth.Noise(MiB, 2))
	if got := n.names(first); got != "config.json,sub/" {
		t.Errorf("listed %s", got)
	}
	unknown := "org/m@0123456789012345678901234567890123456789"
	if _, err := os.Stat(n.path(unknown)); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("an unknown revision gave %v", err)
	}
	n.fails(1, []string{"pull", unknown}, "no model")
}

func TestADeletedModelGoesAndCanStillBeEvicted(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", synth.Noise(MiB, 1))
	n := serve(t, origin, "--metadata-ttl", "0")
	n.run("pull", "m", "--pin")
	origin.Delete("m/w")
	if _, err := os.Stat(n.path("m/w")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a deleted file gave %v", err)
	}
	n.run("unpin", "m")
	var evicted api.Evicted
	n.runJSON(&evicted, "evict", "m")
	if evicted.FreedBytes != MiB {
		t.Errorf("got %+v", evicted)
	}
}

func TestAnOverwriteShardByShardIsNeverAMix(t *testing.T) {
	t.Parallel()
	origin, old, next := newOrigin(t), twoShards(4*MiB, 0), twoShards(4*MiB, 1)
	for _, name := range []string{"cached", "cold", "pulled"} {
		origin.PutModel(name, old)
	}
	k := newKubelet(t, origin, "--metadata-ttl", "0", "--prefetch", "off")
	k.run("pull", "cached")
	k.run("pull", "pulled")

	// A load that begins between two uploads gets the revision before them.
	origin.Put("cached/"+shard1, next[shard1])
	k.mustRead("cached/"+shard1, old[shard1])
	origin.Put("cached/"+shard2, next[shard2])
	k.mustRead("cached/"+shard2, old[shard2])

	// Where that is gone, a volume waits, and a load under way fails.
	bound := "cold@" + k.model("cold").Revision
	origin.Put("cold/"+shard1, next[shard1])
	if err := k.publish("v", "cold"); status.Code(err) != codes.Unavailable {
		t.Errorf("a volume gave %v", err)
	}
	k.mustRead("cold/"+shard2, old[shard2])
	origin.Put("cold/"+shard2, next[shard2])
	k.model("cold")
	for _, path := range []string{bound, "cold"} {
		if _, err := os.ReadFile(k.path(path + "/" + shard1)); !errors.Is(err, syscall.EIO) {
			t.Errorf("%s gave %v", path, err)
		}
	}
	k.mustReadModel("cold", next)

	// Nor does a pull switch a loader that is between shards.
	k.mustRead("pulled/"+shard1, old[shard1])
	origin.PutModel("pulled", next)
	k.run("pull", "pulled")
	k.mustRead("pulled/"+shard2, old[shard2])
}

func TestOneReplacedShardShowsOnceItHasSettled(t *testing.T) {
	t.Parallel()
	origin, next := newOrigin(t), twoShards(4*MiB, 1)
	origin.PutModel("m", twoShards(4*MiB, 0))
	n := serve(t, origin, "--metadata-ttl", "0")
	n.run("pull", "m")
	origin.Put("m/"+shard1, next[shard1])
	eventually(t, "it shows", func() bool { return compareFile(n.path("m/"+shard1), next[shard1]) == nil })
}
