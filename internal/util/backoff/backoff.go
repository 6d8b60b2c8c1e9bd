// Package backoff spaces out the attempts that follow a failure.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// A Policy doubles the pause at each failure, from First up to Most.
type Policy struct{ First, Most time.Duration }

// Source is the policy for requests to a source.
var Source = Policy{First: 50 * time.Millisecond, Most: 2 * time.Second}

// Pause gives the wait after so many failures in a row. Up to half of it is left out at
// random, so that clients which failed together do not return together.
func (p Policy) Pause(failures int) time.Duration {
	pause := p.First
	for ; failures > 1 && pause < p.Most; failures-- {
		pause *= 2
	}
	pause = min(pause, p.Most)
	return pause - rand.N(pause/2+1)
}

// Sleep waits for d, and reports whether ctx has lasted.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
