package store

// What a file holds, for those who describe a model and do not load it. Nothing here
// counts as a start, or sets off a prefetch.

import (
	"context"
	"errors"
	"io"

	"stoke.dev/stoke/internal/origin"
)

// Checksum gives the source's checksum of one version of p, or nil if it has none.
func (s *Store) Checksum(ctx context.Context, p, version string) (*origin.Checksum, error) {
	u, _, err := s.locate(ctx, p, version)
	if err != nil {
		return nil, err
	}
	return s.checksum(ctx, u)
}

// CopyChecked writes all of one version of a small file to w, once it has passed its
// source's checksum. After an error, what w has is not to be used.
func (s *Store) CopyChecked(ctx context.Context, w io.Writer, p, version string) error {
	u, _, err := s.locate(ctx, p, version)
	if err != nil || u.file.Size == 0 {
		return err
	}
	s.mu.Lock()
	u.e = s.adopt(u.e)
	o, err := s.acquire(u.e, u.file)
	s.mu.Unlock()
	if err != nil {
		return err
	}
	defer s.release(o)
	err = s.vet(ctx, o, u)
	if err != nil {
		return err
	}
	hold, err := s.await(ctx, o, 0, o.size, func(bool) {})
	if err != nil {
		return err
	}
	defer hold.Release()
	_, err = io.Copy(w, io.NewSectionReader(o.blob.File(), 0, o.size))
	if !hold.Intact(err) || !s.cache.Info(o.id).Vetted {
		return errors.New("the cache file of " + p + " changed while it was read; check the disk under --cache-dir")
	}
	return err
}
