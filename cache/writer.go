package cache

import (
	"context"
	"io"
	"os"

	"github.com/cespare/xxhash/v2"
)

// A Writer fills a run of blocks in order. The caller sees to it that no two
// Writers of a blob overlap.
type Writer struct {
	// Background says that no load waits for these bytes, so syncs need not be put off for them.
	Background bool
	// Direct keeps the bytes out of the page cache, if the Cache and its disk allow. They are then
	// in the blob's file only after a while, so read them through their Hold.
	Direct bool

	b        *Blob
	disk     *disk
	file     *os.File
	off, end int64
	fresh    map[int]bool // Blocks that this Writer reserved and has not touched.
	cuts     int32        // The blob's count when the Writer began.
	hash     xxhash.Digest
	staged   *stagedBlock // The block under way, if that is in a slot,
	slot     *slot        // and the slot.
}

// Fill reserves space for blocks [lo, hi) and returns their Writer, or a
// *FullError. With overdraw it may go past the limit by up to Overdraft.
func (b *Blob) Fill(lo, hi int, overdraw bool) (*Writer, error) {
	b.punching.Lock()
	defer b.punching.Unlock()
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	b.beginChangeLocked()
	w, err := b.reserveBlocks(lo, hi, overdraw)
	if err != nil {
		b.endChangeLocked()
	}
	return w, err
}

func (b *Blob) reserveBlocks(lo, hi int, overdraw bool) (*Writer, error) {
	d := b.disk.Load()
	if d.isSetAside() {
		return nil, errNoDisk
	}
	state := d.state()
	b.mu.Lock()
	defer b.unlock()
	size := b.c.blockSize
	w := &Writer{
		b: b, disk: d, file: b.file, off: int64(lo) * size, end: min(int64(hi)*size, b.size), fresh: map[int]bool{}, cuts: b.cuts,
	}
	w.hash.Reset()
	var need int64
	for i := lo; i < hi; i++ {
		if b.blocks.get(i).state == absent {
			w.fresh[i] = true
			need += b.footprint(i)
		}
	}
	if err := b.c.reserve(b.id, need, d, state, overdraw); err != nil {
		return nil, err
	}
	b.counted += need
	b.writeFailure = nil
	for i := range w.fresh {
		b.setLocked(i, reserved)
	}
	return w, nil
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
		if err := w.store(i, part); err != nil {
			return written, err
		}
		written += len(part)
		if !w.Background {
			w.b.c.landed.Add(int64(len(part)))
		}
	}
	return written, nil
}

// store puts the next bytes of block i in its slot, if it has or gets one, or else in the file.
func (w *Writer) store(i int, part []byte) error {
	if _, err := w.Buffer(context.Background()); err != nil {
		return err
	}
	if w.staged != nil {
		return w.stagePart(part)
	}
	if err := w.writePart(i, part); err != nil {
		return err
	}
	start, n := w.b.extent(i)
	return w.land(i, w.off-start, n)
}

// writePart writes and hashes the next bytes of block i.
func (w *Writer) writePart(i int, part []byte) error {
	b := w.b
	endsFile := w.off+int64(len(part)) == b.size
	if endsFile && !b.isUncutSince(w.cuts) { // This write would hide a cut.
		return errDamaged
	}
	err := w.writeAt(part, w.off)
	if w.fresh[i] {
		delete(w.fresh, i)
		w.disk.unwritten.Add(-b.footprint(i))
	}
	if err != nil {
		b.blame()
		return b.errWrite(err)
	}
	_, _ = w.hash.Write(part) // It never fails.
	w.off += int64(len(part))
	return nil
}

func (w *Writer) writeAt(p []byte, off int64) error {
	w.b.writing.Lock()
	defer w.b.writing.Unlock()
	_, err := w.file.WriteAt(p, off)
	return err
}

// land publishes that block i has the first have of its n bytes.
func (w *Writer) land(i int, have, n int64) error {
	b := w.b
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	if err := b.inspectLocked(); err != nil {
		return err
	}
	hasHole := false
	if have == n {
		b.mu.Lock()
		isLast := b.completedByLocked(i)
		window := b.window
		b.mu.Unlock()
		hasHole = isLast && b.finishFileLocked(window)
	}

	b.mu.Lock()
	defer b.unlock()
	if b.cuts != w.cuts { // The start of this block may have been cut away.
		return errDamaged
	}
	b.unsynced = true
	if have < n {
		b.landPartLocked(i, have)
	} else {
		b.vouchLocked(i, nonZero(w.hash.Sum64()))
		b.blocks.find(i).paged = true
		w.hash.Reset()
	}
	if hasHole && b.completeLocked() {
		b.doubtBlocksLocked(b.size)
	}
	b.wakeLocked(i)
	return nil
}

// landPartLocked says that the file has the first bytes of block i.
func (b *Blob) landPartLocked(i int, have int64) {
	if b.landed == nil {
		b.landed = map[int]int64{}
	}
	b.landed[i] = max(b.landed[i], have)
}

// nonZero keeps zero free to mean "no hash".
func nonZero(sum uint64) uint64 { return max(sum, 1) }

// Close gives back the space of the blocks that were not begun.
func (w *Writer) Close() {
	if w.fresh == nil {
		return
	}
	if w.staged != nil {
		w.abandonStaged()
	}
	b := w.b
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	b.endChangeLocked()
	b.mu.Lock()
	defer b.unlock()
	for i := range w.fresh {
		w.disk.unwritten.Add(-b.footprint(i))
		b.setLocked(i, absent)
	}
	w.fresh = nil
}
