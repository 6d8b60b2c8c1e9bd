package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func (n *node) blobs() []string {
	paths, _ := filepath.Glob(n.cache + "/blobs/*")
	return paths
}

// takesNoDisk passes the empty file of an open that was already on its way.
func takesNoDisk(path string) bool {
	var st syscall.Stat_t
	return syscall.Stat(path, &st) != nil || st.Blocks == 0
}

func TestEvictStraightAfterALoadLeavesNothing(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 16 * MiB, Shards: 8})
	origin.PutModel("m", files)
	n := serve(t, origin)
	for range 20 {
		n.mustReadModel("m", files)
		_, err := n.Evict(t.Context(), "m")
		if left := slices.DeleteFunc(n.blobs(), takesNoDisk); err != nil || len(left) > 0 {
			t.Fatalf("the eviction gave %v, and left %d files", err, len(left))
		}
	}
}

func TestEvictEarlyInALoadLeavesNothingCounted(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 240 * MiB, Shards: 30})
	origin.PutModel("m", files)
	n := serve(t, origin, "--max-connections", "2")
	n.model("m")
	empty := n.status().Cache.UsedBytes
	origin.SetShape(s3stub.Shape{FirstByte: 100 * time.Millisecond})
	n.mustRead("m/model.safetensors.index.json", files["model.safetensors.index.json"])
	check(t, n.open("m/model-00001-of-00030.safetensors").Close())
	eventually(t, "the load is under way", func() bool { return n.status().Origin.Requests > 3 })
	n.run("evict", "m")
	n.quiet()
	if status := n.status(); status.Cache.UsedBytes > empty+MiB || status.Origin.Retries > 0 || len(n.blobs()) > 0 {
		t.Errorf("it left %d files, %+v and %+v", len(n.blobs()), status.Cache, status.Origin)
	}
}

func TestARefusedEvictHarmsNoPull(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), twoShards(8*MiB, 0)
	origin.PutModel("m", files)
	n := serve(t, origin)
	needPassthrough(n)
	n.run("pull", "m", "--include", shard1)
	mapFile(t, n.path("m/"+shard1))
	n.quiet()
	eventually(t, "only the mapping is left", func() bool { return n.model("m").OpenFiles == 0 })

	origin.SetShape(s3stub.Shape{Total: 1e6})
	pulled := make(chan error, 1)
	go func() {
		_, err := n.Pull(context.Background(), api.ModelRequest{Model: "m"}, nil)
		pulled <- err
	}()
	eventually(t, "the pull is under way", func() bool { return n.model("m").Fetching })
	n.fails(1, []string{"evict", "m"}, "in use")
	origin.SetShape(s3stub.Shape{})
	check(t, <-pulled)
}

func TestUnpinWorksOnAFullDisk(t *testing.T) {
	t.Parallel()
	for name, fill := range map[string]string{
		"no blocks": `cat /dev/zero >"$1/fill" || true; i=0; while echo x >"$1/f$i"; do i=$((i+1)); done`,
		"no inodes": `i=0; while touch "$1/f$i"; do i=$((i+1)); done`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			needRoot(t)
			origin, disk := newOrigin(t), scratch(t)
			shell(t, `mount -t tmpfs -o size=16m,nr_inodes=200 tmpfs "$1"`, disk)
			t.Cleanup(func() { _ = syscall.Unmount(disk, syscall.MNT_DETACH) })
			for i := range 3 {
				origin.Put(fmt.Sprint("m", i, "/w"), synth.Noise(MiB, uint64(i)))
			}
			n := serve(t, origin, "--cache-dir", disk+"/cache", "--no-mount")
			n.run("pull", "m0", "m1", "m2", "--pin")
			shell(t, `exec 2>/dev/null; `+fill, disk)
			n.run("unpin", "m0")
			n.run("unpin", "m1")
			n.run("evict", "m0")
			for _, name := range []string{"fill", "f0", "f1", "f2", "f3"} {
				os.Remove(filepath.Join(disk, name))
			}
			n.stop()
			n.start()
			if n.model("m1").Pinned || !n.model("m2").Pinned {
				t.Errorf("the pins are now %s", n.run("ls"))
			}
		})
	}
}

func TestAnEmptyTenantsFileIsRefused(t *testing.T) {
	t.Parallel()
	n := newNode(t, newOrigin(t).URL, "--no-mount")
	for _, text := range []string{"", "\uFEFF# none yet\r\n"} {
		n.fails(2, []string{"serve", "--no-mount", "--tenants", writeFile(t, text)}, "no tenant", "{}")
	}
	n.start("--tenants", writeFile(t, "{}\n"))
}
