package integrity

import (
	"context"
	"slices"
	"time"

	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/prefetch"
)

// Scrub says how cached bytes are read back from the disk, to find rot.
type Scrub struct {
	Every time.Duration // Zero means never.
	Speed int64         // Bytes a second.
}

// scrubBlocks is read at a time. The file is closed in between, so it can still be evicted.
const scrubBlocks = 8

// pause comes before each round, and before another try at a model whose scrub was stopped.
func (s Scrub) pause() time.Duration { return min(s.Every, time.Minute) }

// An appointment is a model's turn to be scrubbed.
type appointment struct {
	model string
	due   time.Time
}

func byDue(a, b appointment) int { return a.due.Compare(b.due) }

// scrubRound gives each model one turn, when it is due, so the models are listed once in each
// period. One that comes meanwhile is due after all of these, and waits for the next round.
func (c *Checker) scrubRound() {
	var agenda []appointment
	for _, r := range c.Revisions.Under("") {
		agenda = append(agenda, appointment{r.Name, r.History().Scrubbed.Add(c.Scrub.Every)})
	}
	slices.SortFunc(agenda, byDue)
	ends := time.Now().Add(c.Scrub.Every)
	for len(agenda) > 0 {
		next := agenda[0]
		agenda = agenda[1:]
		if next.due.After(ends) || !backoff.Sleep(c.Background.Context(), time.Until(next.due)) {
			return
		}
		if !c.scrubModel(next.model) {
			next.due = time.Now().Add(c.Scrub.pause())
			at, _ := slices.BinarySearchFunc(agenda, next, byDue)
			agenda = slices.Insert(agenda, at, next)
		}
	}
}

// scrubModel scrubs those of a model's revisions that are due. A new one is due when the one that it replaced was.
func (c *Checker) scrubModel(name string) (finished bool) {
	for _, r := range c.Revisions.Family(name).Revisions {
		if time.Since(r.History().Scrubbed) >= c.Scrub.Every && !c.scrubRevision(r) {
			return false
		}
	}
	return true
}

func (c *Checker) scrubRevision(r *revision.Revision) (finished bool) {
	ctx, use := c.Space.Begin(c.Background.Context(), r, space.Quiet)
	defer use.End()
	for f := range r.All() {
		for off := int64(0); off < f.Size && c.Cache.Info(f.ID).CachedBytes > 0; {
			var read int64
			off, read = c.scrubRun(ctx, f, off)
			if !backoff.Sleep(ctx, time.Duration(read*int64(time.Second)/c.Scrub.Speed)) {
				return false
			}
		}
	}
	r.NoteScrubbed()
	return true
}

// scrubRun checks and repairs the blocks from off on, and gives where it stopped.
func (c *Checker) scrubRun(ctx context.Context, f revision.File, off int64) (next, read int64) {
	h, err := c.Objects.Open(f)
	if err != nil {
		return f.Size, 0
	}
	defer h.Close()
	size := h.Blob().BlockSize()
	next = min(off+scrubBlocks*size, f.Size)
	c.Cache.Extents(f.ID, func(at, n int64) { read += max(0, min(at+n, next)-max(at, off)) })
	first := int(off / size)
	for _, block := range h.Blob().Scrub(first, first+scrubBlocks) {
		at := int64(block) * size
		err := h.Want(at, 1, prefetch.Ahead).Wait(ctx)
		c.Log.Error("the scrub found a damaged block; check the disk under --cache-dir or --cache-disk",
			"file", f.MountPath(), "offset", at, "repaired", err == nil)
	}
	c.scrubbedBytes.Add(read)
	return next, read
}
