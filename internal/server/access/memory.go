package access

// What the requests under way may hold in memory, beyond the little that each has anyway.

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"stoke.dev/stoke/internal/util/limit"
)

const (
	workBytes = 32 << 20
	listBytes = 16 << 20
	freeBytes = 16 << 10 // What is smaller takes nothing from a pool, and so never waits.

	freeHeadBytes = 4 << 10 // The same for a request's first line and header, once they are parsed.
	fieldBytes    = 100     // What a field takes besides its text.

	// turnLimit is how long a request waits for memory, or for its turn at a route.
	turnLimit = 5 * time.Second
)

// A pool is a budget of memory.
type pool struct {
	*limit.Budget
	most int64 // That one request takes. It leaves a quarter for the others.
}

func newPool(use string, size int64) *pool {
	return &pool{limit.NewBudget(fmt.Sprintf("%d MiB for %s", size>>20, use), size, turnLimit), size * 3 / 4}
}

// pools are apart so that requests which wait for a source do not stop the lists.
type pools struct {
	once        sync.Once
	work, lists *pool
}

func (p *pools) ready() *pools {
	p.once.Do(func() {
		p.work = newPool("requests under way", workBytes)
		p.lists = newPool("lists being sent", listBytes)
	})
	return p
}

// ReserveWork takes bytes for a request that may wait for its caller or for a source, or gives a 429.
// They return when the request ends. Only the goroutine of the request's handler may call it.
// Outside an admitted request it does nothing.
func ReserveWork(ctx context.Context, bytes int64) error {
	if a := admissionOf(ctx); a != nil {
		return a.reserve(ctx, a.pools.work, bytes)
	}
	return nil
}

// ReserveList is ReserveWork for a list that is made from what the node knows already.
func ReserveList(ctx context.Context, bytes int64) error {
	if a := admissionOf(ctx); a != nil {
		return a.reserve(ctx, a.pools.lists, bytes)
	}
	return nil
}

// Release returns early what a request has reserved.
func Release(ctx context.Context) {
	if a := admissionOf(ctx); a != nil {
		a.release()
	}
}

func (a *admission) reserve(ctx context.Context, from *pool, bytes int64) error {
	if bytes <= freeBytes {
		return nil
	}
	return a.take(ctx, from, bytes)
}

// reserveHead charges for a head that is larger than any client's own, since a request keeps its head.
func (a *admission) reserveHead(r *http.Request) error {
	bytes := len(r.RequestURI) + len(r.URL.Path) + len(r.Host)
	for key, values := range r.Header {
		for _, value := range values {
			bytes += fieldBytes + len(key) + len(value)
		}
	}
	if bytes <= freeHeadBytes {
		return nil
	}
	return a.take(r.Context(), a.pools.work, int64(bytes))
}

func (a *admission) take(ctx context.Context, from *pool, bytes int64) error {
	release, err := from.Take(ctx, min(bytes, from.most))
	if err == nil {
		a.reserved = append(a.reserved, release)
	}
	return err
}

func (a *admission) release() {
	for _, release := range a.reserved {
		release()
	}
	a.reserved = nil
}

// AtOnce lets so many requests into next at a time. what names them in a refusal, as "pulls" does.
func AtOnce(most int, what string, next http.Handler) http.Handler {
	return limit.NewBudget(fmt.Sprintf("%d %s at once", most, what), int64(most), turnLimit).Each(next)
}
