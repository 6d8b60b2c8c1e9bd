package store

import (
	"context"
	"errors"
	"hash"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// cachedChecksumLimit is how long the download of a cached file waits for its checksum.
// The client waits 10 s for a reply, and the file's id may have taken 5 s of those.
const cachedChecksumLimit = 3 * time.Second

// A Download reads one range of a file, in order, for a client that will keep the bytes.
//
// Such a client must not get all of a file that fails its source's checksum. So a small
// file is checked before its first byte is read, and whoever sends a larger one keeps
// its last byte back until Verify has passed. A Download is for one goroutine at a time,
// but HandOut may be called while Verify runs.
type Download struct {
	file        *File
	start, next int64
	key         string // Of the file's suspect record.
	discards    int    // Of the file's copies, before the first read.

	// A download of the whole file is hashed as it goes, which checks the very bytes that are sent.
	whole bool
	sum   *origin.Checksum
	hash  hash.Hash // Nil if the file has been checked, or has no checksum to be had.
}

// Download opens bytes [off, end) of one version of p.
func (s *Store) Download(ctx context.Context, p, version string, off, end int64) (*Download, error) {
	f, err := s.Open(ctx, p, version)
	if err != nil {
		return nil, err
	}
	d := &Download{file: f, start: off, next: off, whole: end-off == f.Size(), key: suspectKey(f.path(), f.file.Version)}
	if d.small() {
		err = d.checkSmall(ctx)
	} else {
		err = d.beginLarge(ctx, end)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return d, nil
}

func (d *Download) small() bool { return d.file.Size() <= headerSlack }

func (d *Download) checkSmall(ctx context.Context) error {
	if d.vetted() {
		return nil
	}
	sum, err := d.checksum(ctx)
	if err != nil {
		return d.excuse(err)
	}
	return d.vet(ctx, sum)
}

func (d *Download) beginLarge(ctx context.Context, end int64) error {
	f := d.file
	d.discards = f.s.discards(d.key, f.o.id)
	if end == f.Size() && d.tainted() {
		return d.mismatch()
	}
	if !d.whole || d.vetted() {
		return nil
	}
	sum, err := d.checksum(ctx)
	if sum == nil {
		return d.excuse(err)
	}
	d.sum = sum
	d.hash = sum.New(f.Size())
	return nil
}

// Close ends the download.
func (d *Download) Close() { d.file.Close() }

// Read fills p with the next bytes.
func (d *Download) Read(ctx context.Context, p []byte) error {
	err := d.file.ReadAt(ctx, p, d.next)
	d.next += int64(len(p))
	if err == nil && d.hash != nil {
		d.hash.Write(p)
	}
	return err
}

// HandOut comes before each sending of bytes that were read. It fails if they may be of a copy that has failed.
func (d *Download) HandOut() error {
	f := d.file
	if d.small() || d.vetted() && !d.outlived() {
		return nil
	}
	if !f.s.handOut(d.key, f.o.id, d.discards) {
		return d.mismatch()
	}
	return nil
}

// Verify follows the Read of the file's last byte, and fails if the client may then have a wrong file.
// For a range of a file that has not been checked, it fetches all of that file, if the cache has room.
func (d *Download) Verify(ctx context.Context) error {
	if d.small() {
		return nil
	}
	var err error
	if d.whole {
		err = d.checkHash()
	} else {
		err = d.checkCopy(ctx)
	}
	if err == nil && d.tainted() {
		return d.mismatch()
	}
	return err
}

// outlived reports whether a copy has been discarded since the download began.
func (d *Download) outlived() bool { return d.file.s.discards(d.key, d.file.o.id) != d.discards }

// tainted reports whether the client may have bytes of a copy that failed, though the copy here is right.
func (d *Download) tainted() bool {
	return d.outlived() || d.start > 0 && d.file.s.isTainted(d.file.o.id)
}

func (d *Download) checkHash() error {
	if d.hash == nil || d.sum.Matches(d.hash) {
		return nil
	}
	d.rejectCopy()
	return d.mismatch()
}

// checkCopy has the store check its copy, which all downloads share and which is remembered.
// A file that cannot be whole goes unchecked, since each range would fetch all of it again.
func (d *Download) checkCopy(ctx context.Context) error {
	if d.vetted() || !d.canBeWhole() {
		return nil
	}
	sum, err := d.checksum(ctx)
	if sum == nil {
		return d.excuse(err)
	}
	return d.vet(ctx, sum)
}

func (d *Download) canBeWhole() bool {
	f, s := d.file, d.file.s
	if d.complete() {
		return true
	}
	s.room.Lock()
	defer s.room.Unlock()
	s.mu.Lock()
	windowed := f.e.Windowed
	s.mu.Unlock()
	return !windowed && s.fits(f.e, []model.File{f.file}, false) == nil
}

// checksum is asked for before the file's turn to be checked, since
// another check may hold that turn for as long as the source is silent.
func (d *Download) checksum(ctx context.Context) (*origin.Checksum, error) {
	if d.complete() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, cachedChecksumLimit)
		defer cancel()
	}
	return d.file.s.checksum(ctx, d.file.use)
}

func (d *Download) vet(ctx context.Context, sum *origin.Checksum) error {
	f := d.file
	return f.s.vetAgainst(ctx, f.o, f.use, func() (*origin.Checksum, error) { return sum, nil })
}

// excuse lets a file go unchecked when the source refuses its checksum for good, or
// when the file is cached and the source is down.
func (d *Download) excuse(err error) error {
	f := d.file
	if !errors.Is(err, errNoChecksum) || errors.Is(err, context.Canceled) {
		return err
	}
	if !origin.IsPermanent(err) && !d.complete() {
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
	if !d.outlived() {
		f.s.reject(f.o, f.use, d.sum)
	}
}

func (d *Download) vetted() bool { return d.file.s.cache.Info(d.file.o.id).Vetted }

func (d *Download) complete() bool { return d.file.s.cache.Info(d.file.o.id).Complete }

func (d *Download) mismatch() error {
	return &Refusal{Conflict, "a copy of " + d.file.path() + " failed its source's checksum, so the bytes that you have may be wrong; " +
		"delete them, and download the file from its start"}
}
