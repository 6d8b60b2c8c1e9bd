package integrity

// The check of one file against its source's checksum. The cache calls a blob that has passed Vetted.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/prefetch"
)

const (
	// A file of up to this size is checked before any of it is read, if that costs no request.
	smallFile = 6 << 20
	// Up to this size, the read of a file's last byte waits for the check.
	checkedBeforeEnd = 64 << 20

	checksumTries = 3
	maxFailures   = 2 // Of one file, before it is no longer fetched.
	maxCompares   = 5 // Of one check, counting those that damage to the cache file cut short.
)

var checksumBackoff = backoff.Policy{First: 100 * time.Millisecond, Most: 200 * time.Millisecond}

var errNoChecksum = errors.New("the source's checksum cannot be had")

// A Version is a file as a lookup knows it, with no revision.
type Version struct {
	Path, Version string
	Size          int64
	ID            cache.ID
	HasDigest     bool
}

// IsCheckedFirst reports whether a reader of all of a file would have to wait for its check.
func (c *Checker) IsCheckedFirst(v Version) bool {
	return c.isCheapToCheck(v.HasDigest, v.Size, v.Size) || c.suspects.failures(v.ID, place{v.Path, v.Version}) > 0
}

// isCheapToCheck reports whether checking a file before a read that ends at end costs no request, and little time.
func (c *Checker) isCheapToCheck(hasDigest bool, size, end int64) bool {
	endsFile := end == size && size <= checkedBeforeEnd && c.Prefetch
	return hasDigest && (size <= smallFile || endsFile)
}

// MustCheck reports whether a read that ends at end must wait for Check: where that is cheap,
// and always for a file that has failed before.
func (c *Checker) MustCheck(h *object.Handle, end int64) bool {
	f := h.File
	hasFailed := c.HasFailed(f)
	if !hasFailed && !c.isCheapToCheck(f.Digest.Hex != "", f.Size, end) || h.Info().Vetted {
		return false
	}
	canBeWhole := f.Size <= smallFile || !f.Revision.History().Windowed
	return hasFailed || canBeWhole
}

// Checksum asks the source for a file's, which is nil if it has none.
func (c *Checker) Checksum(ctx context.Context, f revision.File) (*origin.Checksum, error) {
	ctx, cancel := context.WithTimeout(ctx, c.Patience)
	defer cancel()
	src, obj := c.Objects.Locate(f)
	for try := 1; ; try++ {
		sum, err := src.Checksum(ctx, obj)
		if err == nil {
			return sum, nil
		}
		lastTry := try == checksumTries || origin.IsPermanent(err)
		if lastTry || !backoff.Sleep(ctx, checksumBackoff.Pause(try)) {
			return nil, fmt.Errorf("%w: %w", errNoChecksum, err)
		}
	}
}

// Check returns once a file is whole and has passed. What fails is discarded, and fetched once more.
func (c *Checker) Check(ctx context.Context, h *object.Handle) error {
	return c.checkAgainst(ctx, h, func() (*origin.Checksum, error) { return c.Checksum(ctx, h.File) })
}

// CheckIfPossible is Check, but lets a file go whose checksum cannot be had.
func (c *Checker) CheckIfPossible(ctx context.Context, h *object.Handle) error {
	if err := c.Check(ctx, h); !errors.Is(err, errNoChecksum) {
		return err
	}
	return context.Cause(ctx) // It may be the caller who gave up, and not the source.
}

// checkAgainst is Check for a caller that has its own way to the checksum.
func (c *Checker) checkAgainst(ctx context.Context, h *object.Handle, checksum func() (*origin.Checksum, error)) error {
	if h.Info().Vetted {
		return nil
	}
	f := h.File
	if err := c.turns.take(ctx, f.ID); err != nil {
		return err
	}
	defer c.turns.end(f.ID)
	for compares := 0; !h.Info().Vetted; compares++ {
		if c.suspects.failures(f.ID, placeOf(f)) >= maxFailures || compares == maxCompares {
			return errMismatch(f)
		}
		sum, err := checksum()
		if err != nil {
			return err
		}
		if err := c.compare(ctx, h, sum); err != nil {
			return err
		}
	}
	return nil
}

func errMismatch(f revision.File) error {
	const fix = "upload it again, or check the network path. `stoke evict` allows another try"
	return &origin.Error{Final: true, Cause: f.MountPath() + " does not match its source's checksum, though it was fetched twice; " + fix}
}

// compare fetches all of a file, and passes or discards the copy. It does neither if the
// cache file was damaged meanwhile. With no checksum, any copy passes.
func (c *Checker) compare(ctx context.Context, h *object.Handle, sum *origin.Checksum) error {
	whole := h.Want(0, h.File.Size, prefetch.Rest) // For its large ranges.
	defer whole.Drop()
	hold, err := h.Await(ctx, 0, h.File.Size, nil)
	if err != nil {
		return err
	}
	defer hold.Release()
	matches := true
	var readErr error
	if sum != nil {
		matches, readErr = c.hashMatches(ctx, hold, h.File.Size, sum)
	}
	switch {
	case readErr != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case !hold.Intact(readErr) || readErr != nil:
	case matches:
		h.Blob().MarkVetted()
		c.suspects.copyPassed(h.File.ID)
		h.File.SetSuspect(false)
	default:
		c.reject(h, sum)
	}
	return nil
}

func (c *Checker) hashMatches(ctx context.Context, hold *cache.Hold, size int64, sum *origin.Checksum) (bool, error) {
	if size > smallFile {
		select {
		case c.hashing <- struct{}{}:
			defer func() { <-c.hashing }()
		case <-ctx.Done():
		}
	}
	hash := sum.New(size)
	if err := hold.Copy(ctx, hash); err != nil {
		return false, err
	}
	return sum.Matches(hash), nil
}

// reject discards a copy that does not match sum. The caller has the blob's turn.
func (c *Checker) reject(h *object.Handle, sum *origin.Checksum) {
	f := h.File
	c.suspects.countFailure(f.ID, placeOf(f))
	c.checksumFailures.Add(1)
	h.Blob().Discard()
	c.suspects.copyDiscarded(f.ID)
	f.SetSuspect(true)
	_ = c.Revisions.Flush() // Before the verdict is told. What fails is tried again by itself.
	c.Log.Error("a file does not match its source's checksum, and is discarded; restart whatever has read it",
		"file", f.MountPath(), "algorithm", sum.Algorithm)
}

// CopyChecked writes all of a small file to w, once it has passed. After an error, what w has is not to be used.
func (c *Checker) CopyChecked(ctx context.Context, w io.Writer, h *object.Handle) error {
	if err := c.Check(ctx, h); err != nil {
		return err
	}
	hold, err := h.Await(ctx, 0, h.File.Size, nil)
	if err != nil {
		return err
	}
	defer hold.Release()
	err = hold.Copy(ctx, w)
	if !hold.Intact(err) || !h.Info().Vetted {
		return fmt.Errorf("the cache file of %s changed while it was read; check the disk under --cache-dir or --cache-disk", h.File.MountPath())
	}
	return err
}
