package cache

// How a hold's bytes are read, wherever they are: in a slot, lent, or in the file.

import (
	"context"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"
)

var errWithdrawn = errors.New("the bytes were withdrawn from the cache before they were read")

// A part is the bytes of a span that lie in one block, and where those are.
type part struct {
	block   int
	off, n  int64
	inBlock int64        // Where it starts in its block.
	slot    *slot        // Retained, if it is in one.
	lent    *stagedBlock // If it is lent.
	staged  bool         // The file lacks it.
	paged   bool         // The page cache has had it, so it is best read that way.
}

func (p part) isInMemory() bool { return p.slot != nil || p.lent != nil }

// locate finds the first part of [off, end). It fails, and so does Intact from then on, if the cache no longer has it.
func (h *Hold) locate(off, end int64) (part, error) {
	b := h.b
	i := int(off / b.c.blockSize)
	start, size := b.extent(i)
	p := part{block: i, off: off, n: min(end, start+size) - off, inBlock: off - start}
	need := p.inBlock + p.n

	b.mu.Lock()
	defer b.mu.Unlock()
	staged, inMap := b.stagedLocked(i), b.blocks.get(i)
	switch {
	case staged != nil && staged.slot == nil:
		p.lent = staged
		p.staged = true
	case staged != nil && staged.have >= need:
		p.slot = staged.slot.retain()
		p.staged = true
	case b.recent[i].slot != nil:
		p.slot = b.recent[i].slot.retain()
	case inMap.state == readable:
		p.paged = inMap.paged
	case b.landed[i] >= need:
		p.paged = true
	default:
		return p, h.lose()
	}
	return p, nil
}

func (h *Hold) lose() error {
	h.lost.Store(true)
	return errWithdrawn
}

// ReadAt reads bytes of a filled hold, at the blob's own offsets. Those that are in the
// file come through the page cache. Ask Intact before trusting them.
func (h *Hold) ReadAt(buf []byte, off int64) (n int, err error) {
	end := off + int64(len(buf))
	if off < h.off || end > h.end {
		return 0, fmt.Errorf("bytes %d to %d are not held", off, end)
	}
	for n < len(buf) {
		p, err := h.locate(off+int64(n), end)
		if err == nil {
			err = h.readPart(p, buf[n:][:p.n])
		}
		if err != nil {
			return n, err
		}
		n += int(p.n)
	}
	return n, nil
}

func (h *Hold) readPart(p part, buf []byte) error {
	if !p.isInMemory() {
		_, err := h.b.File().ReadAt(buf, p.off)
		return err
	}
	s, err := h.slotOf(context.Background(), p)
	if err != nil {
		return err
	}
	defer s.release()
	copy(buf, s.bytes[p.inBlock:])
	return nil
}

// slotOf gives a slot, which needs one release, that has a part which is in memory.
func (h *Hold) slotOf(ctx context.Context, p part) (*slot, error) {
	if p.slot != nil {
		return p.slot, nil
	}
	s, err := h.b.c.ring.await(ctx)
	if err != nil {
		return nil, err
	}
	return h.recallInto(s, p)
}

// recallInto copies a lent part's block into a slot, unless that is nil.
func (h *Hold) recallInto(s *slot, p part) (*slot, error) {
	if s == nil {
		return nil, errNoSlot
	}
	if !h.b.recall(p.lent, s.bytes) {
		s.release()
		return nil, h.lose()
	}
	return s, nil
}

// A Piece is some of a hold's bytes.
type Piece struct {
	Size int
	// Bytes is nil for a piece that is to be read from the blob's file.
	Bytes []byte
	// Offset is where Bytes lie in the cache's Memory.
	Offset int64
}

// Pieces says where the bytes of a filled hold are, in order. They stay there until it is released,
// so it suits a hold of a block or two. With direct, those in the file are read into memory, past the
// page cache, if the disk allows. Ask Intact before trusting them.
func (h *Hold) Pieces(ctx context.Context, direct bool) ([]Piece, error) {
	for {
		pieces, err := h.tryPieces(ctx, direct)
		if !errors.Is(err, errNoSlot) {
			return pieces, err
		}
		// Holds that each kept one slot and waited for a second could take the whole ring.
		h.releaseSlots()
		spare, err := h.b.c.ring.await(ctx)
		if err != nil {
			return nil, err
		}
		spare.release()
	}
}

var errNoSlot = errors.New("no slot is free")

func (h *Hold) tryPieces(ctx context.Context, direct bool) (pieces []Piece, err error) {
	for off := h.off; off < h.end; {
		p, err := h.locate(off, h.end)
		if err != nil {
			return nil, err
		}
		if p.staged && !h.ForFollower {
			h.b.markAsked(p.block)
		}
		s := p.slot
		switch {
		case p.lent != nil:
			s, err = h.recallInto(h.b.c.ring.take(), p)
		case s == nil && direct && !p.paged:
			s, err = h.b.readDirect(ctx, p)
		}
		if err != nil {
			return nil, err
		}
		piece := Piece{Size: int(p.n)}
		if s != nil {
			h.slots = &heldSlot{s, h.slots}
			piece.Bytes = s.bytes[p.inBlock:][:p.n]
			piece.Offset = s.offset() + p.inBlock
		}
		pieces = append(pieces, piece)
		off += p.n
	}
	return pieces, nil
}

// A heldSlot is a link in the list of a hold's slots.
type heldSlot struct {
	*slot
	next *heldSlot
}

func (h *Hold) releaseSlots() {
	for ; h.slots != nil; h.slots = h.slots.next {
		h.slots.release()
	}
}

func (b *Blob) markAsked(i int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if staged := b.stagedLocked(i); staged != nil {
		staged.wasAsked = true
	}
}

// readDirect reads a part into a slot, at its place in its block. It gives nil if the page cache must serve.
func (b *Blob) readDirect(ctx context.Context, p part) (*slot, error) {
	d := b.disk.Load()
	if !d.isDirect() {
		return nil, nil
	}
	select {
	case d.reads <- struct{}{}:
	default: // Only now is ctx asked, since a mount's contexts cost nothing until they are.
		select {
		case d.reads <- struct{}{}:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	defer func() { <-d.reads }()
	direct, err := b.openDirect()
	if err != nil {
		return nil, nil
	}
	defer direct.release()
	s := b.c.ring.take()
	if s == nil {
		return nil, nil
	}
	from := p.inBlock &^ (page - 1)
	to := (p.inBlock + p.n + page - 1) &^ (page - 1)
	got, err := unix.Pread(direct.fd, s.bytes[from:to], p.off-p.inBlock+from)
	if err != nil || from+int64(got) < p.inBlock+p.n { // A read through the page cache meets the fault too, and reports it.
		s.release()
		return nil, nil
	}
	return s, nil
}

// Copy writes all of a filled hold to w, and leaves no copy in the page cache if the disk allows. Ask Intact before trusting it.
func (h *Hold) Copy(ctx context.Context, w io.Writer) error {
	size := h.b.c.blockSize
	for off := h.off; off < h.end; off += size - off%size {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := h.copyPart(ctx, w, off); err != nil {
			return err
		}
	}
	return nil
}

func (h *Hold) copyPart(ctx context.Context, w io.Writer, off int64) error {
	p, err := h.locate(off, h.end)
	if err != nil {
		return err
	}
	var s *slot
	switch {
	case p.isInMemory():
		s, err = h.slotOf(ctx, p)
	case !p.paged:
		s, err = h.b.readDirect(ctx, p)
	}
	if err != nil {
		return err
	}
	if s != nil {
		defer s.release()
		_, err = w.Write(s.bytes[p.inBlock:][:p.n])
		return err
	}
	buf := checkBuffers.Get().(*[256 << 10]byte)
	defer checkBuffers.Put(buf)
	n, err := io.CopyBuffer(struct{ io.Writer }{w}, io.NewSectionReader(h.b.File(), p.off, p.n), buf[:])
	if err == nil && n < p.n {
		return io.ErrUnexpectedEOF
	}
	return err
}

// Settle returns once the bytes of a filled hold are in the blob's file, for a reader that can
// read only that. If they have been withdrawn instead, Intact says no.
func (h *Hold) Settle(ctx context.Context) error {
	for off := h.off; off < h.end; {
		unstaged := h.b.unstaged.next()
		p, err := h.locate(off, h.end)
		if err != nil {
			return nil
		}
		if p.slot != nil {
			p.slot.release()
		}
		if !p.staged {
			off += p.n
			continue
		}
		select {
		case <-unstaged:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}
