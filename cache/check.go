package cache

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"
)

var checkBuffers = sync.Pool{New: func() any { return new([256 << 10]byte) }}

// Check hashes block i in the file. If it matches it is readable; if not, or if
// the disk cannot read it, it is withdrawn and damaged is true. A block that the
// cache does not claim to have is left alone.
func (b *Blob) Check(i int) (damaged bool) {
	return b.check(i, func(hash io.Writer, off, n int64) (int64, error) {
		buf := checkBuffers.Get().(*[256 << 10]byte)
		defer checkBuffers.Put(buf)
		return io.CopyBuffer(hash, io.NewSectionReader(b.File(), off, n), buf[:])
	})
}

// Scrub is Check of blocks [lo, hi) as the disk has them, and gives those that were
// damaged. It reads past the page cache, so a hot model stays hot and a cold one cold.
func (b *Blob) Scrub(lo, hi int) (damaged []int) {
	check := b.Check
	if direct, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", b.File().Fd()), os.O_RDONLY|unix.O_DIRECT, 0); err == nil {
		defer direct.Close()
		if buf, err := unix.Mmap(-1, 0, int(b.c.blockSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE); err == nil {
			defer func() { _ = unix.Munmap(buf) }() // It fails only for a bad address.
			check = func(i int) bool {
				return b.check(i, func(hash io.Writer, off, n int64) (int64, error) {
					got, err := unix.Pread(int(direct.Fd()), buf, off)
					if errors.Is(err, unix.EINVAL) { // The filesystem has rules of alignment of its own.
						got, err = b.File().ReadAt(buf[:n], off)
					}
					_, _ = hash.Write(buf[:max(got, 0)])
					return int64(got), err
				})
			}
		}
	}
	for i := lo; i < min(hi, len(b.blocks)); i++ {
		if check(i) {
			damaged = append(damaged, i)
		}
	}
	return damaged
}

func (b *Blob) check(i int, read func(hash io.Writer, off, n int64) (int64, error)) (damaged bool) {
	off, n := b.extent(i)
	hold := b.Hold(off, n)
	defer hold.Release()
	b.c.mu.Lock()
	before, cuts := b.blocks[i], b.cuts
	b.c.mu.Unlock()
	if before.state < unchecked {
		return false
	}
	hash := xxhash.New()
	got, err := read(hash, off, n)

	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	switch {
	case b.blocks[i].state < unchecked || b.cuts != cuts: // Someone else has judged it since.
	case err != nil || got != n || nonZero(hash.Sum64()) != before.sum:
		b.condemn(i)
		return true
	case b.blocks[i].state == unchecked:
		b.vouch(i, before.sum)
		b.wake(i)
	}
	return false
}

func (b *Blob) condemn(i int) {
	_, n := b.extent(i)
	b.set(i, reserved)
	b.c.newEpoch(b.id)
	b.c.announce(Invalidated, b.id)
	b.c.damaged += n
}

// Discard withdraws every block, for bytes that were wrong when they arrived.
func (b *Blob) Discard() {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	clear(b.landed)
	b.cuts++
	for i, blk := range b.blocks {
		if blk.state >= unchecked {
			b.condemn(i)
		}
	}
}
