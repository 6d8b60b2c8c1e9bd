package cache

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/sim/synth"
)

// The index and the blobs' files are named by IDs, so those of the first release must not change.
func TestIDsAreThoseOfTheFirstRelease(t *testing.T) {
	if id := NewID("s3://b/é", "a \"b\"\n", "v1", 12); id != "c280fa17b82a6200a6f37e4f5dec3dd0" {
		t.Errorf("got %s", id)
	}
}

// A hang here is the failure. A lease of another's stands in for a disk: it makes an open wait.
func TestAFileThatIsStuckHoldsUpNoOther(t *testing.T) {
	const block = 4096
	c, want := open(t.TempDir(), block, 0), synth.Noise(block, 1)
	defer c.Close()
	stuck := must(c.Blob("stuck", block))
	if err := errors.Join(fill(stuck, want, 0, 1, block), c.Commit()); err != nil {
		t.Fatal(err)
	}
	stuck.Close()
	lease := must(os.Open(c.home.path("stuck")))
	defer lease.Close()
	must(unix.FcntlInt(lease.Fd(), unix.F_SETLEASE, unix.F_WRLCK))
	var opening sync.WaitGroup
	opening.Go(func() { must(c.Blob("stuck", block)).Close() })
	for must(unix.FcntlInt(lease.Fd(), unix.F_GETLEASE, 0)) == unix.F_WRLCK {
		runtime.Gosched()
	}

	other := must(c.Blob("other", block))
	err := fill(other, want, 0, 1, block)
	other.Close()
	stuck.Gap(0, 1, 1)
	if err := errors.Join(err, c.Commit(), c.Remove("other")); err != nil || !c.Info("stuck").Complete || c.Usage().Used == 0 {
		t.Errorf("got %v, and %+v", err, c.Info("stuck"))
	}
	if c.Info("stuck").Open {
		t.Error("the others waited until the open had ended")
	}
	lease.Close()
	opening.Wait()
}

func TestMemoryAndTheIndexFollowWhatIsCached(t *testing.T) {
	const block, size = 1 << 20, 1 << 40
	heap := func() uint64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return stats.HeapAlloc
	}
	dir, want, before := t.TempDir(), synth.Noise(size, 1), heap()
	c := open(dir, block, 0)
	for i := range 12 {
		b := must(c.Blob(NewID("s", fmt.Sprint(i), "v", size), size))
		sums := must(b.Sums())
		if err := errors.Join(fill(b, want, 0, 1, block), fill(b, want, size/block-1, size/block, block)); err != nil {
			t.Fatal(err)
		}
		if info := must(sums.Stat()); allocated(info) > 64<<10 || info.Size() != 8*size/block {
			t.Errorf("the shared hashes take %d bytes of %d", allocated(info), info.Size())
		}
		b.Close()
	}
	c.Close()
	c = open(dir, block, 0)
	defer c.Close()
	if grown, index := int64(heap()-before), must(os.Stat(dir+"/"+indexFile)).Size(); grown > 8<<20 || index > 1<<20 {
		t.Errorf("24 blocks take %d bytes of memory, and %d of the index", grown, index)
	}
	b := must(c.Blob(NewID("s", "0", "v", size), size))
	defer b.Close()
	if b.Check(0) || b.Check(size/block-1) || b.Sum(size/block-1) == 0 || b.Info().CachedBytes != 2*block {
		t.Errorf("after a restart the blob is %+v", b.Info())
	}
}

// NFSv4 refuses every lease. Here an open descriptor has the same effect.
func TestWhereLeasesMeanNothingAFileIsStillRemoved(t *testing.T) {
	c, want := open(t.TempDir(), 4096, 0), synth.Noise(4096, 1)
	defer c.Close()
	b := must(c.Blob("a", want.Size))
	if err := fill(b, want, 0, 1, want.Size); err != nil || !b.Seal() {
		t.Fatal(err)
	}
	b.Close()
	defer must(os.Open(c.home.path("a"))).Close()
	c.home.hasLeases = !isNetwork(unix.EXT4_SUPER_MAGIC)
	if !errors.Is(c.Remove("a"), ErrInUse) {
		t.Error("a local file was removed while it was open")
	}
	c.home.hasLeases = !isNetwork(unix.NFS_SUPER_MAGIC)
	if err := c.Remove("a"); err != nil {
		t.Error(err)
	}
}

// Behind a keeper the kernel may still have what was read, and nothing has checked that.
func TestBlocksThatACrashLostBeginANewEpoch(t *testing.T) {
	const size = 16
	for name, committed := range map[string]int{"all of a file": 0, "a part": 1} {
		c := open(t.TempDir(), 4, 0)
		id, want := NewID("s", "k", "v", size), synth.Noise(size, 1)
		b := must(c.Blob(id, size))
		crashed := filepath.Join(t.TempDir(), "copy")
		err := errors.Join(fill(b, want, 0, committed, size), c.Commit())
		c.committing.Lock()
		err = errors.Join(err, fill(b, want, committed, 3, size), os.CopyFS(crashed, os.DirFS(c.dir)))
		c.committing.Unlock()
		before := b.Info().Epoch
		b.Close()

		next := open(crashed, 4, 0)
		if next.Info(id).Epoch == before {
			t.Errorf("%s: the epoch is still %d", name, before)
		}
		if err := errors.Join(err, c.Close(), next.Close()); err != nil {
			t.Fatal(err)
		}
	}
}
