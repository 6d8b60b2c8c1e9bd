package planner

// A loader that maps a file from disk waits for one small read at a time. While
// it does, the planner reads the checkpoint into the page cache ahead of it, with
// enough reads in flight to keep each disk at its limit.

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/internal/util/pagecache"
)

const (
	warmChunk   = 16 << 20
	warmReaders = 4                // For each disk.
	warmWatch   = 10 * time.Second // How long after an open its load may begin.
)

// DiskSpeed is the bytes a second of the last read-ahead from the disk, or 0.
func (p *Planner) DiskSpeed() float64 { return float64(p.diskSpeed.Load()) }

// Warm says that the file, which is sealed, may soon be read through the page cache.
func (r *Reader) Warm() {
	p, f := r.p, r.handle.File
	isLargeWeights := model.IsWeights(f.File) && f.Size > warmChunk
	if !p.Prefetch || !isLargeWeights || r.plan.warming.Load() || p.isResident(f) {
		return
	}
	ctx, use := p.Space.Begin(p.Background.Context(), f.Revision, space.Quiet)
	started := p.Background.Go(func() {
		defer use.End()
		if p.isBeingRead(ctx, f) {
			p.WarmFrom(ctx, f)
		}
	})
	if !started {
		use.End()
	}
}

// isResident goes by samples, since counting every page of a hot file takes milliseconds.
func (p *Planner) isResident(f revision.File) bool {
	const samples = 16
	for i := range int64(samples) {
		if n, err := p.Cache.Resident(f.ID, f.Size/samples*i, 1); err == nil && n == 0 {
			return false
		}
	}
	return true
}

// isBeingRead waits until more of a file has entered the page cache than a header would
// bring. That is the only sign of its reads that passthrough leaves.
func (p *Planner) isBeingRead(ctx context.Context, f revision.File) bool {
	before, _ := p.Cache.Resident(f.ID, 0, f.Size)
	deadline := time.Now().Add(warmWatch)
	pause := time.Millisecond
	for time.Now().Before(deadline) && backoff.Sleep(ctx, pause) {
		if now, _ := p.Cache.Resident(f.ID, 0, f.Size); now-before > warmChunk {
			return true
		}
		pause = min(pause*5/4, 100*time.Millisecond)
	}
	return false
}

// WarmFrom reads the checkpoint from f on, as far as memory allows.
func (p *Planner) WarmFrom(ctx context.Context, f revision.File) {
	r := f.Revision
	joined := p.joinPlan(r)
	defer p.leavePlan(joined)
	if joined.warming.Swap(true) {
		return
	}
	defer joined.warming.Store(false)

	checkpoint, _ := r.Tree().Containing(f.Path)
	first := max(0, slices.Index(checkpoint.Weights, f.File))
	byDisk := map[int][]*object.Handle{}
	for _, shard := range slices.Concat(checkpoint.Weights[first:], checkpoint.Weights[:first]) {
		h, err := p.Objects.Open(r.File(shard))
		if err != nil {
			break
		}
		defer h.Close()
		disk := h.Info().Disk
		byDisk[disk] = append(byDisk[disk], h)
	}

	began := time.Now()
	spare := min(pagecache.Spare())
	var read atomic.Int64
	var disks errgroup.Group
	for _, shards := range byDisk {
		disks.Go(func() error { return p.warmShards(ctx, shards, &read, spare) })
	}
	if err := disks.Wait(); err != nil {
		p.Log.Debug("could not read ahead from the disk", "model", r.Name, "cause", err)
	} else if read.Load() >= 16*warmChunk {
		p.diskSpeed.Store(int64(float64(read.Load()) / time.Since(began).Seconds()))
	}
}

// warmShards reads those of one disk in order, until all disks together have read most bytes.
func (p *Planner) warmShards(ctx context.Context, shards []*object.Handle, read *atomic.Int64, most int64) error {
	var readers errgroup.Group
	readers.SetLimit(warmReaders)
	for _, h := range shards {
		for off := int64(0); off < h.File.Size; off += warmChunk {
			if read.Load() >= most || ctx.Err() != nil || !h.Info().Sealable {
				break
			}
			n := min(warmChunk, h.File.Size-off)
			if resident, _ := p.Cache.Resident(h.File.ID, off, n); resident < n {
				read.Add(n)
				readers.Go(func() error { return h.Blob().LoadPages(off, n) })
			}
		}
	}
	return readers.Wait()
}
