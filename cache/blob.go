package cache

import (
	"os"
	"sync"
	"sync/atomic"
)

// A Blob is one object version's file and block map.
//
// Its locks are taken in the order below, and all before the cache's. Whatever looks at
// many blobs takes only mu, so a call that is stuck on one file holds up no other.
// A method whose name ends in Locked needs mu, unless its comment names fileMu.
type Blob struct {
	c    *Cache
	disk atomic.Pointer[disk] // To change it takes fileMu and mu.
	id   ID
	size int64

	writing  sync.Mutex // The kernel lets one write at a time into a file, and has the others spin.
	punching sync.Mutex // Held while holes are made, which keeps new Writers out of them.
	unstaged signal     // Raised when a staged block reaches the file, or is withdrawn.

	// fileMu is held to open, examine, mark or delete the file. It guards the fields below.
	fileMu   sync.Mutex
	stamp    stamp // The file's, while changing is zero.
	changing int32 // Writers and punches under way.
	direct   *directFile
	syncing  bool
	removed  bool

	// mu guards the fields below, and is never held across a call to the disk. To change file also takes fileMu.
	mu               sync.Mutex
	file             *os.File // Open while there are refs, or changes to sync.
	sums             *os.File // See Sums.
	blocks           blockMap
	landed           map[int]int64 // Bytes in the file of blocks not yet whole.
	staging          *staging
	recent           map[int]recentBlock
	followers        []*Follower
	holds            map[*Hold]bool
	cachedBytes      int64
	diskBytes        int64
	counted          int64 // The part of diskBytes that is in the cache's total.
	onDisk, expected int64 // Its parts of its disk's used and expected bytes.
	lostBytes        int64
	epoch            int
	readable         int
	refs             int32
	cuts             int32 // How often the file was found changed from outside.
	dirty            bool  // The index is behind on it.
	unsynced         bool  // It has changed since its last sync began.
	vetted           bool  // These very bytes have been held against the source's checksum.
	sealed           bool  // It may be mapped, so it is never punched.
	window           bool  // It must stay punchable, so it is never sealed.

	directFailed bool  // A staged block could not be written, so no more are staged.
	writeFailure error // Why a staged block was last withdrawn, since the last Fill.
}

func (c *Cache) newBlob(id ID, size int64, on *disk) *Blob {
	b := &Blob{c: c, id: id, size: size, blocks: blockMap{count: c.blocksIn(size)}}
	b.disk.Store(on)
	return b
}

func (b *Blob) path() string { return b.disk.Load().path(b.id) }

func (c *Cache) blocksIn(size int64) int { return int((size + c.blockSize - 1) / c.blockSize) }

// unlock lets go of b.mu, once the totals of the cache and the disk have the blob's new size.
func (b *Blob) unlock() {
	defer b.mu.Unlock()
	var expected int64
	if b.refs > 0 && !b.window {
		expected = b.c.Footprint(b.size) - b.diskBytes
	}
	b.countOnDiskLocked(b.diskBytes, expected)
	if b.counted == b.diskBytes {
		return
	}
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	b.c.used += b.diskBytes - b.counted
	b.counted = b.diskBytes
	b.c.announceLocked(Resized, b.id)
}

func (b *Blob) countOnDiskLocked(used, expected int64) {
	if used == b.onDisk && expected == b.expected {
		return
	}
	d := b.disk.Load()
	d.used.Add(used - b.onDisk)
	d.expected.Add(expected - b.expected)
	b.onDisk, b.expected = used, expected
}

// markDirtyLocked has the next commit record the blob.
func (b *Blob) markDirtyLocked() {
	if b.dirty {
		return
	}
	b.dirty = true
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	b.c.dirty[b.id] = true
}

// announceLocked records an event of the blob.
func (b *Blob) announceLocked(kind EventKind) {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	b.c.announceLocked(kind, b.id)
}

// putLocked is the one place where a block changes state, and the blob's totals with it.
func (b *Blob) putLocked(i int, next block) (was state) {
	was = b.blocks.get(i).state
	b.countLocked(i, was, -1)
	b.countLocked(i, next.state, +1)
	b.blocks.put(i, next)
	return was
}

func (b *Blob) countLocked(i int, s state, sign int64) {
	_, n := b.extent(i)
	if s >= reserved {
		b.diskBytes += sign * b.c.Footprint(n)
	}
	if s >= unchecked {
		b.cachedBytes += sign * n
	}
	if s == readable {
		b.readable += int(sign)
	}
}

// setLocked changes the state of block i, and keeps its hash.
func (b *Blob) setLocked(i int, to state) {
	next := b.blocks.get(i)
	next.state = to
	was := b.putLocked(i, next)
	b.dropRecentLocked(i)
	if was >= unchecked || to >= unchecked {
		b.markDirtyLocked()
	}
	if was >= unchecked && to < unchecked {
		b.shareSumLocked(i, 0)
		b.vetted = false
		if staged := b.stagedLocked(i); staged != nil {
			b.unstageLocked(staged)
		}
	}
}

// vouchLocked makes block i readable. The index and the shared sums have it only once it is in the file.
func (b *Blob) vouchLocked(i int, sum uint64) {
	b.putLocked(i, block{sum: sum, used: b.c.clock.Add(1), state: readable})
	delete(b.landed, i)
	b.tellFollowersLocked(i)
	if b.stagedLocked(i) != nil {
		return
	}
	b.markDirtyLocked()
	b.shareSumLocked(i, sum)
	if b.completeLocked() && b.isWrittenLocked() {
		b.announceLocked(Completed)
	}
}

// writtenSumLocked gives the hash of block i, or zero if it has none or is not in the file.
func (b *Blob) writtenSumLocked(i int) uint64 {
	if found := b.blocks.get(i); found.state >= unchecked && b.stagedLocked(i) == nil {
		return found.sum
	}
	return 0
}

func (b *Blob) extent(i int) (off, n int64) {
	off = int64(i) * b.c.blockSize
	return off, min(b.c.blockSize, b.size-off)
}

func (b *Blob) footprint(i int) int64 {
	_, n := b.extent(i)
	return b.c.Footprint(n)
}

func (b *Blob) completeLocked() bool { return b.readable == b.blocks.count }

func (b *Blob) sealableLocked() bool {
	return b.completeLocked() && b.isWrittenLocked() && (b.sealed || !b.window)
}

// completedByLocked reports whether every block but i is readable, and in the file.
func (b *Blob) completedByLocked(i int) bool {
	othersAreReadable := b.completeLocked() || b.readable == b.blocks.count-1 && b.blocks.get(i).state != readable
	return othersAreReadable && b.isWrittenLocked()
}

// Size is the object's size.
func (b *Blob) Size() int64 { return b.size }

// BlockSize is the size of every block but perhaps the last.
func (b *Blob) BlockSize() int64 { return b.c.blockSize }

// File is the blob's file, until Close, or until it moves to another disk. Read only what is
// sealed, or held and in it: the bytes of a Direct Writer get there late.
func (b *Blob) File() *os.File {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.file
}

// Info describes the blob now.
func (b *Blob) Info() Info {
	b.mu.Lock()
	defer b.mu.Unlock()
	return Info{
		CachedBytes: b.cachedBytes, DiskBytes: b.diskBytes, LostBytes: b.lostBytes, Complete: b.completeLocked(), Sealable: b.sealableLocked(),
		Sealed: b.sealed, Open: b.refs > 0, Vetted: b.vetted, Epoch: b.epoch, Disk: b.disk.Load().number, Unwritten: !b.isWrittenLocked(),
		Trailing: b.staging != nil && b.staging.whole > b.staging.backlog,
	}
}

// Gap gives the first run of blocks in [lo, hi) that are not readable, at most
// limit long, or an empty run at hi. Either all of them are unchecked, and Check
// may restore them without a fetch, or none is. It never waits for the disk.
func (b *Blob) Gap(lo, hi, limit int) (first, end int, checkable bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for lo < hi && b.blocks.get(lo).state == readable {
		lo++
	}
	checkable = lo < hi && b.blocks.get(lo).state == unchecked
	for end = lo; end < min(hi, lo+limit); end++ {
		s := b.blocks.get(end).state
		if s == readable || (s == unchecked) != checkable {
			break
		}
	}
	return lo, end, checkable
}

// Sum gives the hash that block i had when it arrived, or 0 if it is not readable.
func (b *Blob) Sum(i int) uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	if found := b.blocks.get(i); found.state == readable {
		return found.sum
	}
	return 0
}

// MarkVetted records that the complete file has passed its owner's check. That lasts,
// across restarts, until any block is withdrawn.
func (b *Blob) MarkVetted() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.vetted = b.cachedBytes == b.size
	b.markDirtyLocked()
}

// Seal reports whether the whole file may be read and mapped without holds, by
// anyone and for ever. If so it will never be trimmed.
func (b *Blob) Seal() bool {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	if !b.Info().Sealable || b.inspectLocked() != nil || b.markLocked() != nil {
		return false
	}
	b.closeDirectLocked()
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.sealableLocked() {
		return false
	}
	b.sealed = true
	return true
}
