package cache

import (
	"fmt"
	"io"
	"os"

	"github.com/cespare/xxhash/v2"
)

// A Writer fills a run of blocks in order. The caller sees to it that no two
// Writers of a blob overlap.
type Writer struct {
	// Background says that no load waits for these bytes, so syncs need not be put off for them.
	Background bool

	b        *Blob
	file     *os.File
	off, end int64
	fresh    map[int]bool // Blocks that this Writer reserved and has not touched.
	cuts     int          // The blob's count when the Writer began.
	hash     xxhash.Digest
}

// Fill reserves space for blocks [lo, hi) and returns their Writer, or a
// *FullError. With overdraw it may go past the limit by up to Overdraft.
func (b *Blob) Fill(lo, hi int, overdraw bool) (*Writer, error) {
	b.punching.Lock()
	defer b.punching.Unlock()
	c := b.c
	c.mu.Lock()
	defer c.mu.Unlock()
	b.beginChange()
	w := &Writer{b: b, file: b.file, off: int64(lo) * c.blockSize, end: min(int64(hi)*c.blockSize, b.size), fresh: map[int]bool{}, cuts: b.cuts}
	w.hash.Reset()
	var need int64
	for i := lo; i < hi; i++ {
		if b.blocks[i].state == absent {
			w.fresh[i] = true
			need += b.footprint(i)
		}
	}
	if err := c.checkRoom(need, overdraw); err != nil {
		b.endChange()
		return nil, err
	}
	c.unwritten += need
	for i := range w.fresh {
		b.set(i, reserved)
	}
	return w, nil
}

func (b *Blob) footprint(i int) int64 {
	_, n := b.extent(i)
	return b.c.Footprint(n)
}

// Remaining gives the span of the object that is still to be written.
func (w *Writer) Remaining() (off, n int64) { return w.off, w.end - w.off }

// Write stores the next bytes, and wakes the readers who waited for them.
func (w *Writer) Write(p []byte) (written int, err error) {
	if int64(len(p)) > w.end-w.off {
		return 0, io.ErrShortWrite
	}
	for written < len(p) {
		i := int(w.off / w.b.c.blockSize)
		start, n := w.b.extent(i)
		part := p[written:min(int64(len(p)), int64(written)+start+n-w.off)]
		if w.off+int64(len(part)) == w.b.size { // This write would hide a cut.
			w.b.c.mu.Lock()
			err := w.b.inspect()
			w.b.c.mu.Unlock()
			if err != nil {
				return written, err
			}
		}
		w.b.writing.Lock()
		_, err := w.file.WriteAt(part, w.off)
		w.b.writing.Unlock()
		if err == nil {
			_, _ = w.hash.Write(part) // It never fails.
			w.off += int64(len(part))
		}
		if err := w.land(i, w.off-start, n, err); err != nil {
			return written, err
		}
		written += len(part)
		if !w.Background {
			w.b.c.landed.Add(int64(len(part)))
		}
	}
	return written, nil
}

// land publishes that block i has the first have of its n bytes.
func (w *Writer) land(i int, have, n int64, writeErr error) error {
	b := w.b
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	if w.fresh[i] {
		delete(w.fresh, i)
		b.c.unwritten -= b.footprint(i)
	}
	if writeErr != nil {
		return fmt.Errorf("write to the cache: %w; check the disk under --cache-dir", writeErr)
	}
	if err := b.inspect(); err != nil {
		return err
	}
	if b.cuts != w.cuts { // The start of this block may have been cut away.
		return errDamaged
	}
	if b.unsynced = true; have == n {
		b.vouch(i, nonZero(w.hash.Sum64()))
		if w.hash.Reset(); b.complete() {
			b.completed()
		}
	} else {
		b.landed[i] = max(b.landed[i], have)
	}
	b.wake(i)
	return nil
}

// nonZero keeps zero free to mean "no hash".
func nonZero(sum uint64) uint64 { return max(sum, 1) }

// Close gives back the space of the blocks that were not begun.
func (w *Writer) Close() {
	b := w.b
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	for i := range w.fresh {
		b.c.unwritten -= b.footprint(i)
		b.set(i, absent)
	}
	if w.fresh != nil {
		w.fresh = nil
		b.endChange()
	}
}
