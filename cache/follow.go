package cache

// While a load reads a blob, each block is copied into the page cache of the mount. When the disk
// is slower than the wire, the cache lends a staged block to that copy: it frees the slot, and
// recalls the bytes when their turn to be written comes. The kernel may drop the pages meanwhile.
// Then the block is lost, and is fetched again.

import (
	"io"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"
)

// lendPause is how long nothing is lent after a block was lost.
const lendPause = time.Minute

// Pages are a copy of parts of a blob, in memory that is not the cache's.
type Pages interface {
	// Has reports whether bytes [off, off+n) are there now.
	Has(off, n int64) bool
	// ReadAt is called only for bytes that were there a moment ago. It must not wait for a source.
	io.ReaderAt
}

// A Follower is told of a blob's blocks as they land, and copies them into its Pages.
type Follower struct {
	b     *Blob
	pages Pages
	wake  chan<- struct{}

	// The blob's mu guards these.
	landed     []int
	lentBlocks int
}

// Follow adds a follower, which needs one Close. wake gets a value, if it has room for one,
// whenever a block lands, a hold ends, or the file becomes whole.
func (b *Blob) Follow(pages Pages, wake chan<- struct{}) *Follower {
	f := &Follower{b: b, pages: pages, wake: wake}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.followers = append(b.followers, f)
	if b.staging != nil {
		for _, staged := range b.staging.inSlots {
			f.landed = append(f.landed, staged.index)
		}
	}
	return f
}

// tellFollowersLocked says that block i has become readable.
func (b *Blob) tellFollowersLocked(i int) {
	for _, f := range b.followers {
		f.landed = append(f.landed, i)
	}
	b.wakeFollowersLocked()
}

func (b *Blob) wakeFollowersLocked() {
	for _, f := range b.followers {
		select {
		case f.wake <- struct{}{}:
		default:
		}
	}
}

// Landed gives the blocks that have become readable since the last call.
func (f *Follower) Landed() []int {
	f.b.mu.Lock()
	defer f.b.mu.Unlock()
	landed := f.landed
	f.landed = nil
	return landed
}

// Lend frees the slots of blocks that the pages have, if the disk is behind, until the whole
// cache has lent most bytes. It reports whether these pages have any block that the file lacks.
func (f *Follower) Lend(most int64) (hasLent bool) {
	b, c := f.b, f.b.c
	mayGoOn := func() bool {
		return c.ring.backlog.Load() > lendBacklog && c.lentBlocks.Load()*c.blockSize < most && c.mayLend()
	}
	if c.ring != nil && mayGoOn() {
		for _, staged := range slices.Backward(b.inSlots()) { // The newest have the longest wait for the disk.
			if mayGoOn() && f.pages.Has(b.extent(staged.index)) {
				f.lend(staged)
			}
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return f.lentBlocks > 0
}

func (c *Cache) mayLend() bool { return time.Since(c.opened) >= time.Duration(c.lendFrom.Load()) }

// inSlots lists the whole blocks in slots that no batch has taken.
func (b *Blob) inSlots() []*stagedBlock {
	b.mu.Lock()
	defer b.mu.Unlock()
	g := b.staging
	if g == nil {
		return nil
	}
	g.inSlots = slices.DeleteFunc(g.inSlots, func(staged *stagedBlock) bool { return staged.slot == nil })
	return slices.DeleteFunc(slices.Clone(g.inSlots), func(staged *stagedBlock) bool { return staged.flushing })
}

func (f *Follower) lend(staged *stagedBlock) {
	b := f.b
	b.mu.Lock()
	defer b.mu.Unlock()
	if staged.slot == nil || staged.flushing {
		return
	}
	b.emptySlotLocked(staged)
	staged.lender = f
	f.lentBlocks++
	b.c.lentBlocks.Add(1)
	b.staging.lent = append(b.staging.lent, staged)
}

// recall copies a lent block into a buffer of the block size, and checks it. If it cannot, the block is lost.
func (b *Blob) recall(staged *stagedBlock, into []byte) (ok bool) {
	off, n := b.extent(staged.index)
	pages := staged.lender.pages // It was set before the block was seen to be lent, and never changes.
	if pages.Has(off, n) {
		got, _ := pages.ReadAt(into[:n], off)
		if int64(got) == n && nonZero(xxhash.Sum64(into[:n])) == staged.sum {
			return true
		}
	}

	b.mu.Lock()
	isLost := b.stagedLocked(staged.index) == staged
	b.loseLocked(staged)
	b.unlock()
	if isLost && b.c.mayLend() {
		b.c.lendFrom.Store(int64(time.Since(b.c.opened) + lendPause))
		b.c.log.Warn("the kernel dropped pages before the disk had them, so they will be fetched again; " +
			"the cache disk is slower than the source, and memory is short")
	}
	return false
}

// Close ends the following. Blocks that are still lent to it are lost.
func (f *Follower) Close() {
	b := f.b
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	b.closeDirectLocked()
	b.mu.Lock()
	defer b.unlock()
	b.followers = slices.DeleteFunc(b.followers, func(other *Follower) bool { return other == f })
	if len(b.followers) == 0 {
		b.dropRecentBeforeLocked(time.Now())
	}
	if f.lentBlocks == 0 {
		return
	}
	for _, staged := range b.staging.lent {
		if staged.lender == f {
			b.loseLocked(staged)
		}
	}
}
