package cache

// The disk often has a block before a follower has copied it. The block then keeps its slot a
// little longer, so that it need not be read back.

import "time"

const (
	// recentSlots is how many slots may be staging when one more is kept.
	recentSlots = 64
	// recentFor is how long a follower that has not come for a block may keep it in memory.
	recentFor = time.Second
)

// A recentBlock is in the file, and still in its slot.
type recentBlock struct {
	slot    *slot
	written time.Time
}

// keepRecentLocked is called for a staged block that has been written, before it is unstaged.
func (b *Blob) keepRecentLocked(staged *stagedBlock) {
	if len(b.followers) == 0 || staged.slot == nil || b.blocks.get(staged.index).drained {
		return
	}
	r := b.c.ring
	if r.staging.Load() >= recentSlots {
		b.dropRecentBeforeLocked(time.Now().Add(-recentFor))
		return
	}
	if b.recent == nil {
		b.recent = map[int]recentBlock{}
	}
	r.staging.Add(1)
	b.recent[staged.index] = recentBlock{staged.slot.retain(), time.Now()}
}

func (b *Blob) dropRecentLocked(i int) {
	if kept, ok := b.recent[i]; ok {
		delete(b.recent, i)
		kept.slot.unstage()
	}
}

func (b *Blob) dropRecentBeforeLocked(when time.Time) {
	for i, kept := range b.recent {
		if !kept.written.After(when) {
			b.dropRecentLocked(i)
		}
	}
}
