package object

import (
	"context"
	"io"

	"stoke.dev/stoke/prefetch"
)

const scanAhead = 4 << 20

// A Scanner reads an object from its start for the daemon's own parsers, and keeps a little ahead of them.
type Scanner struct {
	ctx    context.Context
	handle *Handle
	off    int64
	err    error

	ahead    *Want
	aheadEnd int64
}

// Scan returns a scanner, which must be closed.
func (h *Handle) Scan(ctx context.Context) *Scanner { return &Scanner{ctx: ctx, handle: h} }

func (s *Scanner) Read(p []byte) (int, error) {
	n := min(int64(len(p)), s.handle.File.Size-s.off)
	if n == 0 {
		return 0, io.EOF
	}
	hold, err := s.handle.Await(s.ctx, s.off, n, func(bool) { s.keepAhead() })
	if err != nil {
		s.err = err
		return 0, err
	}
	defer hold.Release()
	_, err = hold.ReadAt(p[:n], s.off)
	if !hold.Intact(err) {
		return 0, nil // The next call fetches them again.
	}
	s.err = err
	if err != nil {
		return 0, err
	}
	s.off += n
	return int(n), nil
}

func (s *Scanner) keepAhead() {
	if s.off+scanAhead/2 <= s.aheadEnd {
		return
	}
	s.Close()
	s.ahead = s.handle.Want(s.off, scanAhead, prefetch.Ahead)
	s.aheadEnd = s.off + scanAhead
}

// Err gives the failure of the fetch or the disk, as opposed to the parser's own.
func (s *Scanner) Err() error { return s.err }

// Close ends the read-ahead.
func (s *Scanner) Close() {
	if s.ahead != nil {
		s.ahead.Drop()
	}
}
