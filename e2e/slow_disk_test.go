package e2e

// Blocks that have been read, and that the disk does not have yet.

import (
	"fmt"
	"net/http"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// A stalledLoad has read more of a file than the daemon's buffers hold, while its cache disk took no write.
type stalledLoad struct {
	*node
	origin *s3stub.Server
	want   synth.Content
	file   *os.File
	disk   string
	resume func()
}

func loadWhileTheDiskStalls(t *testing.T, prepare func(*s3stub.Server, ...string) *node) *stalledLoad {
	l := &stalledLoad{origin: newOrigin(t), want: weightsFile(240*MiB, 1)}
	l.origin.Put("m/w.safetensors", l.want)
	// The disk is an image on another filesystem. While that is frozen, the device answers no write.
	outer := mountImage(t, scratch(t)+"/outer", "400M")
	l.disk = mountImage(t, outer+"/image", "320M")
	l.node = prepare(l.origin, "--cache-disk", l.disk+"/cache", "--cache-size", "100%").start()
	frozen := make(chan struct{})
	l.origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		var off int64
		_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d", &off)
		if off >= 24*MiB {
			select {
			case <-frozen:
			case <-r.Context().Done():
			}
		}
		return false
	})
	l.file = l.open("m/w.safetensors")
	check(t, compare(l.file, l.want, 0, 16*MiB))
	time.Sleep(1200 * time.Millisecond) // For the commit, whose journal would hold up every call.
	shell(t, `fsfreeze -f "$1"`, outer)
	l.resume = sync.OnceFunc(func() {
		const thaw = 0xc0045878
		if dir, err := os.Open(outer); err == nil {
			_ = unix.IoctlSetInt(int(dir.Fd()), thaw, 0)
			dir.Close()
		}
	})
	t.Cleanup(l.resume)
	close(frozen)
	// A reader on the heels of the fetch would get pages that cannot be pinned, and some machines reclaim those at random.
	eventually(t, "all has arrived", func() bool { return l.model("m").CachedBytes == l.want.Size })
	check(t, ends(t, "the load", func() error { return compare(l.file, l.want, 40*MiB, l.want.Size-40*MiB) }))
	return l
}

// mustHaveItOnDisk reads the file under a new daemon, and gives how much that had to fetch.
func (l *stalledLoad) mustHaveItOnDisk() (fetched int64) {
	l.t.Helper()
	l.file.Close()
	if l.process != nil {
		l.stop()
	}
	l.origin.Reset()
	l.start().mustRead("m/w.safetensors", l.want)
	l.run("verify")
	if damaged := l.status().Activity.DamagedBytes; damaged > 0 {
		l.t.Errorf("the index vouched for %d bytes that the disk lacked", damaged)
	}
	_, fetched = l.origin.Sent("")
	return fetched
}

func TestALoadDoesNotWaitForItsDisk(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		l := loadWhileTheDiskStalls(t, prepare)
		pull := make(chan int, 1)
		go func() {
			_, _, code := l.try("pull", "m")
			pull <- code
		}()
		time.Sleep(500 * time.Millisecond)
		if m := l.model("m"); len(pull) > 0 || !m.Fetching || m.Tier == api.TierDisk {
			t.Errorf("it is said to be done: %+v", l.model("m"))
		}
		l.resume()
		if code := <-pull; code != 0 {
			t.Errorf("the pull exited with %d", code)
		}
		l.mustHaveFetchedOnce(l.origin.Requests(), l.want.Size)
		if fetched := l.mustHaveItOnDisk(); fetched > 0 {
			t.Errorf("%d bytes were fetched again", fetched)
		}
	})
}

func TestAStopWaitsForTheBlocksThatTheDiskLacks(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		l := loadWhileTheDiskStalls(t, prepare)
		time.AfterFunc(300*time.Millisecond, l.resume)
		if fetched := l.mustHaveItOnDisk(); fetched > 0 {
			t.Errorf("%d bytes were fetched again", fetched)
		}
	})
}

func TestBlocksThatNeverReachedTheDiskAreFetchedAgainAfterACrash(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		l := loadWhileTheDiskStalls(t, prepare)
		time.Sleep(1200 * time.Millisecond) // For a commit.
		check(t, syscall.Kill(l.process.PID(), syscall.SIGKILL))
		l.resume()
		l.kill()
		if fetched := l.mustHaveItOnDisk(); fetched < l.want.Size/2 {
			t.Errorf("only %d bytes were fetched again", fetched)
		}
	})
}

func TestTheKernelCannotDropBlocksThatTheDiskLacks(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		l := loadWhileTheDiskStalls(t, prepare)
		check(t, unix.Fadvise(int(l.file.Fd()), 32*MiB, 0, unix.FADV_DONTNEED))
		l.resume()
		check(t, compare(l.file, l.want, 0, l.want.Size))
		l.awaitWritten("m")
		l.mustHaveFetchedOnce(l.origin.Requests(), l.want.Size)
		eventually(t, "no memory is locked", func() bool { return procField(t, l.process.PID(), "VmLck") == 0 })
	})
}

func TestAModelWhoseWritesTrailCanBeEvicted(t *testing.T) {
	withAndWithoutKeeper(t, func(t *testing.T, prepare func(*s3stub.Server, ...string) *node) {
		l := loadWhileTheDiskStalls(t, prepare)
		l.file.Close()
		time.AfterFunc(200*time.Millisecond, l.resume)
		eventually(t, "it is evicted", func() bool { _, _, code := l.try("evict", "m"); return code == 0 })
		if m, disk := l.model("m"), l.status().Disks[0]; m.Tier != api.TierNone || disk.UsedBytes != 0 {
			t.Errorf("got %+v on %+v", m, disk)
		}
		l.mustRead("m/w.safetensors", l.want)
	})
}

func TestWritesThatKeepFailingEndInAnError(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), weightsFile(64*MiB, 1)
	origin.Put("m/w.safetensors", file)
	n := serve(t, origin, "--read-timeout", "2s")
	f := n.open("m/w.safetensors")
	check(t, unix.Prlimit(n.process.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 16 * MiB, Max: unix.RLIM_INFINITY}, nil))
	rightOrEIO(t, ends(t, "the read", func() error { return compare(f, file, 0, file.Size) }))
	n.fails(1, []string{"pull", "m"}, "file too large", "check the disk")
	if _, sent := origin.Sent(""); sent > 10*file.Size {
		t.Errorf("%d bytes were fetched", sent)
	}

	check(t, unix.Prlimit(n.process.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}, nil))
	eventually(t, "a pull works", func() bool { _, _, code := n.try("pull", "m"); return code == 0 })
	f.Close()
	n.stop()
	n.start().mustRead("m/w.safetensors", file)
}
