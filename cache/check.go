package cache

import (
	"errors"
	"io"
	"os"
	"sync"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"
)

var checkBuffers = sync.Pool{New: func() any { return new([256 << 10]byte) }}

// Check hashes block i in the file. If it matches it is readable; if not, or if
// the disk cannot read it, it is withdrawn and damaged is true. A block that the
// file is not claimed to have is left alone.
func (b *Blob) Check(i int) (damaged bool) {
	return b.check(i, true, func(hash io.Writer, off, n int64) (int64, error) {
		buf := checkBuffers.Get().(*[256 << 10]byte)
		defer checkBuffers.Put(buf)
		return io.CopyBuffer(hash, io.NewSectionReader(b.File(), off, n), buf[:])
	})
}

// Scrub is Check of blocks [lo, hi) as the disk has them, and gives those that were
// damaged. It reads past the page cache, so a hot model stays hot and a cold one cold.
func (b *Blob) Scrub(lo, hi int) (damaged []int) {
	check := b.Check
	if direct, err := b.newDirectReader(); err == nil {
		defer direct.close()
		check = func(i int) bool { return b.check(i, false, direct.read) }
	}
	for i := lo; i < min(hi, b.blocks.count); i++ {
		if check(i) {
			damaged = append(damaged, i)
		}
	}
	return damaged
}

// A directReader reads a blob's blocks with O_DIRECT.
type directReader struct {
	direct   *directFile
	buffered *os.File
	aligned  []byte
}

func (b *Blob) newDirectReader() (*directReader, error) {
	direct, err := b.openDirect()
	if err != nil {
		return nil, err
	}
	aligned, err := unix.Mmap(-1, 0, int(b.c.blockSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		direct.release()
		return nil, err
	}
	return &directReader{direct, b.File(), aligned}, nil
}

func (r *directReader) read(hash io.Writer, off, n int64) (int64, error) {
	got, err := unix.Pread(r.direct.fd, r.aligned, off)
	if errors.Is(err, unix.EINVAL) { // The filesystem has rules of alignment of its own.
		got, err = r.buffered.ReadAt(r.aligned[:n], off)
	}
	_, _ = hash.Write(r.aligned[:max(got, 0)])
	return int64(got), err
}

func (r *directReader) close() {
	_ = unix.Munmap(r.aligned) // It fails only for a bad address.
	r.direct.release()
}

// check is told whether read goes through the page cache.
func (b *Blob) check(i int, paged bool, read func(hash io.Writer, off, n int64) (int64, error)) (damaged bool) {
	off, n := b.extent(i)
	hold := b.Hold(off, n)
	defer hold.Release()
	b.mu.Lock()
	before, cuts := b.blocks.get(i), b.cuts
	isInFile := b.writtenSumLocked(i) != 0
	b.mu.Unlock()
	if !isInFile {
		return false
	}
	hash := xxhash.New()
	got, err := read(hash, off, n)

	b.mu.Lock()
	defer b.unlock()
	now := b.blocks.get(i).state
	switch {
	case b.writtenSumLocked(i) == 0 || b.cuts != cuts: // Someone else has judged it since.
	case err != nil || got != n || nonZero(hash.Sum64()) != before.sum:
		b.condemnLocked(i)
		return true
	case now == unchecked:
		b.vouchLocked(i, before.sum)
		b.blocks.find(i).paged = paged
		b.wakeLocked(i)
	}
	return false
}

// condemnLocked withdraws a block whose bytes may have been read.
func (b *Blob) condemnLocked(i int) {
	_, n := b.extent(i)
	b.setLocked(i, reserved)
	b.c.damaged.Add(n)
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	b.epoch = b.c.newEpochLocked(b.id)
	b.c.announceLocked(Invalidated, b.id)
}

// Discard withdraws every block, for bytes that were wrong when they arrived.
func (b *Blob) Discard() {
	b.mu.Lock()
	defer b.unlock()
	clear(b.landed)
	b.cuts++
	for i := range b.blocks.hashed() {
		b.condemnLocked(i)
	}
}
