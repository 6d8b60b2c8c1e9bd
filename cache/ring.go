package cache

// The ring is the memory that blocks pass through on their way to and from the disk, so that
// they need not enter the page cache. It is shared memory, which another process may map.
// Every fetch and read uses it, so it has no lock.

import (
	"context"
	"math/bits"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	ringSlots = 160

	// stagingSlots is how many slots fetches may have. The rest are kept for reads.
	stagingSlots = 128

	// The backlog is the whole blocks in slots that wait for the disk. These are its marks.
	pullBacklog  = 24 // Fetches that no load waits for pause.
	lendBacklog  = 24 // Blocks that a follower has, and can pin, leave their slots.
	hurryBacklog = 36 // So do its others. A load's that cannot be lent are written through the page cache.
	fullBacklog  = 48 // All fetches pause.

	hugePage = 2 << 20
	// firstSlots is about how many a load takes at its start.
	firstSlots = 12

	// idleTurns is for how many turns of the commit loop an unused ring keeps its memory.
	idleTurns = 10
)

type ring struct {
	file     *os.File
	memory   []byte
	reserved []byte // The span of addresses that memory lies in.
	slots    [ringSlots]slot
	taken    [ringSlots / 32]atomic.Uint32

	staging atomic.Int32 // Slots that have staged blocks, whole or not, or recent ones.
	backlog atomic.Int32
	unused  atomic.Int32 // Turns since a slot was last taken.
	freed   signal       // Raised when a slot becomes free, or the backlog shrinks.
}

// A slot is one block's worth of the ring. It is free once its last user has released it.
type slot struct {
	ring   *ring
	index  int
	bytes  []byte
	users  atomic.Int32
	isWarm atomic.Bool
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
		err = r.mapAligned(size)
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

// mapAligned maps the file at a multiple of hugePage, inside a larger span that it reserves.
func (r *ring) mapAligned(size int64) (err error) {
	r.reserved, err = unix.Mmap(-1, 0, int(size+hugePage), unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return err
	}
	skip := -uintptr(unsafe.Pointer(&r.reserved[0])) % hugePage
	r.memory = r.reserved[skip:][:size]
	const access, flags = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_FIXED
	if _, err = unix.MmapPtr(int(r.file.Fd()), 0, unsafe.Pointer(&r.memory[0]), uintptr(size), access, flags); err != nil {
		_ = unix.Munmap(r.reserved) // It fails only for a bad address.
	}
	return err
}

// take gives the lowest free slot, which keeps the memory in use small and warm, or nil.
func (r *ring) take() *slot {
	r.unused.Store(0)
	for i := range r.taken {
		word := &r.taken[i]
		for taken := word.Load(); taken != ^uint32(0); taken = word.Load() {
			bit := bits.TrailingZeros32(^taken)
			if word.CompareAndSwap(taken, taken|1<<bit) {
				s := &r.slots[32*i+bit]
				s.users.Store(1)
				r.warm(s)
				return s
			}
		}
	}
	return nil
}

// warm asks for a huge page at the first use of a slot. The kernel then pins it for a
// disk or for the mount in one step, and hashing it misses the TLB less.
func (r *ring) warm(s *slot) {
	first := s.offset() &^ (hugePage - 1)
	if first+hugePage > int64(len(r.memory)) || s.isWarm.Swap(true) {
		return
	}
	huge := r.memory[first:][:hugePage]
	_ = unix.Madvise(huge[:page], unix.MADV_POPULATE_WRITE) // The kernel refuses a span that is all hole.
	_ = unix.Madvise(huge, unix.MADV_COLLAPSE)              // A kernel without them uses small pages.
}

// expectUse warms the first slots of an idle ring, while the first requests are on their way.
func (r *ring) expectUse(work *sync.WaitGroup) {
	if r.unused.Swap(0) < idleTurns {
		return
	}
	work.Go(func() {
		for i := range firstSlots {
			r.warm(&r.slots[i])
		}
	})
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
		s.ring.taken[s.index/32].And(^(1 << (s.index % 32)))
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
		bit := uint32(1) << (i % 32)
		if wasFree := r.taken[i/32].Or(bit)&bit == 0; wasFree {
			s.users.Store(1)
			s.isWarm.Store(false)
			_ = punch(r.file, s.offset(), int64(len(s.bytes))) // At worst the memory stays in use.
			s.release()
		}
	}
}

// close leaves the memory mapped if a slot is still in use.
func (r *ring) close() {
	defer r.file.Close()
	for i := range r.taken {
		if !r.taken[i].CompareAndSwap(0, ^uint32(0)) {
			return
		}
	}
	_ = unix.Munmap(r.reserved) // It fails only for a bad address.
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
