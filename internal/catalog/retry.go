package catalog

// How long a source is waited for, and how often it is asked.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"time"

	"stoke.dev/stoke/internal/origin"
)

const (
	attempts      = 3
	checkPatience = 15 * time.Second
)

// Check asks each source for its first entry, so that a wrong setting fails at
// start. A source that has worked before only gets a warning: it may be down,
// and its cached models must still be served.
func (c *Catalog) Check(ctx context.Context) error {
	for _, root := range c.opts.Roots {
		if _, onHub := root.Source.(origin.Hub); onHub {
			continue // It has nothing to list.
		}
		c.mu.Lock()
		known := false
		for p, f := range c.folders {
			src, _ := c.Locate(p)
			known = known || src == root.Source && f.listing != nil
		}
		c.refresh(root.Name)
		c.mu.Unlock()
		if known {
			continue // The refresh warns if it fails.
		}
		err := c.retry(ctx, checkPatience, func() {}, func(ctx context.Context, _ func()) error {
			for _, err := range root.Source.List(ctx, "") {
				return err
			}
			return nil
		})
		if errors.Is(err, fs.ErrNotExist) {
			c.opts.Log.Warn("the source holds nothing yet; if it should, check the prefix in --source", "source", root.Source.ID())
		} else if err != nil {
			return err
		}
	}
	return nil
}

// retry makes a few attempts, and more while the source only asks for a pause.
// An attempt ends if it goes too long without calling alive.
func (c *Catalog) retry(ctx context.Context, patience time.Duration, failed func(), attempt func(ctx context.Context, alive func()) error) error {
	began, silence := time.Now(), patience/attempts
	for n := 1; ; n++ {
		ctx, cancel := context.WithCancelCause(ctx)
		timer := time.AfterFunc(silence, func() {
			cancel(fmt.Errorf("no answer for %v; check the endpoint and the network", silence))
		})
		err := attempt(ctx, func() { timer.Reset(silence) })
		timer.Stop()
		cancel(nil)
		if err == nil || errors.Is(err, fs.ErrNotExist) || origin.IsPermanent(err) {
			return err
		}
		failed()
		pause := min(25*time.Millisecond<<min(n, 10), 2*time.Second)
		pause -= rand.N(pause / 2)
		if e, ok := errors.AsType[*origin.Error](err); ok && e.Busy {
			pause = max(pause, e.After)
		} else if n >= attempts {
			return err
		}
		if time.Since(began)+pause > patience {
			return err
		}
		select {
		case <-time.After(pause):
		case <-c.ctx.Done():
			return err
		}
	}
}
