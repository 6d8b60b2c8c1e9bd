package store

import (
	"context"
	"errors"
	"hash"

	"stoke.dev/stoke/internal/origin"
)

// A Download reads one range of a file, in order, for a client that will keep the bytes.
//
// Such a client must not get all of a file that fails its source's checksum. So a small
// file is checked before its first byte is read, and whoever sends a larger one keeps
// its last byte back until Verify has passed. A Download is for one goroutine at a time.
type Download struct {
	file        *File
	start, next int64
	uncheckable bool // There is no checksum to be had.

	// A download of the whole file is hashed as it goes, which checks the very bytes that are sent.
	sum    *origin.Checksum
	hash   hash.Hash
	hashed int64
}

// Download opens bytes [off, end) of one version of p.
func (s *Store) Download(ctx context.Context, p, version string, off, end int64) (*Download, error) {
	f, err := s.Open(ctx, p, version)
	if err != nil {
		return nil, err
	}
	d := &Download{file: f, start: off, next: off}
	switch {
	case f.Size() <= headerSlack:
		err = d.excuse(s.vet(ctx, f.o, f.use))
	case end == f.Size() && d.tainted():
		err = d.mismatch()
	case end-off == f.Size() && !d.vetted():
		err = d.beginHash(ctx)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return d, nil
}

// Close ends the download.
func (d *Download) Close() { d.file.Close() }

// Read fills p with the next bytes.
func (d *Download) Read(ctx context.Context, p []byte) error {
	err := d.readAt(ctx, p, d.next)
	d.next += int64(len(p))
	return err
}

func (d *Download) readAt(ctx context.Context, p []byte, off int64) error {
	err := d.file.ReadAt(ctx, p, off)
	if err == nil && d.hash != nil {
		d.hash.Write(p)
		d.hashed += int64(len(p))
	}
	return err
}

// Verify follows the Read of the file's last byte, and fails if the client may then have a wrong
// file. For a range of a file that has not been checked, it fetches and reads all of that file.
func (d *Download) Verify(ctx context.Context) error {
	f := d.file
	if f.Size() <= headerSlack {
		return nil
	}
	err := d.compare(ctx)
	if err != nil {
		return err
	}
	if d.tainted() {
		return d.mismatch()
	}
	return nil
}

// tainted reports whether the client may have bytes of a copy that failed, though the copy here
// is right. A range does not say when the bytes before it were sent, so any failure counts.
func (d *Download) tainted() bool {
	f := d.file
	if d.start > 0 {
		return f.s.hasFailed(f.o.id)
	}
	return f.s.failures(f.path(), f.file.Version) > f.failures
}

func (d *Download) compare(ctx context.Context) error {
	if d.hash == nil && !d.uncheckable && !d.vetted() {
		err := d.beginHash(ctx)
		if err != nil {
			return err
		}
	}
	if d.hash == nil {
		return nil
	}
	f := d.file
	buf := make([]byte, min(1<<20, f.Size()-d.hashed))
	for d.hashed < f.Size() {
		err := d.readAt(ctx, buf[:min(int64(len(buf)), f.Size()-d.hashed)], d.hashed)
		if err != nil {
			return err
		}
	}
	if d.sum.Matches(d.hash) {
		return nil
	}
	d.rejectCopy()
	return d.mismatch()
}

func (d *Download) beginHash(ctx context.Context) error {
	sum, err := d.file.s.checksum(ctx, d.file.use)
	if sum == nil {
		d.uncheckable = true
		return d.excuse(err)
	}
	d.sum = sum
	d.hash = sum.New(d.file.Size())
	return nil
}

// excuse lets a file go unchecked when the source refuses its checksum for good, or
// when the file is cached and the source is down.
func (d *Download) excuse(err error) error {
	f := d.file
	if !errors.Is(err, errNoChecksum) || errors.Is(err, context.Canceled) {
		return err
	}
	if !origin.IsPermanent(err) && !f.s.cache.Info(f.o.id).Complete {
		return err
	}
	f.s.log.Warn("a download is not checked against its source's checksum", "file", f.path(), "cause", err)
	return nil
}

// rejectCopy counts one failure for a copy, however many downloads find it wrong.
func (d *Download) rejectCopy() {
	f := d.file
	select {
	case f.o.vetting <- struct{}{}:
		defer func() { <-f.o.vetting }()
	default:
		return // A check under way will find the same.
	}
	if f.s.failures(f.path(), f.file.Version) == f.failures {
		f.s.reject(f.o, f.use, d.sum)
	}
}

func (d *Download) vetted() bool { return d.file.s.cache.Info(d.file.o.id).Vetted }

func (d *Download) mismatch() error {
	return &Refusal{Conflict, "a copy of " + d.file.path() + " failed its source's checksum, so the bytes that you have may be wrong; " +
		"delete them, and download the file from its start"}
}
