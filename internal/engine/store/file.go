package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/planner"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/origin"
)

// ErrStale means that a path no longer names the version that was looked up.
var ErrStale = errors.New("the file has changed since it was looked up")

// A File is one open of one version of a file. It is safe for concurrent use.
type File struct {
	s      *Store
	access load.Access
	use    *space.Use
	handle *object.Handle
	reader *planner.Reader
}

// Open opens the given version of p, or the current one if version is empty.
// While it is open, its model is not evicted. It fetches nothing by itself,
// unless it shows that a checkpoint is being loaded.
func (s *Store) Open(ctx context.Context, p, version string) (*File, error) {
	access, err := s.locate(ctx, p, version)
	if err == nil && access.ByPlainName {
		err = s.loads.CheckLost(access.Revision)
	}
	if err != nil {
		return nil, err
	}
	f, err := s.open(access)
	if err != nil {
		return nil, err
	}
	s.loads.Opened(f.access, f.use.IsFirstOpen)
	s.countOpen(f)
	f.reader.Opened()
	return f, nil
}

// Reopen opens a version that an earlier daemon opened, and which may be outdated by
// now. It is no new start, and needs no source for a revision that is known here.
func (s *Store) Reopen(ctx context.Context, p, version string) (*File, error) {
	access, err := s.locateRecorded(ctx, p, version)
	if err != nil {
		return nil, err
	}
	f, err := s.open(access)
	if err != nil {
		return nil, err
	}
	s.loads.Reopened(f.access)
	return f, nil
}

func (s *Store) locateRecorded(ctx context.Context, p, version string) (load.Access, error) {
	place, ok := s.revisions.RecordedVersion(p, version)
	if !ok {
		return s.locate(ctx, p, version)
	}
	f, _ := place.Revision.Find(place.Rel)
	return load.Access{File: f, ByPlainName: !place.Exact}, nil
}

// locate finds a version of p, or with "" the one that a reader should get now.
func (s *Store) locate(ctx context.Context, p, version string) (load.Access, error) {
	if f, ok := s.loads.HeldFile(p); ok && (version == "" || version == f.Version) {
		return load.Access{File: f, ByPlainName: true}, nil
	}
	place, err := s.resolver.Resolve(ctx, p, catalog.ToRead)
	if version != "" && errors.Is(err, fs.ErrNotExist) {
		return load.Access{}, ErrStale
	}
	if err != nil {
		return load.Access{}, err
	}
	f, ok := place.Revision.Find(place.Rel)
	if version != "" && f.Version != version {
		return load.Access{}, ErrStale
	}
	if !ok {
		return load.Access{}, fs.ErrNotExist
	}
	return load.Access{File: f, ByPlainName: !place.Exact}, nil
}

func (s *Store) open(access load.Access) (*File, error) {
	use := s.space.OpenFile(access.Revision)
	access.Revision = use.Revision
	handle, err := s.objects.OpenForReader(access.File)
	if err != nil {
		use.End()
		return nil, err
	}
	return &File{s, access, use, handle, s.planner.Open(use, handle)}, nil
}

func (s *Store) countOpen(f *File) {
	switch cached := f.handle.Info().CachedBytes; {
	case cached == f.Size():
		s.counters.completeOpens.Add(1)
		return
	case cached > 0:
		s.counters.partialOpens.Add(1)
	default:
		s.counters.emptyOpens.Add(1)
	}
	s.coldStarts.Missed(f.access.Revision)
}

// Size is the file's size.
func (f *File) Size() int64 { return f.access.Size }

// Local is the cache file, at the object's own offsets, until Close. Read only
// what Await has returned, unless Seal has succeeded.
func (f *File) Local() *os.File { return f.handle.Blob().File() }

// Sums is cache.Blob.Sums.
func (f *File) Sums() (sums *os.File, blockSize int64, err error) {
	sums, err = f.handle.Blob().Sums()
	return sums, f.handle.Blob().BlockSize(), err
}

// Seal reports whether all of Local may be read and mapped, by anyone, for ever.
func (f *File) Seal() bool {
	return !f.s.checker.MustCheck(f.handle, f.Size()) && f.handle.Blob().Seal()
}

// Warm says that the file, which is sealed, may soon be read through the page cache.
func (f *File) Warm() { f.reader.Warm() }

// Await returns once bytes [off, off+n), which lie inside the file, can be read
// from Local. They stay so until the hold is released.
func (f *File) Await(ctx context.Context, off, n int64) (hold *cache.Hold, err error) {
	s := f.s
	var endWait func() // Nil unless the reader has had to wait.
	beginWait := func() {
		if endWait == nil {
			endWait = s.coldStarts.Waiting(f.access.Revision)
		}
	}

	if s.checker.MustCheck(f.handle, off+n) {
		beginWait()
		err = s.checker.Check(ctx, f.handle)
	}
	if err == nil {
		hold, err = f.handle.Await(ctx, off, n, func(blocked bool) {
			if blocked {
				beginWait()
			}
			f.reader.Read(off, off+n)
		})
	}
	if endWait == nil {
		return hold, err
	}

	endWait()
	if err != nil {
		f.failed(ctx, err)
		return nil, err
	}
	s.loads.Progressed(f.access)
	return hold, nil
}

// failed ends the load of a revision that its source has lost, so that the very next open sees the new one.
func (f *File) failed(ctx context.Context, err error) {
	s := f.s
	isLost := errors.Is(err, origin.ErrChanged) && f.access.ByPlainName
	if isLost {
		s.catalog.Changed(f.access.MountPath(), f.access.Version, true)
	}
	if ctx.Err() != nil {
		return
	}
	s.counters.readErrors.Add(1)
	if isLost {
		s.loads.Failed(f.access.Revision)
	}
}

// ReadAt fills p, which lies inside the file, once its bytes are there.
func (f *File) ReadAt(ctx context.Context, p []byte, off int64) error {
	const tries = 5
	for range tries {
		hold, err := f.Await(ctx, off, int64(len(p)))
		if err != nil {
			return err
		}
		_, err = f.Local().ReadAt(p, off)
		intact := hold.Intact(err)
		hold.Release()
		if intact || ctx.Err() != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
	return fmt.Errorf("the cache file of %s keeps being damaged; check the disk under --cache-dir", f.access.MountPath())
}

// Close ends the open. Fetches that it started carry on.
func (f *File) Close() {
	f.reader.Close()
	f.handle.Close()
	f.access.Revision.Touch()
	f.use.End()
}
