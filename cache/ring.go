package cache

// The ring is the memory that blocks pass through on their way to and from the disk, so that
// they need not enter the page cache. It is shared memory, which another process may map.
// Every fetch and read uses it, so it has no lock.

import (
	"context"
	"math/bits"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	ringSlots = 192

	// stagingSlots is how many slots fetches may have. The rest are kept for reads.
	stagingSlots = 160

	// The backlog is the whole blocks in slots that wait for the disk. These are its marks.
	pullBacklog  = 24 // Fetches that no load waits for pause.
	lendBacklog  = 24 // Blocks that a follower has, and can pin, leave their slots.
	hurryBacklog = 36 // So do its others. A load's that cannot be lent are written through the page cache.
	fullBacklog  = 48 // All fetches pause.

	// idleTurns is for how many turns of the commit loop an unused ring keeps its memory.
	idleTurns = 10
)

type ring struct {
	file   *os.File
	memory []byte
	slots  [ringSlots]slot
	taken  [ringSlots / 64]atomic.Uint64

	staging atomic.Int32 // Slots that have staged blocks, whole or not, or recent ones.
	backlog atomic.Int32
	unused  atomic.Int32 // Turns since a slot was last taken.
	freed   signal       // Raised when a slot becomes free, or the backlog shrinks.
}

// A slot is one block's worth of the ring. It is free once its last user has released it.
type slot struct {
	ring  *ring
	index int
	bytes []byte
	users atomic.Int32
}

// newRing takes no memory until slots are used.
func newRing(slotSize int64) (*ring, error) {
	fd, err := unix.MemfdCreate("stoke-ring", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	r := &ring{file: os.NewFile(uintptr(fd), "ring")}
	size := ringSlots * slotSize
	if err = r.file.Truncate(size); err == nil {
		r.memory, err = unix.Mmap(fd, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		r.file.Close()
		return nil, err
	}
	for i := range r.slots {
		s := &r.slots[i]
		s.ring = r
		s.index = i
		s.bytes = r.memory[int64(i)*slotSize:][:slotSize:slotSize]
	}
	r.unused.Store(idleTurns)
	return r, nil
}

// take gives the lowest free slot, which keeps the memory in use small and warm, or nil.
func (r *ring) take() *slot {
	r.unused.Store(0)
	for i := range r.taken {
		word := &r.taken[i]
		for taken := word.Load(); taken != ^uint64(0); taken = word.Load() {
			bit := bits.TrailingZeros64(^taken)
			if word.CompareAndSwap(taken, taken|1<<bit) {
				s := &r.slots[64*i+bit]
				s.users.Store(1)
				return s
			}
		}
	}
	return nil
}

// await is take, and waits for a slot.
func (r *ring) await(ctx context.Context) (*slot, error) {
	s := r.take()
	for s == nil {
		freed := r.freed.next()
		if s = r.take(); s != nil {
			break
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return s, nil
}

// takeToStage is take for a fetch. The slot needs one unstage.
func (r *ring) takeToStage() *slot {
	if r.staging.Add(1) <= stagingSlots {
		if s := r.take(); s != nil {
			return s
		}
	}
	r.staging.Add(-1)
	return nil
}

func (s *slot) unstage() {
	s.ring.staging.Add(-1)
	s.release()
}

func (s *slot) retain() *slot {
	s.users.Add(1)
	return s
}

func (s *slot) release() {
	if s.users.Add(-1) == 0 {
		s.ring.taken[s.index/64].And(^(1 << (s.index % 64)))
	}
	s.ring.freed.raise()
}

// offset is where the slot begins in the ring's file.
func (s *slot) offset() int64 { return int64(s.index) * int64(len(s.bytes)) }

// age counts a turn of the commit loop, and gives the memory of an idle ring back.
func (r *ring) age() {
	if r.unused.Add(1) != idleTurns {
		return
	}
	for i := range r.slots {
		s := &r.slots[i]
		bit := uint64(1) << (i % 64)
		if wasFree := r.taken[i/64].Or(bit)&bit == 0; wasFree {
			s.users.Store(1)
			_ = punch(r.file, s.offset(), int64(len(s.bytes))) // At worst the memory stays in use.
			s.release()
		}
	}
}

// close leaves the memory mapped if a slot is still in use.
func (r *ring) close() {
	defer r.file.Close()
	for i := range r.taken {
		if !r.taken[i].CompareAndSwap(0, ^uint64(0)) {
			return
		}
	}
	_ = unix.Munmap(r.memory) // It fails only for a bad address.
}

// A signal wakes all who wait on it. To raise it costs one load while nobody does.
type signal struct{ waiting atomic.Pointer[chan struct{}] }

// next gives a channel that the next raise closes. Take it before looking at the condition.
func (s *signal) next() <-chan struct{} {
	for {
		if waiting := s.waiting.Load(); waiting != nil {
			return *waiting
		}
		s.waiting.CompareAndSwap(nil, new(make(chan struct{})))
	}
}

func (s *signal) raise() {
	if s.waiting.Load() == nil {
		return
	}
	if waiting := s.waiting.Swap(nil); waiting != nil {
		close(*waiting)
	}
}

// Memory is the shared memory that Pieces lie in, or nil if the cache has none.
func (c *Cache) Memory() *os.File {
	if c.ring == nil {
		return nil
	}
	return c.ring.file
}
