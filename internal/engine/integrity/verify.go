package integrity

import (
	"cmp"
	"context"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/prefetch"
)

// A Verdict is what Verify found in one revision.
type Verdict struct {
	Name, Revision string
	CheckedBytes   int64
	DamagedBytes   int64
	Err            error // Why some damage is not repaired. It is withdrawn all the same.
}

// Verify reads a revision's cached bytes from the disk and hashes them. It fetches what differs again.
func (c *Checker) Verify(ctx context.Context, r *revision.Revision) Verdict {
	v := Verdict{Name: r.Name, Revision: r.Revision}
	var damaged atomic.Int64
	var group errgroup.Group
	group.SetLimit(min(runtime.GOMAXPROCS(0), 8))
	for f := range r.All() {
		before := c.Cache.Info(f.ID)
		if before.CachedBytes == 0 {
			continue
		}
		v.CheckedBytes += before.CachedBytes
		group.Go(func() error {
			found, err := c.verifyFile(ctx, f, before)
			damaged.Add(found)
			return err
		})
	}
	v.Err = group.Wait()
	v.DamagedBytes = damaged.Load()
	return v
}

func (c *Checker) verifyFile(ctx context.Context, f revision.File, before cache.Info) (damaged int64, err error) {
	h, err := c.Objects.Open(f)
	if err != nil {
		return 0, err
	}
	defer h.Close()
	// Opening it has already withdrawn what a cut or a deletion took.
	damaged = max(0, h.Info().LostBytes-before.LostBytes)
	wasWhole := before.CachedBytes == f.Size
	err = h.Blob().DropPages()

	var repairs []*object.Want
	size := h.Blob().BlockSize()
	for off := int64(0); off < f.Size && ctx.Err() == nil; off += size {
		if block := int(off / size); h.Blob().Scrub(block, block+1) == nil {
			continue
		}
		damaged += min(size, f.Size-off)
		if !wasWhole {
			repairs = append(repairs, h.Want(off, 1, prefetch.Blocked))
		}
	}
	if damaged > 0 {
		c.Log.Error("cached bytes were damaged, and are being fetched again; check the disk under --cache-dir or --cache-disk",
			"file", f.MountPath(), "bytes", damaged)
	}
	if damaged > 0 && wasWhole {
		repairs = append(repairs, h.Want(0, f.Size, prefetch.Rest))
	}
	for _, want := range repairs {
		err = cmp.Or(err, want.Wait(ctx))
	}
	if err == nil && h.Info().Sealable {
		err = c.CheckIfPossible(ctx, h)
	}
	return damaged, err
}
