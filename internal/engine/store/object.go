package store

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

// An object is one version of one file while anyone reads or fetches it. All of
// them share its blob and its job, which is how each byte is fetched once.
type object struct {
	id      cache.ID
	size    int64
	blob    *cache.Blob
	job     *prefetch.Job
	latest  atomic.Pointer[use] // Where it is fetched from, and who pays.
	uses    []use               // The places that it has been opened through, the latest last.
	vetting chan struct{}       // Held while it is checked against its checksum.
	refs    int
	readers int      // The refs that are Files.
	reading *reading // From the first read until the last File closes.
}

// A use is an object as one revision has it. Several may share one, under other names.
type use struct {
	e    *entry
	file model.File
}

func (u use) path() string { return u.e.pathOf(u.file) }

func (o *object) use() use { return *o.latest.Load() }

// source gives where u comes from.
func (s *Store) source(u use) (origin.Source, origin.Object) {
	src, key := s.catalog.Locate(u.path())
	return src, origin.Object{Key: key, Version: u.file.Version, Size: u.file.Size}
}

// maxUses bounds the places that one object is asked for at.
const maxUses = 16

// streamFromAny is stream from the place that o was last opened through. Repos of a Hub
// share objects, so if that one has gone or is closed, another user's may serve.
func (s *Store) streamFromAny(ctx context.Context, o *object, r prefetch.Request) (io.ReadCloser, error) {
	first := o.use()
	body, err := s.stream(ctx, first, r)
	if !origin.IsPermanent(err) {
		return body, err
	}
	s.mu.Lock()
	others := slices.Clone(o.uses)
	s.mu.Unlock()
	for _, u := range slices.Backward(others) {
		if u.path() == first.path() && u.file.Version == first.file.Version {
			continue
		}
		body, otherErr := s.stream(ctx, u, r)
		if !origin.IsPermanent(otherErr) {
			o.latest.Store(&u)
			return body, otherErr
		}
	}
	return nil, err
}

// stream makes one attempt at a range: from a peer if there is one, unless a copy of
// the file has failed its checksum.
func (s *Store) stream(ctx context.Context, u use, r prefetch.Request) (io.ReadCloser, error) {
	if s.peers != nil && s.failures(u.path(), u.file.Version) == 0 {
		if body := s.peers(ctx, Ref{u.e.Name, u.e.Revision, u.file.Path, u.file.Size}, r); body != nil {
			return peerMeter{meter{body, s, u.e, true}}, nil
		}
	}
	src, obj := s.source(u)
	body, err := src.Read(ctx, obj, r.Offset, r.Bytes)
	if errors.Is(err, origin.ErrChanged) {
		s.catalog.Changed(u.path(), u.file.Version, false)
	}
	if err != nil {
		return nil, err
	}
	return meter{body, s, u.e, false}, nil
}

// acquire opens f for one user, who must call release. s.mu is held.
func (s *Store) acquire(e *entry, f model.File) (*object, error) {
	id := e.ids[f.Path]
	// Each user opens the blob, which makes the cache look the file over.
	blob, err := s.cache.Blob(id, f.Size)
	if err != nil {
		return nil, err
	}
	o := s.objects[id]
	if o != nil {
		blob.Close()
	} else {
		o = &object{id: id, size: f.Size, blob: blob, vetting: make(chan struct{}, 1)}
		o.job = s.queue.NewJob(blob, prefetch.Source{
			Origin: e.Source,
			Read: func(ctx context.Context, r prefetch.Request) (io.ReadCloser, error) {
				return s.streamFromAny(ctx, o, r)
			},
			Fill:    func(lo, hi int, class prefetch.Class) (*cache.Writer, error) { return s.reserve(o, lo, hi, class) },
			Fetched: func(t prefetch.Transfer) { s.fetched.add(Fetch{o.use().path(), t}) },
		})
		s.objects[id] = o
	}
	o.latest.Store(&use{e, f})
	o.uses = slices.DeleteFunc(o.uses, func(u use) bool { return u == use{e, f} })
	o.uses = append(o.uses[max(0, len(o.uses)+1-maxUses):], use{e, f})
	o.blob.SetWindow(e.Windowed)
	o.refs++
	return o, nil
}

// release ends one use. The object stays until its fetches have ended, so that
// they are not lost, and a new reader joins them.
func (s *Store) release(o *object) {
	s.mu.Lock()
	o.refs--
	last := o.refs == 0
	s.mu.Unlock()
	if !last {
		return
	}
	o.job.WhenIdle(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if o.refs == 0 && s.objects[o.id] == o && o.job.Idle() {
			delete(s.objects, o.id)
			o.blob.Close()
		}
	})
}

// await returns once bytes [off, off+n) are in the file, and they stay so until
// the hold is released. Cancelling ctx ends this wait only: the fetch belongs to
// the queue, since other readers may want the same blocks. asked is called once
// the reader's own bytes have been asked for, to add what comes after them.
func (s *Store) await(ctx context.Context, o *object, off, n int64, asked func(blocked bool)) (*cache.Hold, error) {
	hold := o.blob.Hold(off, n) // First, so that a window cannot drop a block as it lands.
	if hold.Ready() {
		asked(false)
		return hold, nil
	}
	for first := true; ; first = false {
		want := o.job.Want(off, n, prefetch.Blocked)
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
			return nil, o.failed(err)
		}
		// Blocks landed and were withdrawn again as damaged.
	}
}

func (o *object) failed(err error) error { return fmt.Errorf("read %s: %w", o.use().path(), err) }

// A scanner reads an object from its start for the store's own parsers, and
// keeps a little ahead of them.
type scanner struct {
	s   *Store
	ctx context.Context
	o   *object
	off int64

	ahead    *prefetch.Want
	aheadEnd int64
	err      error // Of the fetch or the disk, as opposed to the parser's.
}

const scanAhead = 4 << 20

func (r *scanner) Read(p []byte) (int, error) {
	n := min(int64(len(p)), r.o.size-r.off)
	if n == 0 {
		return 0, io.EOF
	}
	hold, err := r.s.await(r.ctx, r.o, r.off, n, func(bool) {
		if r.off+scanAhead/2 > r.aheadEnd {
			r.close()
			r.ahead, r.aheadEnd = r.o.job.Want(r.off, scanAhead, prefetch.Ahead), r.off+scanAhead
		}
	})
	if err == nil {
		defer hold.Release()
		if _, err = r.o.blob.File().ReadAt(p[:n], r.off); !hold.Intact(err) {
			return 0, nil // The next call fetches them again.
		}
	}
	if r.err = err; err != nil {
		return 0, err
	}
	r.off += n
	return int(n), nil
}

func (r *scanner) close() {
	if r.ahead != nil {
		r.ahead.Drop()
	}
}
