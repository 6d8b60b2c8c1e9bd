package cache

import (
	"io"
	"sync"

	"github.com/cespare/xxhash/v2"
)

var checkBuffers = sync.Pool{New: func() any { return new([256 << 10]byte) }}

// Check hashes block i in the file. If it matches it is readable; if not, or if
// the disk cannot read it, it is withdrawn and damaged is true. A block that the
// cache does not claim to have is left alone.
func (b *Blob) Check(i int) (damaged bool) {
	off, n := b.extent(i)
	hold := b.Hold(off, n)
	defer hold.Release()
	b.c.mu.Lock()
	before, file, cuts := b.blocks[i], b.file, b.cuts
	b.c.mu.Unlock()
	if before.state < unchecked {
		return false
	}

	buf := checkBuffers.Get().(*[256 << 10]byte)
	defer checkBuffers.Put(buf)
	hash := xxhash.New()
	got, err := io.CopyBuffer(hash, io.NewSectionReader(file, off, n), buf[:])

	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	switch {
	case b.blocks[i].state < unchecked || b.cuts != cuts: // Someone else has judged it since.
	case err != nil || got != n || nonZero(hash.Sum64()) != before.sum:
		b.set(i, reserved)
		b.repairs++
		return true
	case b.blocks[i].state == unchecked:
		b.vouch(i, before.sum)
		b.wake(i)
	}
	return false
}
