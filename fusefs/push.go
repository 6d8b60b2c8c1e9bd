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

// A crawl is what a node's READs have shown.
type crawl struct {
	underWay []*span
	lastBulk time.Time // When a READ of more than a page last ended.
	ends     [8]int64  // Where the latest single pages ended.
}

type span struct{ off, end int64 }

func (s span) bulk() bool { return s.end-s.off > int64(os.Getpagesize()) }

// reading notes a READ until the result is called.
func (k *kernel) reading(n *node, off, size int64) (done func()) {
	s := &span{off, off + size}
	k.mu.Lock()
	defer k.mu.Unlock()
	n.underWay = append(n.underWay, s)
	return func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		if n.underWay = slices.DeleteFunc(n.underWay, func(other *span) bool { return other == s }); s.bulk() {
			n.lastBulk = time.Now()
		}
	}
}

// clearUpTo gives how far a push from one offset towards another may go.
//
// A push waits, unkillably, for the lock of each page, which a READ of that page
// holds. So it is made while its reader still waits, only goes forward, stops
// short of other READs, and keeps away while the kernel's own read-ahead, which
// locks pages well before their READ arrives, is at work.
func (c *crawl) clearUpTo(from, to int64) int64 {
	if time.Since(c.lastBulk) < pushQuiet {
		return from
	}
	for _, other := range c.underWay {
		if other.bulk() {
			return from
		} else if other.end > from {
			to = min(to, other.off)
		}
	}
	return to
}

// pushAhead is called before the single page at off is answered, and fails only if that
// page cannot be had. The caller has no hold: a keeper lets no new daemon in while one of
// the old daemon's holds lasts, so to wait with one is to wait for ever.
func (k *kernel) pushAhead(ctx context.Context, h *handle, off int64) error {
	n, page := h.node, int64(os.Getpagesize())
	from := off + page
	k.mu.Lock()
	to := n.clearUpTo(from, min(n.size/page*page, from-from%pushBytes+pushBytes))
	if stream := slices.Index(n.ends[:], off); stream < 0 || off == 0 {
		copy(n.ends[1:], n.ends[:])
		n.ends[0], to = from, from
	} else {
		n.ends[stream] = max(from, to)
	}
	k.mu.Unlock()
	if to <= from {
		return nil
	}
	own, err := h.file.Await(ctx, off, page)
	if err != nil {
		return err
	}
	own.Release()
	k.push(ctx, h, from, to)
	return nil
}

// push puts a span of the file into the page cache, if it still may once the bytes are there.
func (k *kernel) push(ctx context.Context, h *handle, from, to int64) {
	n := h.node
	hold, err := h.file.Await(ctx, from, to-from)
	if err != nil {
		return // The reader meets the error if it gets that far.
	}
	defer hold.Release()
	buf := pushBuffers.Get().(*[pushBytes]byte)
	defer pushBuffers.Put(buf)
	if bytes, ok := hold.(Copy); ok {
		copy(buf[:], bytes)
	} else if _, err := h.file.Local().ReadAt(buf[:to-from], from); !hold.Intact(err) || err != nil {
		return
	}
	k.mu.Lock()
	to = n.clearUpTo(from, to)
	k.mu.Unlock()
	if to > from && k.pushing.TryRLock() {
		defer k.pushing.RUnlock()
		k.server.InodeNotifyStoreCache(n.id, from, buf[:to-from])
	}
}
