package store

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// ErrStale means that a path no longer names the version that was looked up.
var ErrStale = errors.New("the file has changed since it was looked up")

// A File is one open of one version of a file. It is safe for concurrent use.
type File struct {
	use
	s      *Store
	o      *object
	shared bool // Its path named no revision.
}

// Open opens the given version of p, or the current one if version is empty.
// While it is open, its model is not evicted. It fetches nothing by itself,
// unless it shows that a checkpoint is being loaded.
func (s *Store) Open(ctx context.Context, p, version string) (*File, error) {
	u, shared, err := s.locate(ctx, p, version)
	if err != nil {
		return nil, err
	}
	defer s.loads.flush(u.e.Name) // Before the reader has a byte, so that no restart can come between.
	s.mu.Lock()
	defer s.mu.Unlock()
	f, err := s.open(u, shared)
	if err == nil {
		s.noteOpen(f, false)
		s.noteTier(f.e, f.o)
		s.opened(f)
	}
	return f, err
}

// Reopen opens a version that an earlier daemon opened, and which may be outdated by
// now. It is no new start, and needs no source for a revision that is known here.
func (s *Store) Reopen(ctx context.Context, p, version string) (*File, error) {
	u, shared := s.recordedFile(p, version)
	if u.e == nil {
		var err error
		if u, shared, err = s.locate(ctx, p, version); err != nil {
			return nil, err
		}
	}
	defer s.loads.flush(u.e.Name)
	s.mu.Lock()
	defer s.mu.Unlock()
	f, err := s.open(u, shared)
	if err == nil {
		s.noteOpen(f, true)
	}
	return f, err
}

func (s *Store) recordedFile(p, version string) (found use, shared bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key, e := range s.entries {
		for _, root := range []string{e.Name, key, e.Name + "@" + e.Commit()} {
			rel, inside := strings.CutPrefix(p, root+"/")
			if e.Dir != e.Name && p == root {
				rel, inside = e.Files[0].Path, true
			}
			if f, ok := model.Find(e.Files, rel); inside && ok && f.Version == version && (found.e == nil || !e.Outdated) {
				found, shared = use{e, f}, root == e.Name
			}
		}
	}
	return found, shared
}

func (s *Store) locate(ctx context.Context, p, version string) (u use, shared bool, err error) {
	if e, f := s.heldFile(p); e != nil && (version == "" || version == f.Version) {
		return use{e, f}, true, nil
	}
	e, rel, exact, err := s.resolve(ctx, p, catalog.ToRead)
	if version != "" && errors.Is(err, fs.ErrNotExist) {
		return u, false, ErrStale
	} else if err != nil {
		return u, false, err
	}
	if !exact && s.breaksLostLoad(e) {
		return u, false, errLostLoad
	}
	f, ok := model.Find(e.Files, rel)
	if version != "" && f.Version != version {
		return u, false, ErrStale
	} else if !ok {
		return u, false, fs.ErrNotExist
	}
	return use{e, f}, !exact, nil
}

// open is called with s.mu held.
func (s *Store) open(u use, shared bool) (*File, error) {
	u.e = s.adopt(u.e)
	o, err := s.acquire(u.e, u.file)
	if err != nil {
		return nil, err
	}
	o.readers++
	u.e.opens++
	return &File{u, s, o, shared}, nil
}

// Size is the file's size.
func (f *File) Size() int64 { return f.o.size }

// Local is the cache file, at the object's own offsets, until Close. Read only
// what Await has returned, unless Seal has succeeded.
func (f *File) Local() *os.File { return f.o.blob.File() }

// Sums is cache.Blob.Sums.
func (f *File) Sums() (sums *os.File, blockSize int64, err error) {
	sums, err = f.o.blob.Sums()
	return sums, f.o.blob.BlockSize(), err
}

// Seal reports whether all of Local may be read and mapped, by anyone, for ever.
func (f *File) Seal() bool { return !f.mustVet(f.o.size) && f.o.blob.Seal() }

// Await returns once bytes [off, off+n), which lie inside the file, can be read
// from Local. They stay so until the hold is released.
func (f *File) Await(ctx context.Context, off, n int64) (hold *cache.Hold, err error) {
	s := f.s
	var waited func()
	if f.mustVet(off + n) {
		waited = s.waiting(f.e)
		err = s.vet(ctx, f.o, f.use)
	}
	if err == nil {
		hold, err = s.await(ctx, f.o, off, n, func(blocked bool) {
			if blocked && waited == nil {
				waited = s.waiting(f.e)
			}
			s.read(f, off, off+n)
		})
	}
	if waited == nil {
		return hold, err
	}
	waited()
	changed := errors.Is(err, origin.ErrChanged)
	if changed && f.shared {
		s.catalog.Changed(f.path(), f.file.Version, true)
	}
	defer s.loads.flush(f.e.Name)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.step(f.e, load.Progressed{MayHold: s.mayHold(f)})
	} else if ctx.Err() == nil {
		if s.activity.ReadErrors++; changed && f.shared {
			s.letGo(f.e)
		}
	}
	return hold, err
}

// ReadAt fills p, which lies inside the file, once its bytes are there.
func (f *File) ReadAt(ctx context.Context, p []byte, off int64) error {
	for range 5 {
		hold, err := f.Await(ctx, off, int64(len(p)))
		if err != nil {
			return err
		}
		_, err = f.Local().ReadAt(p, off)
		intact := hold.Intact(err)
		if hold.Release(); intact || ctx.Err() != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
	return errors.New("the cache file of " + f.path() + " keeps being damaged; check the disk under --cache-dir")
}

// Close ends the open. Fetches that it started carry on.
func (f *File) Close() {
	s, e, o := f.s, f.e, f.o
	s.mu.Lock()
	if o.readers--; o.readers == 0 && o.reading != nil {
		o.reading.stop()
		o.reading = nil
	}
	e.opens--
	e.LastUsed = time.Now()
	s.settleIfIdle(e)
	s.mu.Unlock()
	s.release(o)
}
