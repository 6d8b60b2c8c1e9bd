package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/planner"
	"stoke.dev/stoke/internal/engine/readin"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/engine/starts"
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
	how    Opening
	readIn *readin.Reader // Nil unless it is mounted, and large.
	start  starts.OpenFile
}

// An Opening says how a file will be read.
type Opening struct {
	// Mounted says that it is read with Locate, into the mount's pages. The others rely on the cache file's.
	Mounted bool
	Direct  bool // Its reader bypasses the mount's pages.
	// Again says that an earlier daemon opened that version, which may be outdated by now. It is
	// no new start, and needs no source for a revision that is known here.
	Again bool
	By    *api.Reader // Nil for the daemon's own work on behalf of an attach or a download.
}

// Open opens the given version of p, or the current one if version is empty.
// While it is open, its model is not evicted. It fetches nothing by itself,
// unless it shows that a checkpoint is being loaded.
func (s *Store) Open(ctx context.Context, p, version string) (*File, error) {
	return s.OpenAs(ctx, p, version, Opening{})
}

// OpenAs is Open for a mount.
func (s *Store) OpenAs(ctx context.Context, p, version string, how Opening) (*File, error) {
	if how.Again {
		return s.reopen(ctx, p, version, how)
	}
	asked := time.Now()
	access, err := s.locate(ctx, p, version)
	if err == nil && access.ByPlainName {
		err = s.loads.CheckLost(access.Revision)
	}
	if err != nil {
		return nil, err
	}
	return s.openLocated(access, p, how, time.Since(asked))
}

func (s *Store) openLocated(access load.Access, p string, how Opening, listing time.Duration) (*File, error) {
	f, err := s.open(access, p, how)
	if err != nil {
		return nil, err
	}
	s.loads.Opened(f.access, f.use.IsFirstOpen)
	if s.isPassedOver(f.access, p) {
		f.Close()
		return nil, ErrStale
	}
	f.start = s.starts.Opened(starts.Opening{File: f.access.File, By: how.By, Listing: listing})
	s.countOpen(f)
	f.reader.Opened()
	return f, nil
}

// isPassedOver reports whether a choice has come between a load's first look at a name, and its keeping that name.
func (s *Store) isPassedOver(access load.Access, p string) bool {
	if !access.ByPlainName || !access.Revision.IsPassedOver() {
		return false
	}
	held, isHeld := s.loads.Held(p)
	return !isHeld || held.Revision != access.Revision
}

func (s *Store) reopen(ctx context.Context, p, version string, how Opening) (*File, error) {
	access, err := s.locateRecorded(ctx, p, version)
	if err != nil {
		return nil, err
	}
	f, err := s.open(access, p, how)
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

func (s *Store) open(access load.Access, p string, how Opening) (*File, error) {
	use := s.space.OpenFile(access.Revision)
	access.Revision = use.Revision
	handle, err := s.objects.OpenForReader(access.File)
	if err != nil {
		use.End()
		return nil, err
	}
	f := &File{s: s, access: access, use: use, handle: handle, how: how}
	var loading func(byReads bool)
	switch {
	case !how.Mounted:
		access.Revision.PlainReaders.Add(1)
	case f.Size() >= readin.MinSize:
		f.readIn = s.readIn.Open(access.File, p, how.Direct)
		loading = f.readIn.Loading
	}
	f.reader = s.planner.Open(use, handle, loading)
	return f, nil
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
// what a hold says is there, unless Seal has succeeded.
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
// through the hold. They stay so until it is released.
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
		checking := f.access.Revision.Traffic.AtDisk.Enter()
		err = s.checker.Check(ctx, f.handle)
		checking.Leave()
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
	if f.readIn != nil {
		f.readIn.Waited()
	}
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
	f.start.Failed()
	if isLost {
		s.loads.Failed(f.access.Revision)
	}
}

// ReadAt fills p, which lies inside the file, once its bytes are there.
func (f *File) ReadAt(ctx context.Context, p []byte, off int64) error {
	hold, err := f.readIntact(ctx, off, int64(len(p)), func(hold *cache.Hold) error {
		_, err := hold.ReadAt(p, off)
		return err
	})
	if err == nil {
		hold.Release()
	}
	return cmp.Or(context.Cause(ctx), err)
}

// Locate is Await, and says where the bytes are. Those in memory can be trusted. Those in Local
// need the hold's Intact after they are read.
func (f *File) Locate(ctx context.Context, off, n int64) (hold *cache.Hold, pieces []cache.Piece, err error) {
	hold, err = f.readIntact(ctx, off, n, func(hold *cache.Hold) (err error) {
		defer f.access.Revision.Traffic.Reading.Enter().Leave()
		pieces, err = hold.Pieces(ctx, f.readIn != nil && f.readIn.BypassesCache())
		return err
	})
	return hold, pieces, err
}

// AwaitLocal is Await for a reader that can read only Local.
func (f *File) AwaitLocal(ctx context.Context, off, n int64) (*cache.Hold, error) {
	return f.readIntact(ctx, off, n, func(hold *cache.Hold) error { return hold.Settle(ctx) })
}

// readIntact awaits bytes and calls read, until what that found can be trusted. It gives their hold.
func (f *File) readIntact(ctx context.Context, off, n int64, read func(*cache.Hold) error) (*cache.Hold, error) {
	const tries = 5
	for range tries {
		hold, err := f.Await(ctx, off, n)
		if err != nil {
			return nil, err
		}
		err = read(hold)
		intact := hold.Intact(err)
		if intact && err == nil {
			return hold, nil
		}
		hold.Release()
		if intact || ctx.Err() != nil {
			return nil, cmp.Or(context.Cause(ctx), err)
		}
	}
	return nil, fmt.Errorf("the cache file of %s keeps being damaged; check the disk under --cache-dir or --cache-disk", f.access.MountPath())
}

// Close ends the open. Fetches that it started carry on.
func (f *File) Close() {
	if !f.how.Mounted {
		f.access.Revision.PlainReaders.Add(-1)
	}
	if f.readIn != nil {
		f.readIn.Close()
	}
	f.start.Close()
	f.reader.Close()
	f.handle.Close()
	f.access.Revision.Touch()
	f.use.End()
}
