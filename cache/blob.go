package cache

import (
	"errors"
	"fmt"
	"os"
	"sync"
)

type state uint8

const (
	absent    state = iota
	reserved        // Counted as disk in use, but not vouched for: being written, or left over.
	unchecked       // Has a hash, and must match it before it is read.
	readable
)

type block struct {
	sum     uint64 // xxhash, if unchecked or readable. Never zero.
	used    uint32 // The cache's clock when it last landed or was held.
	state   state
	drained bool // A reader has reached its end.
}

// A Blob is one object version's file and block map.
type Blob struct {
	c    *Cache
	id   ID
	size int64

	writing  sync.Mutex // The kernel lets one write at a time into a file, and has the others spin.
	punching sync.Mutex // Held while holes are made, which keeps new Writers out of them.

	// Guarded by c.mu.
	file        *os.File // Open while there are refs, or changes to sync.
	blocks      []block
	landed      map[int]int64 // Bytes that have arrived of blocks not yet whole.
	holds       map[*Hold]bool
	refs        int
	readable    int
	cachedBytes int64
	diskBytes   int64
	lostBytes   int64
	cuts        int      // How often the file was found changed from outside.
	changing    int      // Writers and punches under way. While there are none,
	stamp       stamp    // this is the file's.
	sums        *os.File // See Sums.
	unsynced    bool     // It has changed since its last sync began.
	syncing     bool
	vetted      bool // These very bytes have been held against the source's checksum.
	sealed      bool // It may be mapped, so it is never punched.
	window      bool // It must stay punchable, so it is never sealed.
}

func (c *Cache) newBlob(id ID, size int64) *Blob {
	return &Blob{
		c: c, id: id, size: size, blocks: make([]block, (size+c.blockSize-1)/c.blockSize),
		landed: map[int]int64{}, holds: map[*Hold]bool{},
	}
}

// maxSize keeps a size that a source made up from sizing a block map.
const maxSize = 4 << 40

// Blob opens a blob, empty if it is new. Each call needs one Close.
//
// The daemon sees none of the reads of a sealed file, so this is where outside
// changes are noticed: every block must then match its hash again.
func (c *Cache) Blob(id ID, size int64) (*Blob, error) {
	if size < 0 || size > maxSize {
		return nil, fmt.Errorf("an object of %d bytes is over the limit of 4 TiB", size)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	b := c.blobs[id]
	if b == nil {
		b = c.newBlob(id, size)
	}
	if err := b.openFile(); err != nil {
		b.closeIfIdle()
		return nil, fmt.Errorf("open a cache file: %w; check the disk under --cache-dir", err)
	}
	c.blobs[id] = b
	b.refs++
	return b, nil
}

func (b *Blob) openFile() (err error) {
	if b.file == nil {
		if b.file, err = b.c.create(b.id); err != nil {
			return err
		}
	}
	if err := b.inspect(); !errors.Is(err, errDamaged) {
		return err
	}
	return nil
}

// Close ends one use of the blob.
func (b *Blob) Close() {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	if b.refs--; b.refs > 0 {
		return
	}
	b.sums.Close()
	b.sums = nil
	b.closeIfIdle()
}

func (b *Blob) closeIfIdle() {
	if b.refs == 0 && !b.syncing && !b.c.dirty[b.id] && b.file != nil {
		b.file.Close()
		b.file = nil
	}
}

func (b *Blob) inUse() bool {
	if b.refs > 0 || !b.sealed {
		return b.refs > 0
	}
	f := b.file
	if f == nil {
		var err error
		if f, err = os.Open(b.c.path(b.id)); err != nil {
			return false
		}
		defer f.Close()
	}
	return openElsewhere(f)
}

// set is the one place where a block changes state, and the totals with it.
func (b *Blob) set(i int, to state) {
	_, n := b.extent(i)
	count := func(s state, sign int64) {
		if s >= reserved {
			b.diskBytes += sign * b.footprint(i)
			b.c.used += sign * b.footprint(i)
		}
		if s >= unchecked {
			b.cachedBytes += sign * n
		}
		if s == readable {
			b.readable += int(sign)
		}
	}
	from := b.blocks[i].state
	count(from, -1)
	count(to, +1)
	b.blocks[i].state = to
	if (from == absent) != (to == absent) {
		b.c.announce(Resized, b.id)
	}
	if from >= unchecked || to >= unchecked {
		b.c.dirty[b.id] = true
	}
	if from >= unchecked && to < unchecked {
		b.shareSum(i, 0)
		b.vetted = false
	}
}

// vouch makes block i readable.
func (b *Blob) vouch(i int, sum uint64) {
	b.set(i, readable)
	b.c.clock++
	b.blocks[i] = block{sum: sum, used: b.c.clock, state: readable}
	delete(b.landed, i)
	b.shareSum(i, sum)
	if b.complete() {
		b.c.announce(Completed, b.id)
	}
}

func (b *Blob) extent(i int) (off, n int64) {
	off = int64(i) * b.c.blockSize
	return off, min(b.c.blockSize, b.size-off)
}

func (b *Blob) complete() bool { return b.readable == len(b.blocks) }
func (b *Blob) sealable() bool { return b.complete() && (b.sealed || !b.window) }

// Size is the object's size.
func (b *Blob) Size() int64 { return b.size }

// BlockSize is the size of every block but perhaps the last.
func (b *Blob) BlockSize() int64 { return b.c.blockSize }

// File is the blob's file, until Close. Read only what is held, or sealed.
func (b *Blob) File() *os.File {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	return b.file
}

// Gap gives the first run of blocks in [lo, hi) that are not readable, at most
// limit long, or an empty run at hi. Either all of them are unchecked, and Check
// may restore them without a fetch, or none is.
func (b *Blob) Gap(lo, hi, limit int) (first, end int, checkable bool) {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	for lo < hi && b.blocks[lo].state == readable {
		lo++
	}
	checkable = lo < hi && b.blocks[lo].state == unchecked
	for end = lo; end < min(hi, lo+limit); end++ {
		if s := b.blocks[end].state; s == readable || (s == unchecked) != checkable {
			break
		}
	}
	return lo, end, checkable
}

// Sum gives the hash that block i had when it arrived, or 0 if it is not readable.
func (b *Blob) Sum(i int) uint64 {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	if b.blocks[i].state != readable {
		return 0
	}
	return b.blocks[i].sum
}

// MarkVetted records that the complete file has passed its owner's check. That lasts,
// across restarts, until any block is withdrawn.
func (b *Blob) MarkVetted() {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	b.vetted, b.c.dirty[b.id] = b.cachedBytes == b.size, true
}

// Seal reports whether the whole file may be read and mapped without holds, by
// anyone and for ever. If so it will never be trimmed.
func (b *Blob) Seal() bool {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	ok := b.sealable() && b.inspect() == nil && b.mark() == nil
	b.sealed = b.sealed || ok
	return ok
}
