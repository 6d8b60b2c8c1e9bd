package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// shardsIn counts the large files on a cache disk.
func shardsIn(disk string) (count int) {
	paths, _ := filepath.Glob(disk + "/blobs/*")
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil && info.Size() > MiB {
			count++
		}
	}
	return count
}

func TestShardsSpreadOverTheDisks(t *testing.T) {
	t.Parallel()
	origin, old, files := newOrigin(t), twoShards(12*MiB, 2), synth.Llama(synth.Spec{Size: 48 * MiB, Shards: 6})
	origin.PutModel("old", old)
	origin.PutModel("m", files)
	n := serve(t, origin)
	n.run("pull", "old", "--pin")
	n.stop()

	a, b, c := scratch(t), scratch(t), scratch(t)
	n.start("--cache-disk", a, "--cache-disk", b, "--cache-disk", c).mustReadModel("m", files)
	n.awaitWritten("m")
	if shardsIn(a) != 2 || shardsIn(b) != 2 || shardsIn(c) != 2 || shardsIn(n.cache) != 2 {
		t.Errorf("the disks have %d, %d and %d shards, and the cache folder %d", shardsIn(a), shardsIn(b), shardsIn(c), shardsIn(n.cache))
	}
	if disks := n.status().Disks; len(disks) != 3 || disks[1].Dir != b || disks[1].UsedBytes < 8*MiB || !disks[1].Direct {
		t.Errorf("got %+v", disks)
	}
	n.stop()

	origin.Reset()
	n.start("--cache-disk", c, "--cache-disk", n.cache, "--cache-disk", a, "--cache-disk", b).mustReadModel("m", files)
	n.mustReadModel("old", old)
	if _, sent := origin.Sent(""); sent > 0 {
		t.Errorf("in another order, %d bytes were fetched again", sent)
	}
	n.stop()

	n.start("--cache-disk", a, "--cache-disk", b).mustReadModel("m", files)
	n.awaitWritten("m")
	if _, sent := origin.Sent(""); sent == 0 || sent > files.Size()*2/3 {
		t.Errorf("without one of three disks, %d bytes were fetched again", sent)
	}
	n.stop()

	n.start("--cache-disk", a, "--cache-disk", b, "--cache-disk", c).mustReadModel("m", files)
	if total := shardsIn(a) + shardsIn(b) + shardsIn(c); total != 6 {
		t.Errorf("with it back, there are %d shards", total)
	}
	n.run("evict", "m")
	if total := shardsIn(a) + shardsIn(b) + shardsIn(c); total != 0 {
		t.Errorf("%d shards are left", total)
	}
}

func TestDisksOfUnequalSizeAreBothFilled(t *testing.T) {
	t.Parallel()
	origin, small, large := newOrigin(t), mountImage(t, scratch(t)+"/image", "40M"), mountImage(t, scratch(t)+"/image", "160M")
	models := []synth.Model{}
	for i := range 4 {
		models = append(models, synth.Llama(synth.Spec{Size: 96 * MiB, Shards: 8, Seed: uint64(i)}))
		origin.PutModel(fmt.Sprint("m", i), models[i])
	}
	huge := synth.Noise(140*MiB, 9)
	origin.Put("huge/w", huge)
	n := serve(t, origin, "--cache-disk", small, "--cache-disk", large, "--cache-size", "95%")
	for i, files := range models {
		n.run("pull", fmt.Sprint("m", i))
		n.mustReadModel(fmt.Sprint("m", i), files)
		if shardsIn(small) == 0 {
			t.Errorf("after model %d, the small disk is unused", i)
		}
	}
	n.fails(1, []string{"pull", "huge"}, "140 MiB", "larger --cache-disk")
	n.mustRead("huge/w", huge)
}

func TestRoomIsMadeOnTheDiskThatNeedsIt(t *testing.T) {
	t.Parallel()
	origin, a, b := newOrigin(t), scratch(t), scratch(t)
	needRoot(t)
	for _, dir := range []string{a, b} {
		shell(t, `mount -t tmpfs -o size=50M tmpfs "$1"`, dir)
		t.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
	}
	files := synth.Model{}
	for name, size := range map[string]int64{"pinned": 30, "idle": 38, "moves": 25, "small": 8, "large": 35} {
		files[name] = synth.Noise(size*MiB, uint64(size))
		origin.Put(name+"/w", files[name])
	}
	n := serve(t, origin, "--cache-disk", a, "--cache-disk", b, "--cache-size", "100%")
	n.run("pull", "pinned", "--pin")
	n.run("pull", "idle")
	n.run("pull", "moves") // The pinned model's disk is the emptier, and has nothing to give.
	n.mustRead("moves/w", files["moves"])
	if shardsIn(a) != 1 || shardsIn(b) != 1 {
		t.Errorf("the disks have %d and %d files", shardsIn(a), shardsIn(b))
	}

	n.run("evict", "moves")
	n.run("pull", "idle")
	n.run("pull", "small")
	n.run("unpin", "pinned")
	n.run("pull", "large")
	n.mustRead("large/w", files["large"])
	cached, err := n.Models(t.Context(), "")
	check(t, err)
	if len(cached) < 3 {
		t.Errorf("one model had to go, and there are only %+v", cached)
	}
}

var diskFaults = map[string]func(t *testing.T, disk string){
	"dies":         shutDown,
	"is unmounted": func(t *testing.T, disk string) { check(t, syscall.Unmount(disk, syscall.MNT_DETACH)) },
	"is emptied":   func(t *testing.T, disk string) { check(t, os.RemoveAll(disk+"/cache")) },
}

func TestADiskThatFailsIsSetAside(t *testing.T) {
	for name, fail := range diskFaults {
		t.Run(name, func(t *testing.T) {
			withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
				origin := newOrigin(t)
				pinned, loose, open := twoShards(16*MiB, 1), twoShards(16*MiB, 2), twoShards(64*MiB, 3)
				origin.PutModel("pinned", pinned)
				origin.PutModel("loose", loose)
				origin.PutModel("open", open)
				bad, good := mountImage(t, scratch(t)+"/image", "160M"), scratch(t)
				n := prepare(origin, "--cache-disk", bad+"/cache", "--cache-disk", good, "--prefetch", "off").start()
				n.run("pull", "pinned", "--pin")
				n.run("pull", "loose")
				first, second := n.open("open/"+shard1), n.open("open/"+shard2)
				n.run("pull", "open") // These opens stay cached, and have read nothing.

				fail(t, bad)
				check(t, compare(first, open[shard1], 0, 8*MiB))
				check(t, compare(second, open[shard2], 0, 8*MiB))
				eventually(t, "it is set aside", func() bool { return n.status().Disks[0].SetAside != "" })
				eventually(t, "the pinned model is back", func() bool {
					return n.status().Disks[0].UsedBytes == 0 && n.model("pinned").Tier == api.TierDisk
				})
				if m := n.model("loose"); m.Tier != api.TierPartial {
					t.Errorf("a model that has lost a shard is %+v", m)
				}
				check(t, compare(first, open[shard1], 0, open[shard1].Size))
				check(t, compare(second, open[shard2], 0, open[shard2].Size))
				n.mustReadModel("loose", loose)
				n.mustReadModel("pinned", pinned)

				if lines := n.logged("level=ERROR") + n.logged("level=WARN"); lines != 1 || n.logged("set aside") != 1 || n.logged(bad) == 0 {
					t.Errorf("%d lines tell of trouble", lines)
				}
				if status := n.run("status"); !strings.Contains(status, bad+"/cache is set aside") || shardsIn(good) != 6 {
					t.Errorf("the good disk has %d shards:\n%s", shardsIn(good), status)
				}
				if name == "dies" {
					first.Close()
					second.Close()
					eventually(t, "it can be unmounted", func() bool { return syscall.Unmount(bad, 0) == nil })
				}
				if _, err := os.Stat(bad + "/cache"); name != "dies" && err == nil {
					t.Error("its folder was made again")
				}
			})
		})
	}
}

func TestADiskThatDiesInMidLoadFailsNoRead(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		origin, files := newOrigin(t), twoShards(128*MiB, 1)
		origin.PutModel("m", files)
		origin.SetShape(s3stub.Shape{Total: 100e6})
		bad := mountImage(t, scratch(t)+"/image", "160M")
		n := prepare(origin, "--cache-disk", bad+"/cache", "--cache-disk", scratch(t)).start()
		readers := map[string]*reader{shard1: mapFile(t, n.path("m/"+shard1)), shard2: mapFile(t, n.path("m/"+shard2))}
		for name, r := range readers {
			r.mustTouch(files[name], 0, 12*MiB)
		}
		shutDown(t, bad)
		for name, r := range readers {
			r.mustTouch(files[name], 0, files[name].Size)
		}
		n.run("pull", "m")
		n.run("verify")
		n.stop()
		n.start().mustReadModel("m", files) // With the disk still dead.
		if n.logged("set aside") != 1 {
			t.Error("the start does not tell of the dead disk")
		}
	})
}

func TestAPullFetchesAgainWhatADiskTookWithIt(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 24 * MiB, Shards: 6})
	origin.PutModel("m", files)
	released := make(chan struct{})
	release := sync.OnceFunc(func() { close(released) })
	defer release()
	origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if strings.Contains(r.URL.Path, "00006-of-00006") {
			<-released
		}
		return false
	})
	bad := mountImage(t, scratch(t)+"/image", "64M")
	n := serve(t, origin, "--cache-disk", bad+"/cache", "--cache-disk", scratch(t))
	pulled := make(chan error, 1)
	go func() {
		_, err := n.Pull(t.Context(), api.ModelRequest{Model: "m"}, nil)
		pulled <- err
	}()
	eventually(t, "five shards have come", func() bool {
		list, err := n.Models(t.Context(), "m")
		return err == nil && len(list) == 1 && list[0].CachedBytes > files.Size()*3/4
	})
	shutDown(t, bad)
	eventually(t, "the disk is set aside", func() bool { return n.logged("set aside") > 0 })
	release()
	check(t, <-pulled)
	origin.SetFault(refuseAll(http.StatusForbidden, "AccessDenied"))
	n.mustReadModel("m", files)
}

func TestWithNoDiskLeftTheErrorSaysSo(t *testing.T) {
	t.Parallel()
	origin, disk := newOrigin(t), mountImage(t, scratch(t)+"/image", "64M")
	origin.PutModel("m", twoShards(16*MiB, 1))
	n := serve(t, origin, "--cache-disk", disk+"/cache")
	shutDown(t, disk)
	n.fails(1, []string{"pull", "m"}, "every --cache-disk has failed")
	n.stop()
	_, errOut, code := n.try("serve", "--cache-disk", disk+"/cache")
	if code != 1 || !strings.Contains(errOut, "every --cache-disk has failed") {
		t.Errorf("the start gave %d: %s", code, errOut)
	}
}

func TestWrongCacheDisksAreRefused(t *testing.T) {
	t.Parallel()
	origin, disk, taken := newOrigin(t), scratch(t), scratch(t)
	serve(t, origin, "--cache-disk", taken)
	n := newNode(t, origin.URL)
	shell(t, `ln -s "$1" "$1/link"; touch "$1/file"`, disk)
	n.fails(1, []string{"serve", "--cache-disk", disk, "--cache-disk", disk + "/link"}, "given twice")
	n.fails(1, []string{"serve", "--cache-disk", taken}, "in use", "--cache-disk")
	n.fails(1, []string{"serve", "--cache-disk", disk + "/file"}, "not a directory", "--cache-disk")
	n.fails(1, []string{"serve", "--cache-disk", n.mount + "/x"}, "inside the mount", "--cache-disk")
}
