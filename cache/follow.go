package cache

// While a load reads a blob, each block is copied into the page cache of the mount. When the disk
// is slower than the wire, the cache lends a staged block to that copy: it frees the slot, and
// recalls the bytes when their turn to be written comes.
//
// Pages that the follower read in count against this process's cgroup, and are pinned meanwhile. Pages
// that a reader asked for count against the reader's, which a pin could run out of memory. So those are
// lent last, and unpinned. If the kernel drops them, the block is lost, and is fetched again.

import (
	"io"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"
)

const (
	// lendPause is how long nothing is lent unpinned after a block was lost.
	lendPause = time.Minute
	// mostPins keeps well below the kernel's limit on a process's mappings.
	mostPins = 16384
)

// Pages are a copy of parts of a blob, in memory that is not the cache's.
type Pages interface {
	// Has reports whether bytes [off, off+n) are there now.
	Has(off, n int64) bool
	// Pin keeps bytes that were there a moment ago until unpin is called. It gives nil if it cannot.
	Pin(off, n int64) (unpin func())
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
	unpins     []func() // Of the blocks that have come back. They are called with no lock held.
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
	isBehind := func(mark int32) bool { return c.ring.backlog.Load() > mark && c.lentBlocks.Load()*c.blockSize < most }
	if c.ring == nil || !isBehind(lendBacklog) {
		return f.unpinReturned()
	}
	own, unpinnable := b.inSlots()
	for _, staged := range slices.Backward(own) { // The newest have the longest wait for the disk.
		if isBehind(lendBacklog) && f.pages.Has(b.extent(staged.index)) && !f.lendPinned(staged) {
			unpinnable = append(unpinnable, staged)
		}
	}
	for _, staged := range slices.Backward(unpinnable) {
		if isBehind(hurryBacklog) && c.mayLend() && f.pages.Has(b.extent(staged.index)) {
			f.lend(staged, nil)
		}
	}
	return f.unpinReturned()
}

// unpinReturned reports whether any block is still lent.
func (f *Follower) unpinReturned() bool {
	f.b.mu.Lock()
	unpins, hasLent := f.unpins, f.lentBlocks > 0
	f.unpins = nil
	f.b.mu.Unlock()
	for _, unpin := range unpins {
		unpin()
	}
	f.b.c.pins.Add(-int64(len(unpins)))
	return hasLent
}

// mayLend reports whether blocks may be lent unpinned.
func (c *Cache) mayLend() bool { return time.Since(c.opened) >= time.Duration(c.lendFrom.Load()) }

// inSlots lists the whole blocks in slots that no batch has taken: those that no reader has asked for, and the others.
func (b *Blob) inSlots() (own, asked []*stagedBlock) {
	b.mu.Lock()
	defer b.mu.Unlock()
	g := b.staging
	if g == nil {
		return nil, nil
	}
	g.inSlots = slices.DeleteFunc(g.inSlots, func(staged *stagedBlock) bool { return staged.slot == nil })
	for _, staged := range g.inSlots {
		switch {
		case staged.flushing:
		case staged.wasAsked:
			asked = append(asked, staged)
		default:
			own = append(own, staged)
		}
	}
	return own, asked
}

func (f *Follower) lendPinned(staged *stagedBlock) (ok bool) {
	c := f.b.c
	if c.pins.Load() >= mostPins {
		return false
	}
	unpin := f.pages.Pin(f.b.extent(staged.index))
	if unpin == nil {
		return false
	}
	if !f.lend(staged, unpin) {
		unpin()
		return false
	}
	c.pins.Add(1)
	return true
}

// lend reports whether the block could still be lent.
func (f *Follower) lend(staged *stagedBlock, unpin func()) bool {
	b := f.b
	b.mu.Lock()
	defer b.mu.Unlock()
	if staged.slot == nil || staged.flushing || unpin != nil && staged.wasAsked {
		return false
	}
	b.emptySlotLocked(staged)
	staged.lender = f
	staged.unpin = unpin
	f.lentBlocks++
	b.c.lentBlocks.Add(1)
	if unpin == nil {
		b.staging.atRisk = append(b.staging.atRisk, staged)
	} else {
		b.staging.pinned = append(b.staging.pinned, staged)
	}
	return true
}

// endLoanLocked is for a lent block that is being unstaged.
func (f *Follower) endLoanLocked(staged *stagedBlock) {
	f.lentBlocks--
	f.b.c.lentBlocks.Add(-1)
	if staged.unpin != nil {
		f.unpins = append(f.unpins, staged.unpin)
	}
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
			"the cache disk is slower than the source, and something is reclaiming memory")
	}
	return false
}

// Close ends the following. Blocks that are still lent to it are lost.
func (f *Follower) Close() {
	defer f.unpinReturned()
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
	for _, staged := range slices.Concat(b.staging.atRisk, b.staging.pinned) {
		if staged.lender == f {
			b.loseLocked(staged)
		}
	}
}
