package store

// A block's hash proves only that it is as it arrived. Where the source has a checksum,
// each complete file is also held against that, once.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

const (
	checksumTries = 3
	checksumPause = 100 * time.Millisecond
	vetAgainAfter = time.Minute
	vetsAtOnce    = 16
	// A file that has failed its checksum twice is not fetched again for this long.
	rejectFor = 10 * time.Minute
	// Up to this size, the read of a file's last byte waits for the check.
	vetBeforeEnd = 64 << 20
)

// A suspect is a file that has failed its checksum, or that was downloaded before its check.
type suspect struct {
	failures int
	last     time.Time
	blob     cache.ID
	exposure
}

func suspectKey(p, version string) string { return p + "\x00" + version }

func (s *Store) failures(p, version string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failuresLocked(p, version)
}

func (s *Store) failuresLocked(p, version string) int {
	if len(s.suspects) == 0 {
		return 0
	}
	found := s.suspects[suspectKey(p, version)]
	if found == nil {
		return 0
	} else if time.Since(found.last) > rejectFor {
		found.failures = min(found.failures, 1)
	}
	return found.failures
}

// checkedFirst reports whether a read that ends at end must wait for the file's check:
// where that costs no request and little time, and always for a suspect.
func (s *Store) checkedFirst(p, version string, size, end int64) bool {
	content, _ := origin.SplitVersion(version)
	return content.Hex != "" && (size <= headerSlack || end == size && size <= vetBeforeEnd && s.prefetch) || s.failures(p, version) > 0
}

func (f *File) mustVet(end int64) bool {
	if !f.s.checkedFirst(f.path(), f.file.Version, f.o.size, end) || f.s.cache.Info(f.o.id).Vetted {
		return false
	}
	suspect := f.s.failures(f.path(), f.file.Version) > 0
	f.s.mu.Lock()
	defer f.s.mu.Unlock()
	return suspect || !f.e.Windowed || f.o.size <= headerSlack // A window never has it whole.
}

var errNoChecksum = errors.New("the source's checksum cannot be had")

// checksum asks the source for u's, which is nil if it has none. Its errors are errNoChecksum.
func (s *Store) checksum(ctx context.Context, u use) (*origin.Checksum, error) {
	ctx, cancel := context.WithTimeout(ctx, s.patience)
	defer cancel()
	src, obj := s.source(u)
	for try := 1; ; try++ {
		sum, err := src.Checksum(ctx, obj)
		if err == nil {
			return sum, nil
		}
		lastTry := try == checksumTries || origin.IsPermanent(err)
		if lastTry || !sleep(ctx, checksumPause) {
			return nil, fmt.Errorf("%w: %w", errNoChecksum, err)
		}
	}
}

func (s *Store) vetIfPossible(ctx context.Context, o *object, u use) error {
	if err := s.vet(ctx, o, u); !errors.Is(err, errNoChecksum) {
		return err
	}
	return nil
}

// vet returns once o is whole and has passed. What fails is discarded, and fetched once more.
func (s *Store) vet(ctx context.Context, o *object, u use) error {
	return s.vetAgainst(ctx, o, u, func() (*origin.Checksum, error) { return s.checksum(ctx, u) })
}

// vetAgainst is vet for a caller that has its own way to the checksum.
func (s *Store) vetAgainst(ctx context.Context, o *object, u use, checksum func() (*origin.Checksum, error)) error {
	if s.cache.Info(o.id).Vetted {
		return nil
	}
	select {
	case o.vetting <- struct{}{}:
		defer func() { <-o.vetting }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	for tries := 0; !s.cache.Info(o.id).Vetted; tries++ {
		if s.failures(u.path(), u.file.Version) >= 2 || tries > 4 {
			return &origin.Error{Final: true, Cause: u.path() + " does not match its source's checksum, though it was fetched twice; upload it again, or check the network path. `stoke evict` allows another try"}
		}
		sum, err := checksum()
		if err != nil {
			return err
		}
		if err := s.compare(ctx, o, u, sum); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) compare(ctx context.Context, o *object, u use, sum *origin.Checksum) error {
	whole := o.job.Want(0, o.size, prefetch.Rest) // For its large ranges.
	defer whole.Drop()
	hold, err := s.await(ctx, o, 0, o.size, func(bool) {})
	if err != nil {
		return err
	}
	defer hold.Release()
	matches := true
	if sum != nil {
		if o.size > headerSlack {
			select {
			case s.hashing <- struct{}{}:
				defer func() { <-s.hashing }()
			case <-ctx.Done():
			}
		}
		hash, in := sum.New(o.size), io.NewSectionReader(o.blob.File(), 0, o.size)
		for buf, n := make([]byte, min(o.size+1, 1<<20)), int64(1); n > 0 && err == nil; {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			n, err = io.CopyBuffer(hash, io.LimitReader(in, 16<<20), buf)
		}
		matches = sum.Matches(hash)
	}
	if !hold.Intact(err) || err != nil {
		return nil // It is tried again.
	} else if matches {
		o.blob.MarkVetted()
		s.copyPassed(o.id)
		return nil
	}
	s.reject(o, u, sum)
	return nil
}

// reject discards a copy that does not match sum. The caller holds o.vetting.
func (s *Store) reject(o *object, u use, sum *origin.Checksum) {
	s.mu.Lock()
	found := s.suspectLocked(suspectKey(u.path(), u.file.Version), o.id)
	found.failures++
	found.last = time.Now()
	s.activity.ChecksumFailures++
	s.Notify()
	s.mu.Unlock()
	o.blob.Discard()
	s.copyDiscarded(o.id)
	s.log.Error("a file does not match its source's checksum, and is discarded; restart whatever has read it", "file", u.path(), "algorithm", sum.Algorithm)
}

func (s *Store) unvetted(e *entry, f model.File) bool {
	info := s.cache.Info(e.ids[f.Path])
	return info.Sealable && !info.Vetted && f.Size > 0
}

// vetFiles checks those of e's files that are whole and have not been checked. One
// whose checksum cannot be had gives errNoChecksum, unless another is wrong.
func (s *Store) vetFiles(ctx context.Context, e *entry) error {
	var group errgroup.Group
	var unchecked atomic.Bool
	group.SetLimit(vetsAtOnce)
	for _, f := range e.Files {
		if !s.unvetted(e, f) {
			continue
		}
		group.Go(func() error {
			if unchecked.Load() {
				return nil
			}
			s.mu.Lock()
			o, err := s.acquire(e, f)
			s.mu.Unlock()
			if err != nil {
				return err
			}
			defer s.release(o)
			if err = s.vet(ctx, o, use{e, f}); errors.Is(err, errNoChecksum) {
				unchecked.Store(true)
				return nil
			}
			return err
		})
	}
	if err := group.Wait(); err != nil || !unchecked.Load() {
		return err
	}
	return errNoChecksum
}

// vetCompleted checks what readers have completed. It waits for their load to end,
// which needs the CPU.
func (s *Store) vetCompleted() {
	var due []*entry
	now := time.Now()
	s.mu.Lock()
	for e := range s.unchecked {
		if !e.load.Running(now) && !now.Before(e.vetAfter) && !e.fetching() {
			due = append(due, e)
			delete(s.unchecked, e)
		}
	}
	s.mu.Unlock()
	for _, e := range due {
		if !slices.ContainsFunc(e.Files, func(f model.File) bool { return s.unvetted(e, f) }) {
			continue
		}
		ctx, end := s.beginQuietly(e)
		err := s.vetFiles(ctx, e)
		if end(); err != nil {
			s.log.Debug("could not check a model against its source's checksums", "model", e.Name, "cause", err)
			s.mu.Lock()
			e.vetAfter = time.Now().Add(vetAgainAfter)
			if s.entries[entryKey(e.Manifest)] == e {
				s.unchecked[e] = true
			}
			s.mu.Unlock()
		}
	}
}
