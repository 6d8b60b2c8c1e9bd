package store

// Files for the Hub API's clients, who keep what they get.

import (
	"context"
	"io"

	"stoke.dev/stoke/internal/engine/integrity"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/origin"
)

// A Download reads one range of a file for a client that will keep the bytes.
type Download = integrity.Download

// Download opens bytes [off, end) of one version of p.
func (s *Store) Download(ctx context.Context, p, version string, off, end int64) (*Download, error) {
	f, err := s.Open(ctx, p, version)
	if err != nil {
		return nil, err
	}
	return s.checker.Download(ctx, f, f.handle, off, end)
}

// Checksum gives the source's checksum of one version of p, or nil if it has none.
func (s *Store) Checksum(ctx context.Context, p, version string) (*origin.Checksum, error) {
	access, err := s.locate(ctx, p, version)
	if err != nil {
		return nil, err
	}
	return s.checker.Checksum(ctx, access.File)
}

// CopyChecked writes all of one version of a small file to w, once it has passed its source's
// checksum. It is no start, and sets off no prefetch. After an error, what w has is not to be used.
func (s *Store) CopyChecked(ctx context.Context, w io.Writer, p, version string) error {
	access, err := s.locate(ctx, p, version)
	if err != nil || access.Size == 0 {
		return err
	}
	_, use := s.space.Begin(ctx, access.Revision, space.Fetching)
	defer use.End()
	access.Revision = use.Revision
	h, err := s.objects.Open(access.File)
	if err != nil {
		return err
	}
	defer h.Close()
	return s.checker.CopyChecked(ctx, w, h)
}
