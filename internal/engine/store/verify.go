package store

import (
	"cmp"
	"context"
	"maps"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/prefetch"
)

// A Verdict is what Verify found in one model.
type Verdict struct {
	Name, Revision string
	CheckedBytes   int64
	DamagedBytes   int64
	Err            error // Why some damage is not repaired. It is withdrawn all the same.
}

// Verify reads the cached bytes of one model, or of all if name is empty, from
// the disk and hashes them. It fetches what differs again.
func (s *Store) Verify(ctx context.Context, name string) ([]Verdict, error) {
	var only *entry
	var exact bool
	if name != "" {
		var err error
		if only, _, exact, err = s.known(ctx, name); err != nil {
			return nil, err
		}
	}
	s.mu.Lock()
	entries := slices.DeleteFunc(slices.Collect(maps.Values(s.entries)), func(e *entry) bool {
		return e != only && (only != nil && (exact || e.Name != only.Name) || !s.holdsBytes(e))
	})
	s.mu.Unlock()
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Compare(entryKey(a.Manifest), entryKey(b.Manifest)) })

	var verdicts []Verdict
	for _, e := range entries {
		verdicts = append(verdicts, s.verify(ctx, e))
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
	}
	return verdicts, s.cache.Commit()
}

func (s *Store) verify(ctx context.Context, e *entry) Verdict {
	v := Verdict{Name: e.Name, Revision: e.Revision}
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(min(runtime.GOMAXPROCS(0), 8))
	for _, f := range e.Files {
		if info := s.cache.Info(e.ids[f.Path]); info.CachedBytes > 0 {
			group.Go(func() error {
				damaged, err := s.verifyFile(ctx, e, f, info)
				mu.Lock()
				defer mu.Unlock()
				v.CheckedBytes, v.DamagedBytes = v.CheckedBytes+info.CachedBytes, v.DamagedBytes+damaged
				return err
			})
		}
	}
	v.Err = group.Wait()
	return v
}

func (s *Store) verifyFile(ctx context.Context, e *entry, f model.File, before cache.Info) (damaged int64, err error) {
	s.mu.Lock()
	o, err := s.acquire(e, f)
	s.mu.Unlock()
	if err != nil {
		return 0, err
	}
	defer s.release(o)
	var repairs []*prefetch.Want
	// Opening it has already withdrawn what a cut or a deletion took.
	damaged = max(0, s.cache.Info(o.id).LostBytes-before.LostBytes)
	err = o.blob.DropPages()
	size := o.blob.BlockSize()
	for off := int64(0); off < f.Size && ctx.Err() == nil; off += size {
		if o.blob.Check(int(off / size)) {
			damaged += min(size, f.Size-off)
			if before.CachedBytes < f.Size {
				repairs = append(repairs, o.job.Want(off, 1, prefetch.Blocked))
			}
		}
	}
	if damaged > 0 {
		s.log.Error("cached bytes were damaged, and are being fetched again; check the disk under --cache-dir", "file", e.pathOf(f), "bytes", damaged)
		if before.CachedBytes == f.Size {
			repairs = append(repairs, o.job.Want(0, f.Size, prefetch.Rest))
		}
	}
	for _, want := range repairs {
		err = cmp.Or(err, s.wait(ctx, o, want))
	}
	if err == nil && s.cache.Info(o.id).Sealable {
		err = s.vetIfPossible(ctx, o, use{e, f})
	}
	return damaged, err
}
