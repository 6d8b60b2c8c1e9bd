package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/sim/synth"
)

const directBlock = 2 * page

func openDirect(t *testing.T, dir string) *Cache {
	t.Helper()
	opts := Options{BlockSize: directBlock, Direct: true, Limit: func(int64) int64 { return 1 << 30 }, Log: slog.New(slog.DiscardHandler)}
	c := must(Open(dir, opts))
	if !c.home.isDirect() {
		t.Fatalf("the tests need a TMPDIR on a disk: %s", c.home.noDirect)
	}
	return c
}

// stall keeps a cache's direct writes from starting until resume is called.
func stall(c *Cache) (resume func()) {
	for range writesAtOnce {
		c.home.writes <- struct{}{}
	}
	return sync.OnceFunc(func() {
		for range writesAtOnce {
			<-c.home.writes
		}
	})
}

// stageBlocks writes the first n bytes of blocks [lo, hi) as a fetch does.
func stageBlocks(ctx context.Context, b *Blob, want synth.Content, lo, hi int, n int64, background bool) error {
	w, err := b.Fill(lo, hi, false)
	if err != nil {
		return err
	}
	defer w.Close()
	w.Direct = true
	w.Background = background
	for off, left := w.Remaining(); min(n, left) > 0; off, left = w.Remaining() {
		buf, err := w.Buffer(ctx)
		if err != nil {
			return err
		}
		if buf == nil {
			buf = make([]byte, directBlock)
		}
		buf = buf[:min(n, left, 3000, int64(len(buf)))]
		_, _ = want.ReadAt(buf, off)
		if _, err := w.Write(buf); err != nil {
			return err
		}
		n -= int64(len(buf))
	}
	return nil
}

func mustStage(t *testing.T, b *Blob, want synth.Content, lo, hi int) {
	t.Helper()
	if err := stageBlocks(t.Context(), b, want, lo, hi, want.Size, false); err != nil {
		t.Fatal(err)
	}
}

// fakePages have whatever a blob should, until some are dropped or spoiled.
type fakePages struct {
	want synth.Content

	mu               sync.Mutex
	dropped, spoiled bool
	pins             int
}

func (p *fakePages) set(dropped, spoiled bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropped, p.spoiled = dropped, spoiled
}

func (p *fakePages) Has(int64, int64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return !p.dropped
}

func (p *fakePages) Pin(int64, int64) (unpin func()) {
	count := func(change int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.pins += change
	}
	count(1)
	return func() { count(-1) }
}

func (p *fakePages) ReadAt(buf []byte, off int64) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	n, err := p.want.ReadAt(buf, off)
	if p.spoiled {
		buf[n/2]++
	}
	return n, err
}

// readHeld reads a span in one of the four ways that there are. It gives nil if the cache does not vouch for it.
func readHeld(b *Blob, off, n int64, way int) []byte {
	hold := b.Hold(off, n)
	defer hold.Release()
	if !hold.Ready() {
		return nil
	}
	got := make([]byte, n)
	var err error
	switch way {
	case 0:
		_, err = hold.ReadAt(got, off)
	case 1:
		var copied bytes.Buffer
		err = hold.Copy(context.Background(), &copied)
		got = copied.Bytes()
	default:
		err = readPieces(hold, got, way == 2)
	}
	if !hold.Intact(err) || err != nil {
		return nil
	}
	return got
}

// readPieces reads as another process would, from the two files.
func readPieces(hold *Hold, into []byte, direct bool) error {
	pieces, err := hold.Pieces(context.Background(), direct)
	at := 0
	for _, piece := range pieces {
		file, off := hold.b.File(), hold.off+int64(at)
		if piece.Bytes != nil {
			file, off = hold.b.c.Memory(), piece.Offset
		}
		if _, err := file.ReadAt(into[at:][:piece.Size], off); err != nil {
			return err
		}
		at += piece.Size
	}
	return err
}

func expectIdle(t *testing.T, c *Cache) {
	t.Helper()
	c.tasks.Wait()
	r := c.ring
	var taken uint32
	for i := range r.taken {
		taken |= r.taken[i].Load()
	}
	if taken != 0 || r.staging.Load() != 0 || r.backlog.Load() != 0 || c.lentBlocks.Load()+c.pins.Load() != 0 || c.home.unwritten.Load() != 0 {
		t.Errorf("slots %b are taken, %d staging, %d in the backlog, %d blocks lent, %d bytes unwritten",
			taken, r.staging.Load(), r.backlog.Load(), c.lentBlocks.Load(), c.home.unwritten.Load())
	}
}

// A directWorld is one blob of a cache, and a follower of it.
type directWorld struct {
	c        *Cache
	b        *Blob
	pages    *fakePages
	follower *Follower
	resume   func()
}

func (w *directWorld) openBlob(id ID) {
	w.b = must(w.c.Blob(id, w.pages.want.Size))
	w.follower = w.b.Follow(w.pages, nil)
}

func (w *directWorld) closeBlob() {
	w.follower.Close()
	w.b.Close()
}

// Wherever a block is on its way to the file, and whatever befalls it there, a filled hold has true bytes.
func TestAStagedBlockIsNeverWrong(t *testing.T) {
	const blocks = 80
	const size = blocks*directBlock - 100
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			rng, want, id := rand.New(rand.NewPCG(seed, 0)), synth.Noise(size, seed), NewID("s", "k", "v", size)
			w := &directWorld{c: openDirect(t, t.TempDir()), pages: &fakePages{want: want}}
			w.resume = stall(w.c)
			w.openBlob(id)
			served, everLent := 0, false
			for range 600 {
				switch lo := rng.IntN(blocks); rng.IntN(120) {
				case 0: // A crash: only what is on disk now carries over.
					dir := filepath.Join(t.TempDir(), "copy")
					_ = w.c.Commit()
					w.c.committing.Lock()
					if err := os.CopyFS(dir, os.DirFS(w.c.dir)); err != nil {
						t.Fatal(err)
					}
					w.c.committing.Unlock()
					w.resume()
					w.closeBlob()
					w.c.Close()
					w.c = openDirect(t, dir)
					w.resume = stall(w.c)
					w.openBlob(id)
				case 1, 2:
					w.resume()
				case 3, 4, 5, 6:
					w.resume()
					w.resume = stall(w.c)
				case 7, 8:
					w.b.writing.Lock() // A cut in the instant before the file's last byte is written cannot be seen.
					_ = os.Truncate(w.c.home.path(id), rng.Int64N(size))
					w.b.writing.Unlock()
				case 9, 10:
					w.c.Trim([]ID{id}, rng.Int64N(size), true)
				case 11, 12:
					w.closeBlob()
					_ = w.c.Remove(id)
					w.openBlob(id)
				case 13, 14:
					w.b.Discard()
				case 15, 16, 17, 18:
					w.pages.set(rng.IntN(4) == 0, rng.IntN(4) == 0)
					w.c.lendFrom.Store(0)
				default:
					lo, hi, checkable := w.b.Gap(lo, blocks, 1+rng.IntN(6))
					ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond) // The backlog may be full.
					if checkable {
						w.b.Check(lo)
					} else if lo < hi {
						_ = stageBlocks(ctx, w.b, want, lo, hi, rng.Int64N(8*directBlock), false)
					}
					cancel()
					everLent = w.follower.Lend(size) || everLent
				}
				off := rng.Int64N(size)
				if got := readHeld(w.b, off, 1+rng.Int64N(min(2*directBlock, size-off)), rng.IntN(4)); got != nil {
					if served++; !want.Matches(got, off) {
						t.Fatalf("%d bytes at %d are wrong", len(got), off)
					}
				}
			}
			w.resume()
			w.closeBlob()
			if err := w.c.Remove(id); err != nil || w.c.used != 0 || served < 100 || !everLent {
				t.Errorf("%v; %d bytes used, %d reads served, lent: %v", err, w.c.used, served, everLent)
			}
			expectIdle(t, w.c)
			w.c.Close()
		})
	}
}

// directRig gives a blob of so many blocks, and a little more, whose disk is stalled.
func directRig(t *testing.T, blocks int) (c *Cache, b *Blob, want synth.Content, resume func()) {
	c = openDirect(t, t.TempDir())
	want = synth.Noise(int64(blocks)*directBlock-100, 1)
	b = must(c.Blob(NewID("s", "k", "v", want.Size), want.Size))
	resume = stall(c)
	t.Cleanup(func() {
		resume()
		b.Close()
		expectIdle(t, c)
		c.Close()
	})
	return c, b, want, resume
}

func expectOnDisk(t *testing.T, b *Blob, want synth.Content) {
	t.Helper()
	if err := b.Flush(t.Context()); err != nil || !b.Seal() {
		t.Fatalf("%v; %+v", err, b.Info())
	}
	if got := must(io.ReadAll(io.NewSectionReader(b.File(), 0, want.Size+1))); int64(len(got)) != want.Size || !want.Matches(got, 0) {
		t.Error("the file is wrong")
	}
}

func TestNothingVouchesForTheFileBeforeItsWrite(t *testing.T) {
	c, b, want, resume := directRig(t, 4)
	events := c.Watch()
	sums := must(b.Sums())
	mustStage(t, b, want, 0, 4)
	if got := readHeld(b, 0, want.Size, 0); got == nil || !want.Matches(got, 0) {
		t.Error("the bytes cannot be read from memory")
	}
	record, _ := b.takeRecord(false)
	shared := must(io.ReadAll(io.NewSectionReader(sums, 0, 32)))
	if !bytes.Equal(record[recordHead:], make([]byte, 32)) || !bytes.Equal(shared, make([]byte, 32)) {
		t.Errorf("the index has %x, and the shared sums %x", record[recordHead:], shared)
	}
	if b.Seal() || len(events) > 0 || c.Trim([]ID{b.id}, want.Size, true) > 0 || len(b.Scrub(0, 4)) > 0 {
		t.Error("it was sealed, announced, trimmed or condemned")
	}

	resume()
	if err := b.Flush(t.Context()); err != nil {
		t.Fatal(err)
	}
	if resident := must(c.Resident(b.id, 0, want.Size)); resident > directBlock {
		t.Errorf("%d bytes are in the page cache", resident)
	}
	expectOnDisk(t, b, want)
	if len(c.TakeEvents(Completed)) != 1 || bytes.Contains(must(io.ReadAll(io.NewSectionReader(sums, 0, 32))), make([]byte, 8)) {
		t.Error("the file was not announced, or its sums not shared")
	}
}

func TestAFailedWriteLeavesNoHoleToServe(t *testing.T) {
	c, b, want, resume := directRig(t, 4)
	mustStage(t, b, want, 0, 4)
	hold := b.Hold(0, want.Size)
	defer hold.Release()
	fd := int(b.File().Fd())
	saved := must(unix.Dup(fd))
	defer unix.Close(saved)
	unwritable := must(unix.MemfdCreate("full", unix.MFD_ALLOW_SEALING))
	defer unix.Close(unwritable)
	_ = unix.Ftruncate(unwritable, want.Size)
	must(unix.FcntlInt(uintptr(unwritable), unix.F_ADD_SEALS, unix.F_SEAL_WRITE))
	_ = unix.Dup2(unwritable, fd)
	b.fileMu.Lock()
	b.restampLocked()
	b.closeDirectLocked()
	b.fileMu.Unlock()

	resume()
	if err := b.Flush(t.Context()); !errors.Is(err, unix.EPERM) {
		t.Errorf("Flush gave %v", err)
	}
	if _, err := hold.ReadAt(make([]byte, 10), 0); err == nil || hold.Intact(err) {
		t.Errorf("a hold from before the failure still reads, with error %v", err)
	}
	if info := b.Info(); info.CachedBytes != 0 || info.Epoch != 0 || c.Damaged() != 0 {
		t.Errorf("%+v, and %d bytes damaged; nothing wrong was ever read", info, c.Damaged())
	}

	_ = unix.Dup2(saved, fd)
	mustStage(t, b, want, 0, 4)
	expectOnDisk(t, b, want)
}

func TestAFollowedLoadOutrunsItsDisk(t *testing.T) {
	const blocks = 2 * ringSlots
	c, b, want, resume := directRig(t, blocks)
	follower := b.Follow(&fakePages{want: want}, nil)
	defer follower.Close()
	for i := range blocks {
		mustStage(t, b, want, i, i+1)
		follower.Lend(want.Size)
	}
	if landed := follower.Landed(); len(landed) != blocks || c.ring.backlog.Load() > lendBacklog {
		t.Errorf("%d blocks landed, and %d have slots", len(landed), c.ring.backlog.Load())
	}
	if got := readHeld(b, 0, want.Size, 0); got == nil || !want.Matches(got, 0) {
		t.Error("lent bytes cannot be read")
	}
	resume()
	expectOnDisk(t, b, want)
	if follower.Lend(want.Size) {
		t.Error("blocks are still lent")
	}
}

func TestPagesThatAReaderAskedForAreLentLastAndNeverPinned(t *testing.T) {
	const own, asked = 4, fullBacklog - 4
	c, b, want, resume := directRig(t, own+asked)
	pages := &fakePages{want: want}
	follower := b.Follow(pages, nil)
	defer follower.Close()
	mustStage(t, b, want, 0, own+asked)
	for i := range int64(asked) {
		readHeld(b, (own+i)*directBlock, 10, 2)
	}
	follower.Lend(want.Size)
	if pages.pins != own || c.ring.backlog.Load() != hurryBacklog {
		t.Errorf("%d blocks are pinned, and %d have slots", pages.pins, c.ring.backlog.Load())
	}
	resume()
	expectOnDisk(t, b, want)
	if follower.Lend(want.Size); pages.pins != 0 {
		t.Errorf("%d pins are left", pages.pins)
	}
}

func TestALostLoanIsWithdrawnAndStopsTheLending(t *testing.T) {
	for _, fate := range []string{"dropped", "spoiled", "closed"} {
		t.Run(fate, func(t *testing.T) {
			const blocks = lendBacklog + 10
			c, b, want, resume := directRig(t, blocks)
			pages := &fakePages{want: want}
			follower := b.Follow(pages, nil)
			defer follower.Close()
			mustStage(t, b, want, 0, blocks)
			follower.Lend(6 * directBlock)
			pages.set(fate == "dropped", fate == "spoiled")
			if fate == "closed" {
				follower.Close()
			}
			resume()
			if err := b.Flush(t.Context()); err != nil {
				t.Fatal(err)
			}
			if lo, hi, _ := b.Gap(0, blocks, blocks); lo != blocks-6 || hi != blocks || c.mayLend() != (fate == "closed") {
				t.Fatalf("the gap is [%d, %d); lending goes on: %v", lo, hi, c.mayLend())
			}
			mustStage(t, b, want, blocks-6, blocks)
			expectOnDisk(t, b, want)
		})
	}
}

func TestAPullWaitsForTheDiskAndLeavesRoomForLoads(t *testing.T) {
	c, b, want, _ := directRig(t, 100)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if err := stageBlocks(ctx, b, want, 0, 60, want.Size, true); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the pull gave %v", err)
	}
	if backlog := c.ring.backlog.Load(); backlog != pullBacklog {
		t.Errorf("the backlog is %d", backlog)
	}
	mustStage(t, b, want, 60, 70)
}

func TestALoadWithNoFollowerWritesThroughThePageCacheWhenTheDiskIsBehind(t *testing.T) {
	const blocks = 2 * ringSlots
	c, b, want, resume := directRig(t, blocks)
	other := must(c.Blob("other", want.Size))
	defer other.Close()
	mustStage(t, other, want, 0, 1)
	other.mu.Lock()
	other.staging.pace.paged = time.Hour // Or a flusher that starts late would hurry too, and shorten the backlog.
	other.mu.Unlock()
	mustStage(t, other, want, 1, hurryBacklog)
	mustStage(t, b, want, 0, 1)
	if err := b.Flush(t.Context()); err != nil || !b.blocks.get(0).paged {
		t.Errorf("%v; %+v", err, b.blocks.get(0))
	}
	resume()
	mustStage(t, b, want, 1, blocks)
	expectOnDisk(t, b, want)
}

func TestABrokenFetchKeepsTheBytesThatAReaderWasToldOf(t *testing.T) {
	_, b, want, _ := directRig(t, 2)
	hold := b.Hold(10, 100)
	defer hold.Release()
	if err := stageBlocks(t.Context(), b, want, 0, 2, 500, false); err != nil {
		t.Fatal(err)
	}
	got := make([]byte, 100)
	if _, err := hold.ReadAt(got, 10); err != nil || !hold.Intact(err) || !want.Matches(got, 10) {
		t.Errorf("%v: %x", err, got)
	}
}

func TestSettleWaitsForTheFile(t *testing.T) {
	_, b, want, resume := directRig(t, 2)
	mustStage(t, b, want, 0, 2)
	hold := b.Hold(0, want.Size)
	defer hold.Release()
	time.AfterFunc(20*time.Millisecond, resume)
	got := make([]byte, want.Size)
	err := hold.Settle(t.Context())
	if _, _ = b.File().ReadAt(got, 0); err != nil || !want.Matches(got, 0) {
		t.Errorf("%v; the file does not have the bytes", err)
	}
}

func TestAnIdleRingGivesItsMemoryBack(t *testing.T) {
	c, b, want, _ := directRig(t, 8)
	mustStage(t, b, want, 0, 2)
	used := c.ring.take()
	clear(used.bytes)
	used.release()
	for range idleTurns {
		c.ring.age()
	}
	if got := readHeld(b, 0, 2*directBlock, 0); !want.Matches(got, 0) || allocated(must(c.Memory().Stat())) != 2*directBlock {
		t.Errorf("the ring takes %d bytes for two blocks", allocated(must(c.Memory().Stat())))
	}
}

// slowPages let many recalls overlap.
type slowPages struct{ *fakePages }

func (p slowPages) ReadAt(buf []byte, off int64) (int, error) {
	time.Sleep(5 * time.Millisecond)
	return p.fakePages.ReadAt(buf, off)
}

func TestReadersOfLentBlocksCannotTakeTheWholeRing(t *testing.T) {
	const readers, blocks = 2 * ringSlots, 2*ringSlots + 2*fullBacklog
	_, b, want, resume := directRig(t, blocks)
	follower := b.Follow(slowPages{&fakePages{want: want}}, nil)
	defer follower.Close()
	for i := range blocks {
		mustStage(t, b, want, i, i+1)
		follower.Lend(want.Size)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	var reading sync.WaitGroup
	for i := range int64(readers) {
		reading.Go(func() {
			hold := b.Hold((fullBacklog+i)*directBlock+page, directBlock) // It has two pieces.
			defer hold.Release()
			if _, err := hold.Pieces(ctx, true); err != nil {
				t.Error(err)
			}
		})
	}
	reading.Wait()
	resume()
}

func TestTheFlusherOfAForgottenBlobLeavesItsSuccessorAlone(t *testing.T) {
	c := must(Open(t.TempDir(), Options{
		BlockSize: directBlock, Direct: true, Disks: []string{t.TempDir(), t.TempDir()},
		Limit: func(int64) int64 { return 1 << 30 }, Log: slog.New(slog.DiscardHandler),
	}))
	defer c.Close()
	want := synth.Noise(2*directBlock, 1)
	id := NewID("s", "k", "v", want.Size)
	b := must(c.Blob(id, want.Size))
	b.Close()
	c.setAside(b.disk.Load(), errGone)
	<-c.DiskLost()
	successor := must(c.Blob(id, want.Size))
	defer successor.Close()
	b.isUncutSince(0) // As before the write of a file's last block.
	if !os.SameFile(must(os.Stat(successor.path())), must(successor.File().Stat())) {
		t.Error("its file was replaced")
	}
}
