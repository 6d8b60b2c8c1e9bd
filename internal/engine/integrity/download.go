package integrity

import (
	"context"
	"errors"
	"hash"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/origin"
)

// cachedChecksumLimit is how long the download of a cached file waits for its checksum.
// The client waits 10 s for a reply, and the file's id may have taken 5 s of those.
const cachedChecksumLimit = 3 * time.Second

// A Reader is an open file.
type Reader interface {
	// ReadAt fills p, which lies inside the file, once its bytes are there.
	ReadAt(ctx context.Context, p []byte, off int64) error
	Close()
}

// A Download reads one range of a file, in order, for a client that will keep the bytes.
//
// Such a client must not get all of a file that fails its source's checksum. So a small
// file is checked before its first byte is read, and whoever sends a larger one keeps
// its last byte back until Verify has passed. A Download is for one goroutine at a time,
// but HandOut may be called while Verify runs.
type Download struct {
	c           *Checker
	handle      *object.Handle
	reader      Reader
	start, next int64
	copyNumber  int // Of the blob's copy before the first read.

	// A download of the whole file is hashed as it goes, which checks the very bytes that are sent.
	whole bool
	sum   *origin.Checksum
	hash  hash.Hash // Nil if the file has been checked, or has no checksum to be had.
}

// Download begins one of bytes [off, end). It takes over reader, whose handle h is, and closes it after an error too.
func (c *Checker) Download(ctx context.Context, reader Reader, h *object.Handle, off, end int64) (*Download, error) {
	d := &Download{c: c, handle: h, reader: reader, start: off, next: off, whole: end-off == h.File.Size}
	d.copyNumber = c.suspects.beginDownload(h.File.ID)
	var err error
	if d.isSmall() {
		err = d.checkSmall(ctx)
	} else {
		err = d.beginLarge(ctx, end)
	}
	if err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

func (d *Download) isSmall() bool { return d.handle.File.Size <= smallFile }

func (d *Download) checkSmall(ctx context.Context) error {
	if d.hasPassed() {
		return nil
	}
	sum, err := d.checksum(ctx)
	if err != nil {
		return d.excuse(err)
	}
	return d.check(ctx, sum)
}

func (d *Download) beginLarge(ctx context.Context, end int64) error {
	size := d.handle.File.Size
	if end == size && d.isTainted() {
		return d.mismatch()
	}
	if !d.whole || d.hasPassed() {
		return nil
	}
	sum, err := d.checksum(ctx)
	if sum == nil {
		return d.excuse(err)
	}
	d.sum = sum
	d.hash = sum.New(size)
	return nil
}

// Close ends the download.
func (d *Download) Close() {
	d.c.suspects.endDownload(d.handle.File.ID)
	d.reader.Close()
}

// Read fills p with the next bytes.
func (d *Download) Read(ctx context.Context, p []byte) error {
	err := d.reader.ReadAt(ctx, p, d.next)
	d.next += int64(len(p))
	if err == nil && d.hash != nil {
		d.hash.Write(p)
	}
	return err
}

// HandOut comes before each sending of bytes that were read. It fails if they may be of a copy that has failed.
func (d *Download) HandOut() error {
	if d.isSmall() || d.hasPassed() && !d.outlivedCopy() {
		return nil
	}
	if !d.c.suspects.handOut(d.handle.File.ID, d.copyNumber) {
		return d.mismatch()
	}
	return nil
}

// Verify follows the Read of the file's last byte, and fails if the client may then have a wrong file.
// For a range of a file that has not been checked, it fetches all of that file, if the cache has room.
func (d *Download) Verify(ctx context.Context) error {
	if d.isSmall() {
		return nil
	}
	var err error
	if d.whole {
		err = d.checkHash()
	} else {
		err = d.checkCopy(ctx)
	}
	if err == nil && d.isTainted() {
		return d.mismatch()
	}
	return err
}

// outlivedCopy reports whether a copy has been discarded since the download began.
func (d *Download) outlivedCopy() bool {
	return d.c.suspects.isDiscarded(d.handle.File.ID, d.copyNumber)
}

// isTainted reports whether the client may have bytes of a copy that failed, though the copy here is right.
func (d *Download) isTainted() bool {
	return d.outlivedCopy() || d.start > 0 && d.c.suspects.isTainted(d.handle.File.ID)
}

func (d *Download) checkHash() error {
	if d.hash == nil || d.sum.Matches(d.hash) {
		return nil
	}
	d.rejectCopy()
	return d.mismatch()
}

// checkCopy checks the cache's copy, which all downloads share and which is remembered.
// A file that cannot be whole goes unchecked, since each range would fetch all of it again.
func (d *Download) checkCopy(ctx context.Context) error {
	if d.hasPassed() || !d.canBeWhole() {
		return nil
	}
	sum, err := d.checksum(ctx)
	if sum == nil {
		return d.excuse(err)
	}
	return d.check(ctx, sum)
}

func (d *Download) canBeWhole() bool {
	f := d.handle.File
	if d.isComplete() {
		return true
	}
	return !f.Revision.History().Windowed && d.c.Space.Fits(f.Revision, []model.File{f.File}, false) == nil
}

// checksum is asked for before the file's turn to be checked, since
// another check may hold that turn for as long as the source is silent.
func (d *Download) checksum(ctx context.Context) (*origin.Checksum, error) {
	if d.isComplete() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, cachedChecksumLimit)
		defer cancel()
	}
	return d.c.Checksum(ctx, d.handle.File)
}

func (d *Download) check(ctx context.Context, sum *origin.Checksum) error {
	return d.c.checkAgainst(ctx, d.handle, func() (*origin.Checksum, error) { return sum, nil })
}

// excuse lets a file go unchecked when the source refuses its checksum for good, or
// when the file is cached and the source is down.
func (d *Download) excuse(err error) error {
	if !errors.Is(err, errNoChecksum) || errors.Is(err, context.Canceled) {
		return err
	}
	if !origin.IsPermanent(err) && !d.isComplete() {
		return err
	}
	d.c.Log.Warn("a download is not checked against its source's checksum", "file", d.handle.File.MountPath(), "cause", err)
	return nil
}

// rejectCopy counts one failure for a copy, however many downloads find it wrong.
func (d *Download) rejectCopy() {
	id := d.handle.File.ID
	if busy := d.c.turns.try(id); busy != nil {
		return // A check under way will find the same.
	}
	defer d.c.turns.end(id)
	if !d.outlivedCopy() {
		d.c.reject(d.handle, d.sum)
	}
}

func (d *Download) hasPassed() bool { return d.handle.Info().Vetted }

func (d *Download) isComplete() bool { return d.handle.Info().Complete }

func (d *Download) mismatch() error {
	return refusal.New(refusal.Conflict, "a copy of %s failed its source's checksum, so the bytes that you have may be wrong; "+
		"delete them, and download the file from its start", d.handle.File.MountPath())
}
