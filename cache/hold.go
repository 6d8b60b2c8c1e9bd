package cache

import "sync/atomic"

// A Hold keeps a span of a blob from being trimmed, and says when it can be read.
type Hold struct {
	// ForFollower says that its Pieces go into pages which a Follower has asked for, and not a reader.
	ForFollower bool

	b        *Blob
	off, end int64
	filled   chan struct{}
	cuts     int32       // The blob's count when the hold was taken.
	lost     atomic.Bool // A read found its bytes withdrawn.
	slots    *heldSlot   // Those of its Pieces.
}

// Hold holds bytes [off, off+n), which lie inside the blob, present or not.
func (b *Blob) Hold(off, n int64) *Hold {
	b.mu.Lock()
	defer b.mu.Unlock()
	h := &Hold{b: b, off: off, end: off + n, filled: make(chan struct{}), cuts: b.cuts}
	if b.holds == nil {
		b.holds = map[*Hold]bool{}
	}
	b.holds[h] = b.hasLocked(h)
	if b.holds[h] {
		close(h.filled)
	}
	return h
}

// Filled is closed once the bytes can be read.
func (h *Hold) Filled() <-chan struct{} { return h.filled }

// Ready reports whether Filled is closed.
func (h *Hold) Ready() bool {
	select {
	case <-h.filled:
		return true
	default:
		return false
	}
}

// Intact is asked after reading, with the read's error, and before trusting the
// bytes. If it says no, the file was changed from outside or the disk lost a block,
// and the damage is withdrawn: hold the bytes again.
func (h *Hold) Intact(readErr error) bool {
	if readErr != nil && !h.lost.Load() {
		h.b.blame()
	}
	if !h.b.isUncutSince(h.cuts) || h.lost.Load() {
		return false
	}
	if readErr == nil {
		return true
	}
	for i, hi := h.blocks(); i < hi; i++ {
		if h.b.Check(i) {
			return false
		}
	}
	return true
}

// Release ends the hold.
func (h *Hold) Release() {
	b := h.b
	h.releaseSlots()
	now := b.c.clock.Add(1)
	b.mu.Lock()
	defer b.mu.Unlock()
	for i, hi := h.blocks(); i < hi; i++ {
		if held := b.blocks.find(i); held != nil {
			off, n := b.extent(i)
			held.used = now
			held.drained = b.holds[h] && h.end >= off+n
			if held.drained {
				b.dropRecentLocked(i)
			}
		}
	}
	delete(b.holds, h)
	b.wakeFollowersLocked()
}

func (h *Hold) blocks() (lo, hi int) {
	size := h.b.c.blockSize
	if h.end == h.off {
		return 0, 0
	}
	return int(h.off / size), int((h.end + size - 1) / size)
}

// hasLocked reports whether h's bytes are there. The start of a block that is still
// arriving counts, so that a reader wakes when its own bytes land.
func (b *Blob) hasLocked(h *Hold) bool {
	for i, hi := h.blocks(); i < hi; i++ {
		off, n := b.extent(i)
		have := b.landed[i]
		if staged := b.stagedLocked(i); staged != nil {
			have = max(have, staged.have)
		}
		if b.blocks.get(i).state != readable && off+have < min(h.end, off+n) {
			return false
		}
	}
	return true
}

// wakeLocked fills the holds that bytes landing in block i have satisfied.
func (b *Blob) wakeLocked(i int) {
	off, n := b.extent(i)
	for h, filled := range b.holds {
		if !filled && h.off < off+n && h.end > off && b.hasLocked(h) {
			b.holds[h] = true
			close(h.filled)
		}
	}
}
