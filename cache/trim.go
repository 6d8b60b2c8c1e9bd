package cache

import (
	"cmp"
	"slices"
)

// SetWindow says whether the blob is read through a sliding window: it is then
// never sealed, so that Trim can always take its blocks.
func (b *Blob) SetWindow(on bool) {
	b.mu.Lock()
	defer b.unlock()
	if b.window == on {
		return
	}
	b.window = on
	b.markDirtyLocked()
	if b.sealableLocked() {
		b.announceLocked(Completed)
	}
}

// A trimmable is a block that may be punched, as it was when Trim began.
type trimmable struct {
	blob  *Blob
	index int
	block
}

// Trim punches about n bytes out of the blobs, and returns what it freed. It
// takes blocks that a reader has finished first, and unread ones only if unread
// is set; the oldest go first. It spares sealed blobs and held blocks.
func (c *Cache) Trim(ids []ID, n int64, unread bool) (freed int64) {
	var victims []trimmable
	for _, id := range ids {
		if b := c.find(id); b != nil {
			victims = append(victims, b.trimmable(unread)...)
		}
	}
	now := c.clock.Load()
	age := func(v trimmable) uint64 {
		if v.drained {
			return 1<<32 + uint64(now-v.used)
		}
		return uint64(now - v.used)
	}
	slices.SortFunc(victims, func(a, b trimmable) int { return cmp.Compare(age(b), age(a)) })
	for _, v := range victims {
		if freed >= n {
			break
		}
		freed += v.blob.drop(v.index)
	}
	return freed
}

func (b *Blob) trimmable(unread bool) (list []trimmable) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.sealed {
		return nil
	}
	for i, value := range b.blocks.hashed() {
		if value.drained || unread {
			list = append(list, trimmable{b, i, value})
		}
	}
	return list
}

// drop withdraws block i, then punches it, then counts its space as free.
func (b *Blob) drop(i int) (freed int64) {
	if b.open() != nil {
		return 0
	}
	defer b.Close()
	b.punching.Lock()
	defer b.punching.Unlock()
	if !b.beginPunch(i) {
		return 0
	}
	off, _ := b.extent(i)
	err := punch(b.File(), off, b.c.blockSize)

	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	b.endChangeLocked()
	if err != nil {
		const problem = "cannot punch holes in the cache's files, so a model larger than the cache cannot be read"
		b.c.log.Warn(problem+"; put --cache-dir on ext4 or XFS", "cause", err)
		return 0
	}
	b.mu.Lock()
	defer b.unlock()
	b.setLocked(i, absent)
	return b.footprint(i)
}

// beginPunch withdraws block i and begins a change, unless the block must stay.
func (b *Blob) beginPunch(i int) bool {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	b.mu.Lock()
	stays := b.sealed || b.blocks.get(i).state < unchecked || b.heldLocked(i) || b.stagedLocked(i) != nil
	if !stays {
		b.setLocked(i, reserved)
	}
	b.unlock()
	if !stays {
		b.beginChangeLocked()
	}
	return !stays
}

// heldLocked reports whether a hold covers block i.
func (b *Blob) heldLocked(i int) bool {
	for h := range b.holds {
		if lo, hi := h.blocks(); lo <= i && i < hi {
			return true
		}
	}
	return false
}
