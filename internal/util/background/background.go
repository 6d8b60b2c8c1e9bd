// Package background runs the work that outlives a request, and ends all of it together.
package background

import (
	"context"
	"sync"
	"time"

	"stoke.dev/stoke/internal/util/backoff"
)

// A Group is safe for concurrent use.
type Group struct {
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	starting sync.RWMutex // Keeps a Go from slipping in after Close has begun to wait.
}

// New returns a group with no work.
func New() *Group {
	g := &Group{}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	return g
}

// Context ends when the group begins to close.
func (g *Group) Context() context.Context { return g.ctx }

// Go starts work unless the group is closing, and reports whether it did.
func (g *Group) Go(work func()) bool {
	g.starting.RLock()
	defer g.starting.RUnlock()
	if g.ctx.Err() != nil {
		return false
	}
	g.running.Go(work)
	return true
}

// Every repeats work, with a pause before each turn, until the group closes.
func (g *Group) Every(pause time.Duration, work func()) {
	g.Go(func() {
		for backoff.Sleep(g.ctx, pause) {
			work()
		}
	})
}

// Close cancels the group's context, and waits for its work to return.
func (g *Group) Close() {
	g.starting.Lock()
	g.cancel()
	g.starting.Unlock()
	g.running.Wait()
}
