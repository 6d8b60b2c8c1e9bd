package integrity

// The checks of what readers have completed. They wait for the load to end, which needs the CPU.

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
)

const (
	checkAgainAfter = time.Minute
	filesAtOnce     = 16
)

// A queue has the revisions that may have a whole file which has not been checked.
type queue struct {
	mu          sync.Mutex
	due         map[*revision.Revision]bool
	later       []postponed     // In the order of their times.
	busySources map[string]bool // Each source has one revision checked at a time, so a silent one holds up only its own.
}

type postponed struct {
	revision *revision.Revision
	until    time.Time
}

// Enqueue has revisions looked at. A new one may have blobs that another completed.
func (c *Checker) Enqueue(revisions ...*revision.Revision) {
	q := &c.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range revisions {
		q.due[r] = true
	}
}

func (q *queue) remove(r *revision.Revision) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.due, r)
}

func (q *queue) postpone(r *revision.Revision) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.later = append(q.later, postponed{r, time.Now().Add(checkAgainAfter)})
}

// take gives what is due, for each source that has no check under way. Each is busy until done.
func (q *queue) take() map[string][]*revision.Revision {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.later) > 0 && !time.Now().Before(q.later[0].until) {
		q.due[q.later[0].revision] = true
		q.later = q.later[1:]
	}
	if len(q.due) == 0 {
		return nil
	}
	taken := map[string][]*revision.Revision{}
	rest := map[*revision.Revision]bool{}
	for r := range q.due {
		if q.busySources[r.Source] {
			rest[r] = true
		} else {
			taken[r.Source] = append(taken[r.Source], r)
		}
	}
	q.due = rest
	for source := range taken {
		q.busySources[source] = true
	}
	return taken
}

func (q *queue) done(source string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.busySources, source)
}

func (c *Checker) checkDue() {
	for source, revisions := range c.queue.take() {
		c.Background.Go(func() {
			defer c.queue.done(source)
			for _, r := range revisions {
				c.checkRevision(r)
			}
		})
	}
}

func (c *Checker) checkRevision(r *revision.Revision) {
	if c.Background.Context().Err() != nil || c.Revisions.Get(r.Key()) != r {
		return
	}
	files := slices.DeleteFunc(slices.Collect(r.All()), func(f revision.File) bool { return !c.awaitsCheck(f) })
	if len(files) == 0 {
		return
	}
	if c.Loading(r) || c.Space.Activity(r).Fetching {
		c.Enqueue(r)
		return
	}
	ctx, use := c.Space.Begin(c.Background.Context(), r, space.Quiet)
	defer use.End()
	if err := c.checkFiles(ctx, files); err != nil {
		c.Log.Debug("could not check a model against its source's checksums", "model", r.Name, "cause", err)
		c.queue.postpone(r)
	}
}

func (c *Checker) awaitsCheck(f revision.File) bool {
	info := c.Cache.Info(f.ID)
	return info.Sealable && !info.Vetted && f.Size > 0
}

// checkFiles gives errNoChecksum if a checksum cannot be had, unless another file is wrong.
func (c *Checker) checkFiles(ctx context.Context, files []revision.File) error {
	var group errgroup.Group
	group.SetLimit(filesAtOnce)
	var sourceIsAway atomic.Bool
	for _, f := range files {
		group.Go(func() error {
			if sourceIsAway.Load() || !c.awaitsCheck(f) {
				return nil
			}
			h, err := c.Objects.Open(f)
			if err != nil {
				return err
			}
			defer h.Close()
			err = c.Check(ctx, h)
			if errors.Is(err, errNoChecksum) {
				sourceIsAway.Store(true)
				return nil
			}
			return err
		})
	}
	if err := group.Wait(); err != nil || !sourceIsAway.Load() {
		return err
	}
	return errNoChecksum
}
