package store

import (
	"context"
	"maps"
	"slices"
	"time"

	"stoke.dev/stoke/prefetch"
)

// Scrub says how cached bytes are read back from the disk, to find rot.
type Scrub struct {
	Every time.Duration // Zero means never.
	Speed int64         // Bytes a second.
}

// scrubBlocks is read at a time. The file is closed in between, so it can still be evicted.
const scrubBlocks = 8

// scrubDue scrubs the models whose turn it is, longest overdue first.
func (s *Store) scrubDue(opts Scrub) {
	s.mu.Lock()
	due := slices.DeleteFunc(slices.Collect(maps.Values(s.entries)), func(e *entry) bool { return time.Since(e.Scrubbed) < opts.Every })
	slices.SortFunc(due, func(a, b *entry) int { return a.Scrubbed.Compare(b.Scrubbed) })
	s.mu.Unlock()
	for _, e := range due {
		ctx, end := s.beginQuietly(e)
		for _, f := range e.Files {
			for off := int64(0); off < f.Size && ctx.Err() == nil && s.cache.Info(e.ids[f.Path]).CachedBytes > 0; {
				var read int64
				off, read = s.scrubRun(ctx, use{e, f}, off)
				sleep(ctx, time.Duration(read*int64(time.Second)/opts.Speed))
			}
		}
		s.mu.Lock()
		if ctx.Err() == nil && s.entries[entryKey(e.Manifest)] == e {
			e.Scrubbed = time.Now()
			s.save(e)
		}
		s.mu.Unlock()
		end()
	}
}

// scrubRun checks and repairs the blocks from off on, and gives where it stopped.
func (s *Store) scrubRun(ctx context.Context, u use, off int64) (next, read int64) {
	s.mu.Lock()
	o, err := s.acquire(u.e, u.file)
	s.mu.Unlock()
	if err != nil {
		return u.file.Size, 0
	}
	defer s.release(o)
	size := o.blob.BlockSize()
	next = min(off+scrubBlocks*size, o.size)
	s.cache.Extents(o.id, func(at, n int64) { read += max(0, min(at+n, next)-max(at, off)) })
	for _, block := range o.blob.Scrub(int(off/size), int(off/size)+scrubBlocks) {
		err := s.wait(ctx, o, o.job.Want(int64(block)*size, 1, prefetch.Ahead))
		s.log.Error("the scrub found a damaged block; check the disk under --cache-dir", "file", u.path(), "offset", int64(block)*size, "repaired", err == nil)
	}
	s.count(func(a *Activity) { a.ScrubbedBytes += read })
	return next, read
}
