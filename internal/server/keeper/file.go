package keeper

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"time"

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
	under       *session   // The daemon that opened it last,
	id          uint64     // and its ID there.
	local, sums *os.File
	size, block int64
	closed      bool
}

// Open implements fusefs.Backend.
func (k *Keeper) Open(ctx context.Context, req fusefs.OpenRequest) (fusefs.File, error) {
	f := &file{k: k, req: req, opening: make(chan struct{}, 1)}
	err := k.withDaemon(ctx, func(s *session) error {
		_, err := f.openUnder(ctx, s)
		return err
	})
	if err != nil {
		return nil, err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.files[f] = true
	return f, nil
}

func (f *file) openedBy() (*session, uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.under, f.id
}

var errChangedWhileAway = errors.New("the file changed at the source while the daemon was away; open it again")

// openUnder gives the file's ID in a session, and opens it there first if need be.
func (f *file) openUnder(ctx context.Context, s *session) (uint64, error) {
	if under, id := f.openedBy(); under == s {
		return id, nil
	}
	select {
	case f.opening <- struct{}{}:
		defer func() { <-f.opening }()
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
	under, id := f.openedBy()
	if under == s {
		return id, nil
	}

	again := under != nil
	answer, err := s.call(ctx, message{
		Op: opOpen, Path: f.req.Path, Version: f.req.Version, Sealed: f.req.Sealed, Warm: f.req.Warm && !again, Again: again,
		Direct: f.req.Direct, Own: f.req.Own, User: f.req.By.User, PID: f.req.By.PID, Process: f.req.By.Name,
	})
	if again && errors.Is(err, fusefs.ErrStale) {
		return 0, errChangedWhileAway
	}
	if err != nil {
		return 0, err
	}
	unused, ok := f.adopt(s, answer)
	closeAll(unused)
	if !ok {
		s.end(answer.ID)
		return 0, errBadAnswer
	}
	return answer.ID, nil
}

// adopt takes a daemon's answer to an open, and gives the descriptors that are left to close.
//
// A new daemon may have made a new cache file, so a lazy open takes that one. No hold
// is on the old one by then. A sealed open keeps its own, which the kernel is reading.
func (f *file) adopt(s *session, answer *message) (unused []*os.File, ok bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	again := f.under != nil
	resized := again && answer.Size != f.size
	if f.closed || len(answer.files) == 0 || resized {
		return answer.files, false
	}
	f.under = s
	f.id = answer.ID
	if again && f.req.Sealed {
		return answer.files, true
	}

	unused = []*os.File{f.local, f.sums}
	f.local = answer.files[0]
	f.sums = nil
	if len(answer.files) > 1 {
		f.sums = answer.files[1]
	}
	f.size = answer.Size
	f.block = answer.Block
	return unused, true
}

// Local implements fusefs.File.
func (f *file) Local() *os.File {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.local
}

// Await implements fusefs.File. Bytes that are cached do not wait for a daemon that is away or late.
func (f *file) Await(ctx context.Context, off, n int64) (fusefs.Hold, error) {
	if s := f.k.current(); s == nil || s.late.Load() {
		if bytes := f.copy(off, n); bytes != nil {
			return bytes, nil
		}
	}
	ctx, stopWaiting := context.WithCancelCause(ctx)
	var copying sync.Mutex // Waits that each had one copy and asked for a second could take all that there may be.
	tryCopy := func() {
		copying.Lock()
		defer copying.Unlock()
		if ctx.Err() != nil {
			return
		}
		bytes := f.copy(off, n)
		if bytes == nil {
			return
		}
		stopWaiting(bytes)
		if cause, _ := errors.AsType[*copied](context.Cause(ctx)); cause != bytes { // The wait had ended already.
			bytes.Release()
		}
	}

	held, err := f.awaitDaemon(ctx, off, n, tryCopy)
	stopWaiting(nil)
	if bytes, wasCopied := errors.AsType[*copied](context.Cause(ctx)); wasCopied {
		if errors.Is(err, bytes) {
			return bytes, nil
		}
		bytes.Release()
	}
	if err != nil {
		return nil, err
	}
	return held, nil
}

// awaitDaemon gets a hold from one daemon after another. It calls tryCopy when one is late, or has gone.
func (f *file) awaitDaemon(ctx context.Context, off, n int64, tryCopy func()) (held *hold, err error) {
	err = f.k.withDaemon(ctx, func(s *session) (err error) {
		timer := time.AfterFunc(lateAfter, tryCopy)
		defer timer.Stop()
		id, err := f.openUnder(ctx, s)
		opened := err == nil
		if opened {
			held, err = takeHold(ctx, s, message{Op: opAwait, Of: id, Off: off, N: n})
		}
		if err == nil {
			return nil
		}
		if _, ok := errors.AsType[*copied](err); ok {
			s.late.Store(true)
			return err
		}
		// A refusal stands, since the daemon may have condemned the bytes.
		refused := opened && !errors.Is(err, errGone) && !errors.Is(err, errHung)
		if !refused {
			tryCopy()
		}
		return cmp.Or(context.Cause(ctx), err)
	})
	return held, err
}

// Close implements fusefs.File.
func (f *file) Close() {
	f.k.mu.Lock()
	delete(f.k.files, f)
	f.k.mu.Unlock()

	f.mu.Lock()
	f.closed = true
	descriptors := []*os.File{f.local, f.sums}
	under, id := f.under, f.id
	f.mu.Unlock()
	closeAll(descriptors)
	under.end(id)
}
