package object

import (
	"context"
	"fmt"
	"sync"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/prefetch"
)

// A Handle is one user's part in an object, until Close. It is safe for concurrent use.
type Handle struct {
	File revision.File

	table     *Table
	object    *object
	forReader bool

	mu     sync.Mutex // Guards the fields below.
	wants  map[*Want]bool
	closed bool
}

// Blob is the object's blob. Read only what Await has returned, unless it is sealed.
func (h *Handle) Blob() *cache.Blob { return h.object.blob }

// Info describes the blob now.
func (h *Handle) Info() cache.Info { return h.object.blob.Info() }

// Clone gives a second handle, for work that outlives the first, which must still be open.
func (h *Handle) Clone() *Handle {
	clone := &Handle{File: h.File, table: h.table}
	h.object.add(clone)
	return clone
}

// Close drops the handle's wants. Fetches that they started carry on.
func (h *Handle) Close() {
	h.mu.Lock()
	wants := h.wants
	h.wants = nil
	h.closed = true
	h.mu.Unlock()
	for w := range wants {
		w.queued.Drop()
	}
	h.table.release(h)
}

// A Want asks for a span until it is there, has failed, or is dropped with its handle or by itself.
type Want struct {
	handle *Handle
	queued *prefetch.Want
}

// Want asks for bytes [off, off+n), cut to the file's size. On a closed handle it asks for nothing.
func (h *Handle) Want(off, n int64, class prefetch.Class) *Want {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		n = 0
	}
	w := &Want{h, h.object.job.Want(off, n, class)}
	if h.wants == nil {
		h.wants = map[*Want]bool{}
	}
	h.wants[w] = true
	return w
}

// Done is closed when the span has arrived, or the want has failed or been dropped.
func (w *Want) Done() <-chan struct{} { return w.queued.Done() }

// Drop withdraws the want. Fetches that it started carry on.
func (w *Want) Drop() {
	w.queued.Drop()
	w.handle.mu.Lock()
	defer w.handle.mu.Unlock()
	delete(w.handle.wants, w)
}

// Wait returns when the span has arrived or failed, or ctx has ended, and drops the want.
func (w *Want) Wait(ctx context.Context) error {
	defer w.Drop()
	select {
	case <-w.Done():
		return w.handle.failed(w.queued.Err())
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (h *Handle) failed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("read %s: %w", h.File.MountPath(), err)
}

// Await returns once bytes [off, off+n) can be read through the hold, and they stay so until it
// is released. Cancelling ctx ends this wait only: the fetch belongs to the queue,
// since other readers may want the same blocks. asked, unless nil, is called once the
// reader's own bytes have been asked for, to add what comes after them.
func (h *Handle) Await(ctx context.Context, off, n int64, asked func(blocked bool)) (*cache.Hold, error) {
	if asked == nil {
		asked = func(bool) {}
	}
	hold := h.Blob().Hold(off, n) // First, so that a window cannot drop a block as it lands.
	if hold.Ready() {
		asked(false)
		return hold, nil
	}
	for first := true; ; first = false {
		want := h.object.job.Want(off, n, prefetch.Blocked)
		if first {
			asked(true)
		}
		var err error
		select {
		case <-hold.Filled():
		case <-want.Done():
			err = want.Err()
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
		want.Drop()
		if hold.Ready() {
			return hold, nil
		}
		if err != nil {
			hold.Release()
			return nil, h.failed(err)
		}
		// Blocks landed and were withdrawn again as damaged.
	}
}
