package cache

// A direct Writer stages each block: it fills a slot of the ring, where the bytes can be read
// at once. The blob's flusher writes the block to the file later (see flush.go).

import (
	"context"
	"fmt"
)

// A stagedBlock has bytes that are not in the file yet. Its blob's mu guards it.
type stagedBlock struct {
	index    int
	slot     *slot     // Nil while it is lent.
	lender   *Follower // Whose pages have it while it is lent.
	unpin    func()    // Nil unless those pages are pinned.
	have     int64
	sum      uint64 // Zero until it is whole.
	disk     *disk
	owed     int64 // Its part of that disk's unwritten bytes.
	urgent   bool  // A load waits for its Writer.
	wasAsked bool  // A reader has had it put into the mount's pages.
	flushing bool
}

func (s *stagedBlock) isWhole() bool { return s.sum != 0 }

// A staging is a blob's staged blocks. It exists only while there are some, or their flusher runs.
type staging struct {
	blocks         map[int]*stagedBlock
	inSlots        []*stagedBlock // The whole ones, oldest first, and perhaps some that have left since.
	atRisk, pinned []*stagedBlock // Likewise, those that are lent.
	whole          int
	backlog        int // The blob's part of the ring's.
	flushing       bool
	pace           writePace
}

func (b *Blob) stagedLocked(i int) *stagedBlock {
	if b.staging == nil {
		return nil
	}
	return b.staging.blocks[i]
}

// isWrittenLocked reports whether every readable block is in the file.
func (b *Blob) isWrittenLocked() bool { return b.staging == nil || b.staging.whole == 0 }

// Buffer gives memory to read the next bytes into, so that a Write of its start copies nothing.
// It is nil if they go straight to the file. It waits while the disk is too far behind.
func (w *Writer) Buffer(ctx context.Context) ([]byte, error) {
	b := w.b
	if w.staged == nil && w.off < w.end && w.off%b.c.blockSize == 0 && w.mayStage() {
		if err := w.awaitBacklog(ctx); err != nil {
			return nil, err
		}
		w.stage()
	}
	if w.staged == nil {
		return nil, nil
	}
	start, n := b.extent(w.staged.index)
	return w.slot.bytes[w.off-start : n], nil
}

// mayStage is false for a sealed blob, since a direct write would take pages from under its mappings.
func (w *Writer) mayStage() bool {
	b := w.b
	if !w.Direct || !b.disk.Load().isDirect() {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return !b.sealed && !b.window && !b.directFailed
}

// awaitBacklog lets a blob have two blocks waiting whatever the others have, so that a slow disk holds up only its own files.
func (w *Writer) awaitBacklog(ctx context.Context) error {
	b, r := w.b, w.b.c.ring
	most := int32(fullBacklog)
	if w.Background {
		most = pullBacklog
	}
	hasRoom := func() bool { return r.backlog.Load() < most || b.backlog() < 2 }
	for !hasRoom() {
		freed := r.freed.next()
		if hasRoom() {
			break
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

func (b *Blob) backlog() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.staging == nil {
		return 0
	}
	return b.staging.backlog
}

// stage begins the next block in a slot. With none free, or with a block that is there already, it does nothing.
func (w *Writer) stage() {
	b := w.b
	i := int(w.off / b.c.blockSize)
	s := b.c.ring.takeToStage() // Before the lock, since a slot's first use is slow.
	if s == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.blocks.get(i).state >= unchecked {
		s.unstage()
		return
	}
	w.slot = s.retain() // The block may be withdrawn while a body is still being read into it.
	w.staged = &stagedBlock{index: i, slot: s, disk: w.disk, urgent: !w.Background}
	if w.fresh[i] {
		delete(w.fresh, i)
		w.staged.owed = b.footprint(i)
	}
	if b.staging == nil {
		b.staging = &staging{blocks: map[int]*stagedBlock{}}
	}
	b.staging.blocks[i] = w.staged
}

// stagePart adds the next bytes to the staged block.
func (w *Writer) stagePart(part []byte) error {
	b, staged := w.b, w.staged
	start, n := b.extent(staged.index)
	if room := w.slot.bytes[w.off-start:]; &room[0] != &part[0] {
		copy(room, part)
	}
	_, _ = w.hash.Write(part) // It never fails.
	w.off += int64(len(part))

	b.mu.Lock()
	defer b.unlock()
	if b.cuts != w.cuts {
		return errDamaged
	}
	staged.have = w.off - start
	if staged.have == n {
		b.finishStagedLocked(staged, nonZero(w.hash.Sum64()))
		w.hash.Reset()
		w.leaveSlot()
	}
	b.wakeLocked(staged.index)
	return nil
}

func (w *Writer) leaveSlot() {
	w.slot.release()
	w.slot = nil
	w.staged = nil
}

// finishStagedLocked makes a staged block readable, and hands it to the flusher.
func (b *Blob) finishStagedLocked(staged *stagedBlock, sum uint64) {
	g := b.staging
	staged.sum = sum
	g.whole++
	g.backlog++
	b.c.ring.backlog.Add(1)
	g.inSlots = append(g.inSlots, staged)
	b.vouchLocked(staged.index, sum)
	if !g.flushing {
		g.flushing = true
		b.c.tasks.Go(b.flush)
	}
}

// abandonStaged ends a block that its Writer leaves unfinished. A reader may have been
// told of its first bytes, so those go to the file.
func (w *Writer) abandonStaged() {
	b, staged := w.b, w.staged
	defer w.leaveSlot()
	start, _ := b.extent(staged.index)
	var err error
	if staged.have > 0 { // Only this Writer changes it.
		err = w.writeAt(w.slot.bytes[:staged.have], start)
	}

	b.mu.Lock()
	defer b.unlock()
	if b.stagedLocked(staged.index) != staged {
		return
	}
	if staged.have == 0 && staged.owed > 0 {
		b.setLocked(staged.index, absent)
	}
	if staged.have > 0 && err == nil && b.cuts == w.cuts {
		b.landPartLocked(staged.index, staged.have)
	}
	b.unstageLocked(staged)
}

// unstageLocked forgets a staged block, which is in the file now or never will be.
func (b *Blob) unstageLocked(staged *stagedBlock) {
	g := b.staging
	delete(g.blocks, staged.index)
	staged.disk.unwritten.Add(-staged.owed)
	if staged.isWhole() {
		g.whole--
	}
	if staged.slot != nil {
		b.emptySlotLocked(staged)
	} else {
		staged.lender.endLoanLocked(staged)
	}
	if len(g.blocks) == 0 && !g.flushing {
		b.staging = nil
	}
	b.unstaged.raise()
}

func (b *Blob) emptySlotLocked(staged *stagedBlock) {
	if staged.isWhole() {
		b.staging.backlog--
		b.c.ring.backlog.Add(-1)
	}
	staged.slot.unstage()
	staged.slot = nil
}

// loseLocked withdraws a whole staged block that cannot reach the file. What was read of it was right, so no epoch begins.
func (b *Blob) loseLocked(staged *stagedBlock) {
	if b.stagedLocked(staged.index) == staged {
		b.setLocked(staged.index, reserved)
	}
}

// Flush returns once every readable block is in the file, or has been withdrawn. It gives
// the error of a write that failed meanwhile. Commit then makes the blocks survive a restart.
func (b *Blob) Flush(ctx context.Context) error {
	for {
		unstaged := b.unstaged.next()
		b.mu.Lock()
		written, failure := b.isWrittenLocked(), b.writeFailure
		isComplete := b.completeLocked()
		b.mu.Unlock()
		if written && (failure == nil || isComplete) {
			return nil
		}
		if written {
			return b.errWrite(failure)
		}
		select {
		case <-unstaged:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (b *Blob) errWrite(cause error) error {
	return fmt.Errorf("write to the cache: %w; %s", cause, b.disk.Load().advice())
}
