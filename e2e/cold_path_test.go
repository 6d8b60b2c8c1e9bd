package e2e

// A cold load is in memory once: in the mount's pages, and not in the cache file's.

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// withAndWithoutKeeper runs a test twice. prepare gives a node that has yet to be started.
func withAndWithoutKeeper(t *testing.T, test func(t *testing.T, prepare func(*s3stub.Server, ...string) *node)) {
	t.Parallel()
	for _, kept := range []bool{false, true} {
		t.Run(fmt.Sprint("keeper=", kept), func(t *testing.T) {
			t.Parallel()
			test(t, func(origin *s3stub.Server, flags ...string) *node {
				n := newNode(t, origin.URL, flags...)
				if kept {
					n.keep()
				}
				return n
			})
		})
	}
}

// inMemory gives how many bytes of a file are in the page cache. For the mount's, those are its own pages.
func inMemory(t testing.TB, f *os.File) int64 {
	t.Helper()
	var stat unix.Cachestat_t
	check(t, unix.Cachestat(uint(f.Fd()), &unix.CachestatRange{}, &stat, 0))
	return int64(stat.Cache) * int64(os.Getpagesize())
}

func pathsInMemory(t testing.TB, pattern string) (total int64) {
	t.Helper()
	paths, _ := filepath.Glob(pattern)
	for _, path := range paths {
		f, err := os.Open(path)
		check(t, err)
		total += inMemory(t, f)
		f.Close()
	}
	return total
}

func (n *node) blobsInMemory() int64 { return pathsInMemory(n.t, n.cache+"/blobs/*") }

// awaitWritten waits until a model is cached, and its fetch has seen it to the disk.
func (n *node) awaitWritten(name string) {
	n.t.Helper()
	eventually(n.t, name+" is written", func() bool { m := n.model(name); return m.Tier == api.TierDisk && !m.Fetching })
}

func weightBytes(m synth.Model) int64 { return m[shard1].Size + m[shard2].Size }

// awaitReadIn waits for the mount's pages of the model "m". Some machines reclaim a few at random.
func (n *node) awaitReadIn(m synth.Model) {
	n.t.Helper()
	eventually(n.t, "it is read in", func() bool { return pathsInMemory(n.t, n.path("m/*.safetensors")) >= weightBytes(m)*4/5 })
}

// fewPages allows for the headers that the daemon reads, and the small files.
const fewPages = 6 * MiB

func TestAColdLoadIsInMemoryOnce(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		for _, mode := range []string{"auto", "off"} {
			origin, files := newOrigin(t), twoShards(96*MiB, 1)
			origin.PutModel("m", files)
			origin.SetShape(s3stub.Shape{Total: 50e6}) // So that the views are open in time on a busy machine.
			n := prepare(origin, "--passthrough", mode).start()
			first := mapFile(t, n.path("m/"+shard1))
			first.mustTouch(files[shard1], 0, 12*MiB)
			n.awaitWritten("m")
			if opens := n.status().Activity.Opens; opens[api.TierNone]+opens[api.TierPartial]+opens[api.TierDisk] != 1 {
				t.Errorf("one open counts as %v", opens)
			}

			// The loader has not asked for the second shard. A second replica finds the same pages.
			n.awaitReadIn(files)
			first.do("unmap")
			n.mustReadModel("m", files)
			mapFile(t, n.path("m/"+shard2)).mustTouch(files[shard2], 0, files[shard2].Size)
			n.run("pull", "m") // It reads all of it for the checksum.
			loaded := n.blobsInMemory()
			n.run("verify")
			if verified := n.blobsInMemory(); max(loaded, verified) > fewPages {
				t.Errorf("with passthrough %s, %d bytes are in memory twice, and %d after a verify", mode, loaded, verified)
			}
			n.mustHaveFetchedOnce(origin.Requests(), files.Size())
		}
	})
}

func TestAFileWhosePagesHaveGoneIsPassedThrough(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		origin, file := newOrigin(t), weightsFile(32*MiB, 1)
		origin.Put("m/w.safetensors", file)
		n := prepare(origin).start()
		needPassthrough(n)
		n.mustRead("m/w.safetensors", file)
		n.awaitWritten("m")
		eventually(t, "a read gives the mount no pages of its own", func() bool { // An open that is being closed keeps the mode.
			_, err := n.DropPages(t.Context(), "m")
			check(t, err)
			time.Sleep(20 * time.Millisecond)
			warm := n.open("m/w.safetensors")
			defer warm.Close()
			check(t, compare(warm, file, 0, file.Size))
			return inMemory(t, warm) == 0
		})
	})
}

func TestWithoutPassthroughALoadFromDiskIsInMemoryOnce(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		origin, files := newOrigin(t), twoShards(96*MiB, 1)
		origin.PutModel("m", files)
		n := prepare(origin, "--passthrough", "off").start()
		n.run("pull", "m")
		if pulled := n.blobsInMemory(); pulled > fewPages {
			t.Errorf("a pull left %d bytes in memory", pulled)
		}
		check(t, compare(n.open("m/"+shard1), files[shard1], 0, 4096))
		time.Sleep(200 * time.Millisecond)
		if header := pathsInMemory(t, n.path("m/*.safetensors")); header > fewPages {
			t.Errorf("the read of a header brought %d bytes", header)
		}
		mapFile(t, n.path("m/"+shard1)).mustTouch(files[shard1], 0, 12*MiB)
		n.awaitReadIn(files)
		if twice := n.blobsInMemory(); twice > weightBytes(files)/3 { // What the kernel read ahead before it was seen to be a load.
			t.Errorf("%d bytes are in memory twice", twice)
		}
		n.mustReadModel("m", files)
	})
}

func TestADirectReaderGetsNoPages(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		origin, file, out := newOrigin(t), weightsFile(48*MiB, 1), scratch(t)+"/out"
		origin.Put("m/w.safetensors", file)
		origin.SetShape(s3stub.Shape{Total: 50e6}) // So that the disk keeps up.
		n := prepare(origin, "--passthrough", "off").start()
		shell(t, `dd iflag=direct bs=3M if="$1" of="$2" status=none`, n.path("m/w.safetensors"), out)
		check(t, compareFile(out, file))
		if pages := pathsInMemory(t, n.path("m/*")); pages > 0 {
			t.Errorf("the mount has %d bytes in memory", pages)
		}
	})
}

func TestAnOverlayOnAColdModelStaysGood(t *testing.T) {
	needRoot(t)
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		origin, files := newOrigin(t), twoShards(24*MiB, 1)
		origin.PutModel("m", files)
		n, dir := prepare(origin).start(), scratch(t)
		shell(t, `cd "$1"; mkdir upper work root; mount -t overlay overlay -o "lowerdir=$2,upperdir=upper,workdir=work" root`, dir, n.path("m"))
		t.Cleanup(func() { _ = syscall.Unmount(dir+"/root", syscall.MNT_DETACH) })
		readAll := func() {
			for name, content := range files {
				check(t, compareFile(dir+"/root/"+name, content))
			}
		}
		readAll()
		n.awaitWritten("m")
		readAll()
		n.run("evict", "m")
		readAll()
	})
}

func TestReadsThatWaitForASourceHoldUpNoCachedBytes(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		const readers = 128
		origin, cached, down := newOrigin(t), synth.Noise(64*MiB, 1), synth.Noise(readers*16*MiB, 2)
		origin.Put("cached/w", cached)
		origin.Put("down/w", down)
		var isDown atomic.Bool
		isDown.Store(true)
		origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			return strings.HasSuffix(r.URL.Path, "down/w") && isDown.Load() && refuseAll(500, "InternalError")(w, r, nil)
		})
		n := prepare(origin, "--read-timeout", "1h", "--prefetch", "off").start() // So only a read that need not wait passes.
		cold := n.open("cached/w")
		n.run("pull", "cached")

		var waiting sync.WaitGroup
		for i := range int64(readers) {
			f := n.open("down/w")
			waiting.Go(func() {
				_ = unix.Fadvise(int(f.Fd()), i*16*MiB, 2*MiB, unix.FADV_WILLNEED) // As a page fault would.
				if err := compare(f, down, i*16*MiB, 4096); err != nil {
					t.Error(err)
				}
			})
		}
		time.Sleep(time.Second)
		check(t, ends(t, "the read of cached bytes", func() error { return compare(cold, cached, 0, cached.Size) }))
		if kib := procField(t, n.process.PID(), "VmHWM"); kib > 256<<10 && !raceBuild {
			t.Errorf("the daemon took %d KiB", kib)
		}
		isDown.Store(false)
		waiting.Wait()
	})
}

func TestAKeeperWithNoDaemonStaysUnderACap(t *testing.T) {
	const readers, share, chartsRequest = 128, 4 * MiB, 128 * MiB
	origin, file := newOrigin(t), synth.Noise(readers*share, 1)
	origin.Put("m/w", file)
	n := newNode(t, origin.URL, "--passthrough", "off")
	keeper := n.keep()
	n.start().run("pull", "m")
	var files []*os.File
	for range readers {
		files = append(files, n.open("m/w"))
	}
	n.kill()
	var reading sync.WaitGroup
	for i, f := range files {
		reading.Go(func() {
			if err := compare(f, file, int64(i)*share, share); err != nil {
				t.Error(err)
			}
		})
	}
	reading.Wait()
	peak := procField(t, keeper.PID(), "VmHWM") << 10
	t.Logf("the keeper's peak was %d MiB", peak/MiB)
	if peak > chartsRequest && !raceBuild {
		t.Fail()
	}
}

// The daemon opens and reads its own mount, and nobody answers it once it has been killed.
func TestADaemonThatIsKilledInMidLoadExits(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 512 * MiB, Shards: 32})
	origin.PutModel("m", files)
	origin.SetShape(s3stub.Shape{Total: 100e6})
	for kill := range 10 * *effort {
		n := serve(t, origin)
		r := mapFile(t, n.path("m/"+slices.Sorted(maps.Keys(files))[5]))
		if kill%2 == 1 {
			r.do("random")
		}
		r.send("sum", 0, 7*MiB)
		eventually(t, "views are being opened", func() bool { return n.status().Origin.Requests > 8 })
		time.Sleep(time.Duration(kill%10) * 3 * time.Millisecond)
		_ = ends(t, "the killed daemon", func() error { n.kill(); return nil })
		_ = ends(t, "its reader", func() error { r.answer(); return nil })
		check(t, errors.Join(syscall.Unmount(n.mount, syscall.MNT_DETACH), os.RemoveAll(n.cache)))
	}
}

// The test's own mount namespace gets a /dev/fuse that anyone may open, as most systems have.
func TestAColdLoadWithoutRootIsInMemoryOnce(t *testing.T) {
	t.Parallel()
	needRoot(t)
	needProgram(t, "fusermount3", "the fuse3 package")
	source, home, file := scratch(t), scratch(t), weightsFile(48*MiB, 1)
	data, err := io.ReadAll(file.Reader())
	check(t, errors.Join(err, os.Mkdir(source+"/m", 0o755), os.WriteFile(source+"/m/w.safetensors", data, 0o644)))
	check(t, os.Chown(home, 65534, 65534))
	const script = `cd "$2"
		"$1" serve --source "file://$3" --mount models --cache-dir cache --socket sock --log-level debug 2>log &
		trap 'kill $!; wait' EXIT
		until "$1" status --socket sock >/dev/null 2>&1; do sleep 0.05; done
		exec 3<models/m/w.safetensors
		head -c 12M <&3 >/dev/null
		until [ "$(fincore -bno RES models/m/w.safetensors)" -ge 40000000 ]; do sleep 0.05; done
		cmp models/m/w.safetensors "$3/m/w.safetensors"
		fincore -bno RES cache/blobs/*`
	needProgram(t, "fincore", "the util-linux-extra package")
	cmd := exec.CommandContext(t.Context(), "timeout", "60", "sh", "-ec", `mount -t tmpfs tmpfs "$1"
		mknod -m 666 "$1/fuse" c 10 229; mount --bind "$1/fuse" /dev/fuse
		exec setpriv --reuid 65534 --regid 65534 --clear-groups sh -ec "$2" sh "$3" "$4" "$5"`, "sh", scratch(t), script, stoke, home, source)
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	out, err := cmd.CombinedOutput()
	var twice int64
	if _, scanErr := fmt.Sscan(string(out), &twice); err != nil || scanErr != nil || twice > file.Size/2 {
		log, _ := os.ReadFile(home + "/log")
		t.Errorf("%v: %s\n%s", err, out, log)
	}
}

func TestTheCacheWorksOnEachFilesystem(t *testing.T) {
	t.Parallel()
	needRoot(t)
	needProgram(t, "mkfs.xfs", "the xfsprogs package")
	for name, c := range map[string]struct{ mount, says string }{
		"ext4":      {`truncate -s 400M image; mkfs.ext4 -q image; mount -o loop image root`, "direct writes"},
		"XFS":       {`truncate -s 400M image; mkfs.xfs -q image; mount -o loop image root`, "direct writes"},
		"overlayfs": {`mkdir lower upper work; mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work root`, "direct writes"},
		"tmpfs":     {`mount -t tmpfs tmpfs root`, "through the page cache, since tmpfs"},
		"ramfs":     {`mount -t ramfs ramfs root`, "through the page cache, since its filesystem refuses O_DIRECT"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := scratch(t)
			shell(t, `cd "$1"; mkdir root; `+c.mount, dir)
			t.Cleanup(func() { _ = syscall.Unmount(dir+"/root", syscall.MNT_DETACH) })
			origin, loaded, pulled := newOrigin(t), twoShards(48*MiB, 1), twoShards(24*MiB, 2)
			origin.PutModel("loaded", loaded)
			origin.PutModel("pulled", pulled)
			n := serve(t, origin, "--cache-dir", dir+"/root/cache", "--cache-size", "200MiB")
			mapFile(t, n.path("loaded/"+shard1)).mustTouch(loaded[shard1], 0, loaded[shard1].Size)
			n.mustReadModel("loaded", loaded)
			n.awaitWritten("loaded")
			n.run("pull", "pulled")
			status, usual := n.run("status"), serve(t, origin).status().Mount.Mode
			if !strings.Contains(status, c.says) || n.status().Mount.Mode != usual {
				t.Errorf("a cache on a disk gets %s, and this one:\n%s", usual, status)
			}

			n.stop()
			origin.Reset()
			n.start().mustReadModel("loaded", loaded)
			n.mustReadModel("pulled", pulled)
			n.run("verify")
			if _, sent := origin.Sent(""); sent > 0 || n.status().Activity.DamagedBytes > 0 {
				t.Errorf("%d bytes were fetched again", sent)
			}
		})
	}
}
