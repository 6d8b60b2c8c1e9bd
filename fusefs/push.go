package fusefs

import (
	"context"
	"os"
	"slices"
	"sync"
)

// A mapping with MADV_RANDOM gets no read-ahead from the kernel, so each page
// costs a round trip to the daemon. llama.cpp's NUMA mode maps that way, and then
// reads in order. When single pages come in order, the daemon puts the following
// ones into the page cache itself.

const pushBytes = 1 << 20

var pushBuffers = sync.Pool{New: func() any { return new([pushBytes]byte) }}

type span struct{ off, end int64 }

// reading notes a READ until the result is called.
func (k *kernel) reading(n *node, off, size int64) (done func()) {
	s := &span{off, off + size}
	k.mu.Lock()
	defer k.mu.Unlock()
	n.reads = append(n.reads, s)
	return func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		n.reads = slices.DeleteFunc(n.reads, func(other *span) bool { return other == s })
	}
}

// pushAhead is called before the single page at off is answered.
//
// A push waits for the lock of each page, which a READ of that page holds. So it
// is made while its reader still waits, stops short of other READs, and only goes
// forward, which leaves no cycle to wait in.
func (k *kernel) pushAhead(ctx context.Context, h *handle, off int64) {
	n, page := h.node, int64(os.Getpagesize())
	from := off + page
	to := min(n.size/page*page, from-from%pushBytes+pushBytes)
	k.mu.Lock()
	stream := slices.Index(n.crawls[:], off)
	if stream < 0 || off == 0 {
		copy(n.crawls[1:], n.crawls[:])
		n.crawls[0], to = from, 0
	} else {
		n.crawls[stream] = max(from, to)
	}
	k.mu.Unlock()
	if to <= from {
		return
	}
	hold, err := h.file.Await(ctx, from, to-from)
	if err != nil {
		return // The reader meets the error if it gets that far.
	}
	defer hold.Release()
	buf := pushBuffers.Get().(*[pushBytes]byte)
	defer pushBuffers.Put(buf)
	if _, err := h.file.Local().ReadAt(buf[:to-from], from); err != nil || !hold.Intact() {
		return
	}
	k.mu.Lock()
	for _, other := range n.reads {
		if other.end > from {
			to = min(to, other.off)
		}
	}
	k.mu.Unlock()
	if to > from && k.pushing.TryRLock() {
		defer k.pushing.RUnlock()
		k.server.InodeNotifyStoreCache(n.id, from, buf[:to-from])
	}
}
