package keeper

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	"stoke.dev/stoke/fusefs"
)

// lateAfter is how long a read waits on the daemon before it looks for itself.
const lateAfter = 500 * time.Millisecond

// A file is one open, under one daemon after another.
type file struct {
	k       *Keeper
	req     fusefs.OpenRequest
	opening chan struct{} // Held while it is opened under a new daemon.

	mu          sync.Mutex // Guards the fields below.
	under       *session
	id          uint64
	local, sums *os.File
	size, block int64
	closed      bool
}

// Open implements fusefs.Backend.
func (k *Keeper) Open(ctx context.Context, req fusefs.OpenRequest) (fusefs.File, error) {
	f := &file{k: k, req: req, opening: make(chan struct{}, 1)}
	if err := k.withDaemon(ctx, func(s *session) error { _, err := f.openUnder(ctx, s); return err }); err != nil {
		return nil, err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.files[f] = true
	return f, nil
}

// openUnder gives the file's ID in a session.
//
// A new daemon may have made a new cache file, so a lazy open takes that one. No hold
// is on the old one by then. A sealed open keeps its own, which the kernel is reading.
func (f *file) openUnder(ctx context.Context, s *session) (uint64, error) {
	f.mu.Lock()
	under, id := f.under, f.id
	f.mu.Unlock()
	if under == s {
		return id, nil
	}
	select {
	case f.opening <- struct{}{}:
		defer func() { <-f.opening }()
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
	f.mu.Lock()
	under, id = f.under, f.id
	f.mu.Unlock()
	if under == s {
		return id, nil
	}

	again := under != nil
	m, err := s.call(ctx, message{Op: opOpen, Path: f.req.Path, Version: f.req.Version, Sealed: f.req.Sealed, Warm: f.req.Warm && !again, Again: again})
	if errors.Is(err, fusefs.ErrStale) && again {
		return 0, errors.New("the file changed at the source while the daemon was away; open it again")
	} else if err != nil {
		return 0, err
	}
	defer func() { m.closeFiles() }()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed || len(m.files) == 0 || again && m.Size != f.size {
		go s.end(m.ID)
		return 0, errBadAnswer
	}
	if f.under, f.id = s, m.ID; !again || !f.req.Sealed {
		m.files = append(m.files, nil)
		f.local, f.sums, m.files = m.files[0], m.files[1], []*os.File{f.local, f.sums}
		f.size, f.block = m.Size, m.Block
	}
	return f.id, nil
}

// Local implements fusefs.File.
func (f *file) Local() *os.File {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.local
}

// Await implements fusefs.File.
func (f *file) Await(ctx context.Context, off, n int64) (fusefs.Hold, error) {
	if s := f.k.current(); s == nil || s.late.Load() {
		if bytes := f.copy(off, n); bytes != nil {
			return bytes, nil
		}
	}
	ctx, found := context.WithCancelCause(ctx)
	defer found(nil)
	look := func() {
		if bytes := f.copy(off, n); bytes != nil {
			found(copied{bytes})
		}
	}
	var h *hold
	err := f.k.withDaemon(ctx, func(s *session) error {
		defer time.AfterFunc(lateAfter, look).Stop()
		id, err := f.openUnder(ctx, s)
		var m *message
		if err == nil {
			m, err = s.call(ctx, message{Op: opAwait, Of: id, Off: off, N: n})
		}
		if err == nil && s.hold() {
			h = &hold{s, m.ID}
			return nil
		}
		if _, ok := errors.AsType[copied](err); ok {
			s.late.Store(true)
		} else if err == nil || errors.Is(err, errGone) || id == 0 {
			look()
		}
		return cmp.Or(context.Cause(ctx), err, errGone)
	})
	if c, ok := errors.AsType[copied](err); ok {
		return c.bytes, nil
	} else if err != nil {
		return nil, err
	}
	return h, nil
}

// copied ends a wait whose bytes were found without the daemon.
type copied struct{ bytes fusefs.Copy }

func (copied) Error() string { return "the bytes were cached already" }

// copy reads cached bytes with no hold, or gives nil. Anything may be happening to the
// file, so each block is copied first, and the copy is checked against its hash.
func (f *file) copy(off, n int64) fusefs.Copy {
	f.mu.Lock()
	local, sums, size, block := f.local, f.sums, f.size, f.block
	f.mu.Unlock()
	if sums == nil || block <= 0 {
		return nil
	}
	lo, hi := off/block, (off+n+block-1)/block
	want := make([]byte, 8*(hi-lo))
	if _, err := sums.ReadAt(want, 8*lo); err != nil {
		return nil
	}
	var bytes []byte
	for i := range hi - lo {
		sum, start := binary.LittleEndian.Uint64(want[8*i:]), (lo+i)*block
		if sum == 0 {
			return nil
		}
		bytes = append(bytes, make([]byte, min(block, size-start))...)
		if _, err := local.ReadAt(bytes[i*block:], start); err != nil || max(xxhash.Sum64(bytes[i*block:]), 1) != sum {
			return nil
		}
	}
	return bytes[off-lo*block:][:n]
}

// Close implements fusefs.File.
func (f *file) Close() {
	f.k.mu.Lock()
	delete(f.k.files, f)
	f.k.mu.Unlock()
	f.mu.Lock()
	f.closed = true
	f.local.Close()
	f.sums.Close()
	under, id := f.under, f.id
	f.mu.Unlock()
	under.end(id)
}

type hold struct {
	s  *session
	id uint64
}

// Intact implements fusefs.Hold.
func (h *hold) Intact(readErr error) bool {
	ctx, cancel := context.WithTimeout(context.Background(), writeLimit)
	defer cancel()
	m, err := h.s.call(ctx, message{Op: opIntact, Of: h.id, Failed: readErr != nil})
	return err == nil && !m.Failed
}

// Release implements fusefs.Hold.
func (h *hold) Release() {
	h.s.holds.Done()
	h.s.end(h.id)
}
