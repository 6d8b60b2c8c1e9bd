package cache

// A blob's flusher writes its staged blocks to the file with O_DIRECT. It is one goroutine, which
// runs while there are any. A block stays readable from its slot, or its lender, until it is there.

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// batchBlocks is the most that one write takes.
const batchBlocks = 8

// A batch is a run of staged blocks that are written together.
type batch struct {
	blocks []*stagedBlock
	slots  []*slot // For each block. Nil for one that has yet to be recalled, or could not be.
	pace   *writePace
	cuts   int32
	file   *os.File
	direct *directFile // Nil if it goes through the page cache.
	paged  bool        // It did go that way.
}

// A writePace is what a block has lately cost to write, each way. Only the flusher uses it.
type writePace struct {
	direct, paged time.Duration
	sincePaged    int // Batches.
}

func (p *writePace) note(t *batch, took time.Duration) {
	average := &p.direct
	p.sincePaged++
	if t.paged {
		average = &p.paged
		p.sincePaged = 0
	}
	latest := took / time.Duration(len(t.blocks))
	*average = (3*cmp.Or(*average, latest) + latest) / 4
}

// favoursPages is false while the page cache is no faster than the disk, as when the kernel
// holds dirty pages back, or fresh memory is costly. It is tried again now and then.
func (p *writePace) favoursPages() bool {
	const retryAfter, usualDirect = 16, time.Millisecond
	return p.paged <= cmp.Or(p.direct, usualDirect) || p.sincePaged >= retryAfter
}

func (b *Blob) flush() {
	for b.flushBatch() {
		continue
	}
}

// flushBatch reports whether there was anything to write.
//
// It has b.writing before it picks the blocks. Otherwise they could be withdrawn and fetched
// again in between, and this write would put the old bytes over the new.
func (b *Blob) flushBatch() bool {
	hurry := b.mustHurry()
	if !hurry {
		writes := b.disk.Load().writes
		writes <- struct{}{}
		defer func() { <-writes }()
	}
	b.writing.Lock()
	defer b.writing.Unlock()
	t := b.beginBatch(hurry)
	if t == nil {
		return false
	}
	b.recallBatch(t)
	began := time.Now()
	err := b.writeBatch(t)
	t.pace.note(t, time.Since(began))
	b.endBatch(t, err)
	return true
}

// mustHurry reports whether a load is about to wait for the disk, with no follower to lend its blocks to.
func (b *Blob) mustHurry() bool {
	if b.c.ring.backlog.Load() < hurryBacklog {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.followers) > 0 && b.c.mayLend() || !b.staging.pace.favoursPages() {
		return false
	}
	for _, staged := range b.staging.inSlots {
		if staged.urgent && staged.slot != nil {
			return true
		}
	}
	return false
}

// beginBatch gives nil, and ends the flusher's work, if no block is left.
func (b *Blob) beginBatch(hurry bool) *batch {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	t, isDirect := b.pickBatch()
	if t == nil {
		b.closeIfIdleLocked()
		return nil
	}
	b.beginChangeLocked()
	b.mu.Lock()
	t.file, t.cuts = b.file, b.cuts
	b.mu.Unlock()
	if isDirect && !hurry {
		t.direct, _ = b.openDirectLocked() // Without it, the page cache serves.
	}
	return t
}

// pickBatch takes the oldest block that could be lost, or else that has a slot, or else any. Its neighbours join it.
func (b *Blob) pickBatch() (t *batch, isDirect bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	g := b.staging
	first := cmp.Or(b.oldestLocked(&g.atRisk, true), b.oldestLocked(&g.inSlots, false), b.oldestLocked(&g.pinned, true))
	if first == nil {
		g.flushing = false
		if len(g.blocks) == 0 {
			b.staging = nil
		}
		return nil, false
	}

	joins := func(i int) bool {
		other := g.blocks[i]
		return other != nil && other.isWhole() && (other.slot != nil || first.slot == nil)
	}
	lo, hi := first.index, first.index+1
	for hi-lo < batchBlocks && joins(hi) {
		hi++
	}
	for hi-lo < batchBlocks && joins(lo-1) {
		lo--
	}
	t = &batch{pace: &g.pace, slots: make([]*slot, hi-lo)}
	for i := lo; i < hi; i++ {
		staged := g.blocks[i]
		staged.flushing = true
		t.blocks = append(t.blocks, staged)
		if staged.slot != nil {
			t.slots[i-lo] = staged.slot.retain()
		}
	}
	return t, !b.directFailed && b.disk.Load().isDirect()
}

// oldestLocked gives the first block of a queue that still belongs there, and drops those before it.
func (b *Blob) oldestLocked(queue *[]*stagedBlock, lent bool) *stagedBlock {
	for ; len(*queue) > 0; *queue = (*queue)[1:] {
		staged := (*queue)[0]
		if b.staging.blocks[staged.index] == staged && (staged.slot == nil) == lent {
			return staged
		}
	}
	return nil
}

// recallBatch brings the batch's lent blocks back into slots. It waits for a slot only
// while it has none, so that flushers cannot wait for one another.
func (b *Blob) recallBatch(t *batch) {
	for i, staged := range t.blocks {
		if t.slots[i] != nil {
			continue
		}
		into := b.c.ring.take()
		if into == nil && i > 0 {
			return
		}
		if into == nil {
			into, _ = b.c.ring.await(context.Background())
		}
		if !b.recall(staged, into.bytes) {
			into.release()
			return
		}
		t.slots[i] = into
	}
}

// buffers gives the bytes of the batch's blocks, up to the first that it lacks.
func (t *batch) buffers(b *Blob) (buffers [][]byte) {
	for i, s := range t.slots {
		if s == nil {
			break
		}
		_, n := b.extent(t.blocks[i].index)
		buffers = append(buffers, s.bytes[:n])
	}
	return buffers
}

// writeBatch falls back to the page cache if a direct write fails.
func (b *Blob) writeBatch(t *batch) error {
	buffers := t.buffers(b)
	if len(buffers) == 0 {
		return nil
	}
	off, _ := b.extent(t.blocks[0].index)
	last := len(buffers) - 1
	endsFile := t.blocks[last].index == b.blocks.count-1
	if endsFile && !b.isUncutSince(t.cuts) { // This write would hide a cut.
		return errDamaged
	}
	if t.direct != nil {
		err := writeAligned(t.direct, t.file, buffers, off)
		if err == nil {
			return nil
		}
		if b.blame(); b.disk.Load().isSetAside() {
			return err
		}
		b.c.log.Warn("a direct write failed, so this file is written through the page cache", "cause", err)
		b.mu.Lock()
		b.directFailed = true
		b.mu.Unlock()
	}
	t.paged = true
	for _, buffer := range buffers {
		if _, err := t.file.WriteAt(buffer, off); err != nil {
			return err
		}
		off += int64(len(buffer))
	}
	return nil
}

// writeAligned writes whole pages with O_DIRECT. Only a file's end can be less, and that goes through the page cache.
func writeAligned(direct *directFile, buffered *os.File, buffers [][]byte, off int64) error {
	last := buffers[len(buffers)-1]
	tail := last[len(last)&^(page-1):]
	aligned := append(buffers[:len(buffers)-1:len(buffers)-1], last[:len(last)-len(tail)])
	var total int
	for _, buffer := range aligned {
		total += len(buffer)
	}
	if len(tail) > 0 { // First, or it would hide a cut that was made during the longer write.
		if _, err := buffered.WriteAt(tail, off+int64(total)); err != nil {
			return err
		}
	}
	n, err := unix.Pwritev(direct.fd, aligned, off)
	if err == nil && n < total {
		return io.ErrShortWrite
	}
	return err
}

// endBatch takes the result of the batch's write. Blocks that it did not get to stay staged.
func (b *Blob) endBatch(t *batch, err error) {
	defer t.close()
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	if b.removed {
		return
	}
	defer b.endChangeLocked()
	if err != nil && !errors.Is(err, errDamaged) {
		b.blame()
	}
	err = cmp.Or(b.inspectLocked(), err)
	if err != nil && !errors.Is(err, errDamaged) && !errors.Is(err, errNoDisk) {
		b.c.log.Error("cannot write to the cache, so these bytes will be fetched again; "+b.disk.Load().advice(), "cause", err)
	}

	if isLast, window := b.settleBatch(t, err); isLast && b.finishFileLocked(window) {
		b.mu.Lock()
		b.doubtBlocksLocked(b.size)
		b.unlock()
	}
}

// settleBatch reports whether the batch has made the file whole.
func (b *Blob) settleBatch(t *batch, err error) (isLast, window bool) {
	b.mu.Lock()
	defer b.unlock()
	wasCut := errors.Is(err, errDamaged) || b.cuts != t.cuts
	wrote := false
	for i, staged := range t.blocks {
		staged.flushing = false
		switch {
		case b.stagedLocked(staged.index) != staged || t.slots[i] == nil || wasCut:
		case err != nil:
			b.writeFailure = err
			b.directFailed = true
			b.loseLocked(staged)
		default:
			b.keepRecentLocked(staged)
			b.unstageLocked(staged)
			b.blocks.find(staged.index).paged = t.paged
			b.shareSumLocked(staged.index, staged.sum)
			b.markDirtyLocked()
			b.unsynced = true
			wrote = true
		}
	}
	isLast = wrote && b.completeLocked() && b.isWrittenLocked()
	if isLast {
		b.announceLocked(Completed)
		b.wakeFollowersLocked()
	}
	return isLast, b.window
}

func (t *batch) close() {
	t.direct.release()
	for _, s := range t.slots {
		if s != nil {
			s.release()
		}
	}
}
