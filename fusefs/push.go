package fusefs

import (
	"context"
	"os"
	"slices"
	"sync"
	"time"
)

// A mapping with MADV_RANDOM gets no read-ahead from the kernel, so each page
// costs a round trip to the daemon. llama.cpp's NUMA mode maps that way, and then
// reads in order. When single pages come in order, the daemon puts the following
// ones into the page cache itself.

const (
	pushBytes = 1 << 20
	pushQuiet = 250 * time.Millisecond
)

var pushBuffers = sync.Pool{New: func() any { return new([pushBytes]byte) }}

var pageSize = int64(os.Getpagesize())

// A readHistory is what a node's READs have shown.
type readHistory struct {
	mu         sync.Mutex // Guards the fields below.
	underWay   []*span
	lastBulk   time.Time // When a READ of more than a page last ended.
	streamEnds [8]int64  // For each of the latest runs of single pages, where its next READ would be.
}

type span struct{ off, end int64 }

func (s span) size() int64 { return s.end - s.off }
func (s span) bulk() bool  { return s.size() > pageSize }

// begin notes a READ until done is called.
func (r *readHistory) begin(off, size int64) (done func()) {
	s := &span{off, off + size}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.underWay = append(r.underWay, s)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.underWay = slices.DeleteFunc(r.underWay, func(other *span) bool { return other == s })
		if s.bulk() {
			r.lastBulk = time.Now()
		}
	}
}

// planPush notes a READ of the single page at off, and gives the span to push after it.
// That is empty unless the page continues a run.
func (r *readHistory) planPush(off, fileSize int64) span {
	from := off + pageSize
	r.mu.Lock()
	defer r.mu.Unlock()
	stream := slices.Index(r.streamEnds[:], off)
	if stream < 0 || off == 0 { // An unused entry is 0 too.
		copy(r.streamEnds[1:], r.streamEnds[:])
		r.streamEnds[0] = from
		return span{from, from}
	}
	lastWholePage := fileSize / pageSize * pageSize
	nextBoundary := from - from%pushBytes + pushBytes
	push := r.trimLocked(span{from, min(lastWholePage, nextBoundary)})
	r.streamEnds[stream] = push.end
	return push
}

// trim gives the start of a push that is safe now, which may be empty.
//
// A push waits, unkillably, for the lock of each page, which a READ of that page
// holds. So it is made while its reader still waits, only goes forward, stops
// short of other READs, and keeps away while the kernel's own read-ahead, which
// locks pages well before their READ arrives, is at work.
func (r *readHistory) trim(push span) span {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.trimLocked(push)
}

func (r *readHistory) trimLocked(push span) span {
	readingAhead := time.Since(r.lastBulk) < pushQuiet || slices.ContainsFunc(r.underWay, (*span).bulk)
	if readingAhead {
		return span{push.off, push.off}
	}
	for _, other := range r.underWay {
		if other.end > push.off {
			push.end = min(push.end, other.off)
		}
	}
	return span{push.off, max(push.off, push.end)}
}

// pushAhead is called before the single page at off is answered, and fails only if that
// page cannot be had. The caller has no hold: a keeper lets no new daemon in while one of
// the old daemon's holds lasts, so to wait with one is to wait for ever.
func (k *kernel) pushAhead(ctx context.Context, h *handle, off int64) error {
	ahead := h.node.reads.planPush(off, h.node.size)
	if ahead.size() == 0 {
		return nil
	}
	own, err := h.file.Await(ctx, off, pageSize)
	if err != nil {
		return err
	}
	own.Release()
	k.push(ctx, h, ahead)
	return nil
}

// push puts a span of the file into the page cache, if it still may once the bytes are there.
func (k *kernel) push(ctx context.Context, h *handle, ahead span) {
	hold, err := h.file.Await(ctx, ahead.off, ahead.size())
	if err != nil {
		return // The reader meets the error if it gets that far.
	}
	defer hold.Release()
	buf := pushBuffers.Get().(*[pushBytes]byte)
	defer pushBuffers.Put(buf)
	if bytes, ok := hold.(Copy); ok {
		copy(buf[:], bytes)
	} else {
		_, err := h.file.Local().ReadAt(buf[:ahead.size()], ahead.off)
		intact := hold.Intact(err)
		if err != nil || !intact {
			return
		}
	}

	ahead = h.node.reads.trim(ahead)
	if ahead.size() > 0 && k.pushing.TryRLock() {
		defer k.pushing.RUnlock()
		k.conn.InodeNotifyStoreCache(h.node.id, ahead.off, buf[:ahead.size()])
	}
}
