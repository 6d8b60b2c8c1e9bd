package store

// The daemon's own opens of its mount, through which package readin fills the kernel's pages.

import (
	"cmp"
	"context"
	"errors"
	"os"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/readin"
)

// SetMount names the mount that loads are read into.
func (s *Store) SetMount(mount readin.Mount) { s.readIn.SetMount(mount) }

// A View is an open that is no reader's. It is not counted, starts nothing, and never waits for a source.
type View struct {
	s      *Store
	handle *object.Handle
}

// OpenView opens one version of p.
func (s *Store) OpenView(ctx context.Context, p, version string) (*View, error) {
	access, err := s.locateRecorded(ctx, p, version)
	if err != nil {
		return nil, err
	}
	handle, err := s.objects.Open(access.File)
	if err != nil {
		return nil, err
	}
	return &View{s, handle}, nil
}

// Size is the file's size.
func (v *View) Size() int64 { return v.handle.File.Size }

// Local is File.Local.
func (v *View) Local() *os.File { return v.handle.Blob().File() }

// Sums is cache.Blob.Sums.
func (v *View) Sums() (sums *os.File, blockSize int64, err error) {
	sums, err = v.handle.Blob().Sums()
	return sums, v.handle.Blob().BlockSize(), err
}

var errNotThere = errors.New("the bytes are not cached, or not checked")

// Locate is File.Locate of bytes that a reader would get at once. It fails for any others.
func (v *View) Locate(ctx context.Context, off, n int64) (*cache.Hold, []cache.Piece, error) {
	hold := v.handle.Blob().Hold(off, n)
	hold.ForFollower = true
	if !hold.Ready() || v.s.checker.MustCheck(v.handle, off+n) {
		hold.Release()
		return nil, nil, errNotThere
	}
	reading := v.handle.File.Revision.Traffic.Reading.Enter()
	pieces, err := hold.Pieces(ctx, true)
	reading.Leave()
	if !hold.Intact(err) || err != nil {
		hold.Release()
		return nil, nil, cmp.Or(err, errNotThere)
	}
	return hold, pieces, nil
}

// Close ends the open.
func (v *View) Close() { v.handle.Close() }
