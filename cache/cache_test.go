package cache

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/sim/synth"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func open(dir string, blockSize, room int64) *Cache {
	c := must(Open(dir, Options{BlockSize: blockSize, Limit: func(int64) int64 { return 1 << 30 }, Log: slog.New(slog.DiscardHandler)}))
	if room > 0 {
		c.limit -= c.Usage().Free - room
	}
	return c
}

// fill writes the first n bytes of blocks [lo, hi).
func fill(b *Blob, want synth.Content, lo, hi int, n int64) error {
	w, err := b.Fill(lo, hi, false)
	if err != nil {
		return err
	}
	defer w.Close()
	off, all := w.Remaining()
	_, err = io.Copy(w, io.NewSectionReader(want, off, min(n, all)))
	return err
}

// Whatever happens to a blob, its file or the daemon, a filled hold has true bytes.
func TestAFilledHoldIsNeverWrong(t *testing.T) {
	const block, size, blocks = 4, 39, 10
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			rng, want, id := rand.New(rand.NewPCG(seed, 0)), synth.Noise(size, seed), NewID("s", "k", "v", size)
			c := open(t.TempDir(), block, 0)
			b := must(c.Blob(id, size))
			served := 0
			for range 400 {
				switch lo := rng.IntN(blocks); rng.IntN(24) {
				case 0: // A crash: only what is on disk now carries over.
					dir := filepath.Join(t.TempDir(), "copy")
					c.committing.Lock()
					if err := os.CopyFS(dir, os.DirFS(c.dir)); err != nil {
						t.Fatal(err)
					}
					c.committing.Unlock()
					b.Close()
					c.Close()
					c = open(dir, block, 0)
					if rng.IntN(2) == 0 { // Power failed, and took data with it.
						_ = os.WriteFile(c.home.path(id), make([]byte, size), 0o600)
					}
					b = must(c.Blob(id, size))
				case 1:
					_ = c.Commit()
				case 2:
					_ = os.Truncate(c.home.path(id), rng.Int64N(size))
				case 3:
					c.Trim([]ID{id}, rng.Int64N(size), true)
				case 4:
					b.Close()
					_ = c.Remove(id)
					b = must(c.Blob(id, size))
				default:
					if lo, hi, checkable := b.Gap(lo, blocks, 1+rng.IntN(4)); checkable {
						b.Check(lo)
					} else if err := fill(b, want, lo, hi, rng.Int64N(20)); lo < hi && err != nil && !errors.Is(err, errDamaged) {
						t.Fatal(err)
					}
				}
				off := rng.Int64N(size)
				got := make([]byte, 1+rng.Int64N(min(9, size-off)))
				hold := b.Hold(off, int64(len(got)))
				_, _ = b.File().ReadAt(got, off)
				if hold.Ready() && hold.Intact(nil) {
					if served++; !want.Matches(got, off) {
						t.Fatalf("%d bytes at %d are %x", len(got), off, got)
					}
				}
				hold.Release()
			}
			b.Close()
			if err := c.Remove(id); err != nil || c.used != 0 || c.home.unwritten.Load() != 0 || served < 40 {
				t.Errorf("%v; %d bytes used, %d unwritten, %d reads served", err, c.used, c.home.unwritten.Load(), served)
			}
			c.Close()
		})
	}
}

func TestSpaceIsReservedAndTrimmed(t *testing.T) {
	const block = 4096
	c, want := open(t.TempDir(), block, 4*block), synth.Noise(8*block, 1)
	defer c.Close()
	b := must(c.Blob("a", want.Size))
	defer b.Close()
	w := must(b.Fill(0, 3, false))
	if full, ok := errors.AsType[*FullError](fill(b, want, 3, 6, want.Size)); !ok || full.Short != 2*block {
		t.Errorf("got %v", full)
	}
	w.Close()
	if err := fill(b, want, 0, 4, want.Size); err != nil {
		t.Fatal(err)
	}
	b.Hold(0, 2*block).Release()
	held := b.Hold(block, 1)
	if freed := c.Trim([]ID{"a"}, want.Size, false); freed != block {
		t.Errorf("freed %d; want only the block that was read and is not held", freed)
	}
	held.Release()
	if lo, hi, _ := b.Gap(0, 8, 8); lo != 0 || hi != 1 || allocated(must(b.File().Stat())) != 3*block {
		t.Errorf("the first gap is [%d, %d), and the file takes %d", lo, hi, allocated(must(b.File().Stat())))
	}
}

func TestWhatMayBeMappedIsNeverPunched(t *testing.T) {
	const block = 4096
	dir, want, id := t.TempDir(), synth.Noise(2*block, 1), NewID("s", "k", "v", 2*block)
	c := open(dir, block, 0)
	b := must(c.Blob(id, want.Size))
	_ = fill(b, want, 0, 1, block)
	_ = c.Commit()
	halfIndex := must(os.ReadFile(dir + "/" + indexFile))
	_ = fill(b, want, 1, 2, block)
	if b.SetWindow(true); b.Seal() {
		t.Error("a window was sealed")
	}
	if b.SetWindow(false); !b.Seal() {
		t.Fatal("a complete blob was not sealed")
	}
	f := must(os.Open(c.home.path(id)))
	mapping := must(unix.Mmap(int(f.Fd()), 0, int(want.Size), unix.PROT_READ, unix.MAP_SHARED))
	f.Close()
	b.Close()
	if freed, err := c.Trim([]ID{id}, want.Size, true), c.Remove(id); freed > 0 || !errors.Is(err, ErrInUse) {
		t.Errorf("freed %d, and Remove gave %v", freed, err)
	}

	// The daemon dies before the index learns of the second block.
	c.Close()
	_ = os.WriteFile(dir+"/"+indexFile, halfIndex, 0o600)
	c = open(dir, block, 0)
	defer c.Close()
	if c.Trim([]ID{id}, want.Size, true); !want.Matches(mapping, 0) {
		t.Error("the mapping lost its bytes")
	}
	if err := errors.Join(unix.Munmap(mapping), c.Remove(id)); err != nil {
		t.Error(err)
	}
}

func TestOnlyItsOwnFilesAreDeleted(t *testing.T) {
	dir := t.TempDir()
	open(dir, 0, 0).Close()
	orphan := filepath.Join(dir, blobDir, string(NewID("s", "k", "v", 1))+blobSuffix)
	theirs := filepath.Join(dir, blobDir, "notes.blob")
	for _, path := range []string{orphan, theirs} {
		_ = os.WriteFile(path, []byte("x"), 0o600)
	}
	open(dir, 0, 0).Close()
	if left, _ := filepath.Glob(dir + "/blobs/*"); len(left) != 1 || left[0] != theirs {
		t.Errorf("left %q", left)
	}
}

// A record is refused, or means a blob of which nothing is readable until it is checked.
func FuzzRecord(f *testing.F) {
	c := &Cache{blockSize: 4, dirty: map[ID]bool{}}
	b := c.newBlob("id", 10, c.home)
	b.vouchLocked(1, 7)
	f.Add(b.encodeLocked())
	f.Fuzz(func(t *testing.T, record []byte) {
		b := c.decode("id", record, c.home)
		if b == nil {
			return
		}
		again := c.decode("id", b.encodeLocked(), c.home)
		if b.readable > 0 || b.cachedBytes > b.size || again.cachedBytes != b.cachedBytes {
			t.Errorf("got %+v", b)
		}
	})
}

func TestTheFolderIsPrivateOrRefused(t *testing.T) {
	for _, c := range []struct {
		mode, want os.FileMode // 0 is a refusal.
		holds      string
	}{{0o755, 0o700, ""}, {0o777, 0o700, "lost+found"}, {0o755, 0o755, "photos"}, {0o777, 0, "photos"}} {
		dir := t.TempDir()
		_ = errors.Join(os.Mkdir(filepath.Join(dir, c.holds), 0o700), os.Chmod(dir, c.mode))
		var got os.FileMode
		if lock, err := claimFolder(dir, "--cache-dir"); err == nil {
			got = must(os.Stat(dir)).Mode().Perm()
			lock.Close()
		}
		if got != c.want {
			t.Errorf("%+v became %v", c, got)
		}
	}
}

func TestWhatWasNeverSyncedIsNeverBelieved(t *testing.T) {
	const block, size = 8192, 4 * 8192
	dir, want := t.TempDir(), synth.Noise(size, 1)
	id, c := NewID("s", "k", "v", size), open(dir, block, 0)
	close(c.stop)
	<-c.stopped
	b := must(c.Blob(id, size))
	if err := errors.Join(fill(b, want, 0, 4, size), c.commit(false), c.index.Close(), c.home.lock.Close()); err != nil {
		t.Fatal(err)
	}
	if record := b.encodeLocked(); c.decode(id, record, c.home).stamp != (stamp{}) {
		t.Error("the index believes a file that was not synced")
	}
	_ = punch(b.File(), block, block) // As a power cut leaves it.
	c = open(dir, block, 0)
	defer c.Close()
	if info := c.Info(id); info.Complete || info.CachedBytes != size-block || !info.Sealed {
		t.Errorf("got %+v", info)
	}
}
