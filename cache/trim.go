package cache

import (
	"cmp"
	"slices"
)

// SetWindow says whether the blob is read through a sliding window: it is then
// never sealed, so that Trim can always take its blocks.
func (b *Blob) SetWindow(on bool) {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	if b.window != on {
		b.window, b.c.dirty[b.id] = on, true
		if b.sealable() {
			b.c.announce(Completed, b.id)
		}
	}
}

// Trim punches about n bytes out of the blobs, and returns what it freed. It
// takes blocks that a reader has finished first, and unread ones only if unread
// is set; the oldest go first. It spares sealed blobs and held blocks.
func (c *Cache) Trim(ids []ID, n int64, unread bool) (freed int64) {
	type victim struct {
		b *Blob
		i int
		block
	}
	var victims []victim
	c.mu.Lock()
	for _, id := range ids {
		if b := c.blobs[id]; b != nil && !b.sealed {
			for i, blk := range b.blocks {
				if blk.state >= unchecked && (blk.drained || unread) {
					victims = append(victims, victim{b, i, blk})
				}
			}
		}
	}
	now := c.clock
	c.mu.Unlock()
	age := func(v victim) uint64 {
		if v.drained {
			return 1<<32 + uint64(now-v.used)
		}
		return uint64(now - v.used)
	}
	slices.SortFunc(victims, func(a, b victim) int { return cmp.Compare(age(b), age(a)) })
	for _, v := range victims {
		if freed >= n {
			break
		}
		freed += v.b.drop(v.i)
	}
	return freed
}

// drop withdraws block i, then punches it, then counts its space as free.
func (b *Blob) drop(i int) (freed int64) {
	c := b.c
	open, err := c.Blob(b.id, b.size)
	if err != nil {
		return 0
	}
	defer open.Close()
	b.punching.Lock()
	defer b.punching.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if open != b || b.sealed || b.blocks[i].state < unchecked || b.held(i) {
		return 0
	}
	b.beginChange()
	defer b.endChange()
	b.set(i, reserved)
	file := b.file
	off, _ := b.extent(i)

	c.mu.Unlock()
	err = punch(file, off, c.blockSize)
	c.mu.Lock()
	if err != nil {
		c.log.Warn("cannot punch holes in the cache's files, so a model larger than the cache cannot be read; put --cache-dir on ext4 or XFS", "cause", err)
		return 0
	}
	b.set(i, absent)
	return b.footprint(i)
}

func (b *Blob) held(i int) bool {
	for h := range b.holds {
		if lo, hi := h.blocks(); lo <= i && i < hi {
			return true
		}
	}
	return false
}
