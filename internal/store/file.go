package store

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/catalog"
	"stoke.dev/stoke/internal/model"
)

// ErrStale means that a path no longer names the version that was looked up.
var ErrStale = errors.New("the file has changed since it was looked up")

// A File is one open of one version of a file. It is safe for concurrent use.
type File struct {
	s    *Store
	e    *entry
	o    *object
	live *catalog.Manifest // Nil when the path named a revision.
}

// Open opens the given version of p, or the current one if version is empty.
// While it is open, its model is not evicted. It fetches nothing by itself,
// unless it shows that a checkpoint is being loaded.
func (s *Store) Open(ctx context.Context, p, version string) (*File, error) {
	e, rel, live, err := s.resolve(ctx, p)
	if version != "" && errors.Is(err, fs.ErrNotExist) {
		return nil, ErrStale
	} else if err != nil {
		return nil, err
	}
	file, ok := model.Find(e.Files, rel)
	if version != "" && file.Version != version {
		return nil, ErrStale
	} else if !ok {
		return nil, fs.ErrNotExist
	}

	s.mu.Lock()
	e = s.adopt(e)
	o, err := s.acquire(e, file)
	if err != nil {
		s.mu.Unlock()
		return nil, err
	}
	f := &File{s, e, o, live}
	o.readers++
	e.opens++
	progress := s.noteOpen(e, rel)
	s.opened(e, o)
	s.mu.Unlock()
	if progress {
		f.progress()
	}
	return f, nil
}

// noteOpen counts starts, and reports whether the open moves a load on. Opening
// one file again and again does not, or a poller would hold an old revision for ever.
func (s *Store) noteOpen(e *entry, rel string) bool {
	now := time.Now()
	if now.After(e.loadEnds) {
		clear(e.opened)
		// A slow loader pauses between shards; that is still one start.
		if e.Starts == 0 || e.opens == 1 && now.Sub(e.LastUsed) > loadGap {
			e.Starts++
		}
	}
	first := !e.opened[rel]
	e.opened[rel], e.LastUsed = true, now
	if first {
		e.loadEnds = now.Add(loadGap)
		s.save(e)
	}
	return first
}

// progress keeps the model at its revision for a while longer.
func (f *File) progress() {
	until := time.Now().Add(loadGap)
	f.s.mu.Lock()
	f.e.loadEnds = until
	f.s.mu.Unlock()
	if f.live != nil {
		f.s.catalog.Hold(f.live, until)
	}
}

// Size is the file's size.
func (f *File) Size() int64 { return f.o.file.Size }

// Local is the cache file, at the object's own offsets, until Close. Read only
// what Await has returned, unless Seal has succeeded.
func (f *File) Local() *os.File { return f.o.blob.File() }

// Seal reports whether all of Local may be read and mapped, by anyone, for ever.
func (f *File) Seal() bool { return f.o.blob.Seal() }

// Await returns once bytes [off, off+n), which lie inside the file, can be read
// from Local. They stay so until the hold is released.
func (f *File) Await(ctx context.Context, off, n int64) (*cache.Hold, error) {
	waited := false
	hold, err := f.s.await(ctx, f.o, off, n, func(blocked bool) {
		waited = blocked
		f.s.read(f.e, f.o, off, off+n)
	})
	if waited && err == nil {
		f.progress()
	}
	return hold, err
}

// ReadAt fills p, which lies inside the file, once its bytes are there.
func (f *File) ReadAt(ctx context.Context, p []byte, off int64) error {
	for {
		hold, err := f.Await(ctx, off, int64(len(p)))
		if err != nil {
			return err
		}
		_, err = f.Local().ReadAt(p, off)
		intact := hold.Intact()
		if hold.Release(); intact || ctx.Err() != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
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
	e.settle()
	s.mu.Unlock()
	s.release(o)
}
