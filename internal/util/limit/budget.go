// Package limit bounds the memory that callers can make a server use: through the
// requests under way, and through what a body decodes to. Each refusal is a 4xx that
// names its limit. docs/limits.md has the figures.
package limit

import (
	"context"
	"net/http"
	"time"

	"golang.org/x/sync/semaphore"

	"stoke.dev/stoke/internal/util/httpjson"
)

// A Budget is shared by the requests under way. It is safe for concurrent use.
type Budget struct {
	name string
	size int64
	wait time.Duration
	free *semaphore.Weighted
}

// NewBudget returns a budget of some size, for which a request waits at most wait.
// name follows "the limit of" in a refusal.
func NewBudget(name string, size int64, wait time.Duration) *Budget {
	return &Budget{name: name, size: size, wait: wait, free: semaphore.NewWeighted(size)}
}

// Take takes cost from the budget until release is called, or refuses with a 429.
// A cost above the budget's size takes all of it.
func (b *Budget) Take(ctx context.Context, cost int64) (release func(), err error) {
	cost = min(cost, b.size)
	if !b.free.TryAcquire(cost) {
		ctx, cancel := context.WithTimeout(ctx, b.wait)
		defer cancel()
		if b.free.Acquire(ctx, cost) != nil {
			return nil, httpjson.Errorf(http.StatusTooManyRequests, "the server is at its limit of %s; try again shortly", b.name)
		}
	}
	return func() { b.free.Release(cost) }, nil
}

// Each has each request take one from the budget, until its answer has been written.
func (b *Budget) Each(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		release, err := b.Take(r.Context(), 1)
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		defer release()
		next.ServeHTTP(w, r)
	})
}
