package access

// What the requests under way share: memory, beyond the little that each has anyway, and the turns at a route.

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"stoke.dev/stoke/internal/util/httpjson"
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

// A pool is a budget of which one caller may have three quarters, so that none can keep the others out.
type pool struct {
	name  string
	all   *limit.Budget
	share int64

	// most is what one request is charged at most. It is more than half of the pool, so that two such
	// never run at once, and less than a share, so that it need not wait for its caller's small requests.
	most int64
}

func newPool(name string, size int64) *pool {
	return &pool{name, limit.NewBudget(name, size, turnLimit), size * 3 / 4, size * 5 / 8}
}

// pools are apart so that requests which wait for a source do not stop the lists.
type pools struct {
	once        sync.Once
	work, lists *pool
}

func (p *pools) ready() *pools {
	p.once.Do(func() {
		p.work = newPool(fmt.Sprintf("%d MiB for requests under way", workBytes>>20), workBytes)
		p.lists = newPool(fmt.Sprintf("%d MiB for lists being sent", listBytes>>20), listBytes)
	})
	return p
}

// shares are one caller's parts of the pools.
type shares struct {
	mu     sync.Mutex // Guards byPool.
	byPool map[*pool]*limit.Budget
}

func (s *shares) of(p *pool) *limit.Budget {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byPool == nil {
		s.byPool = map[*pool]*limit.Budget{}
	}
	if s.byPool[p] == nil {
		s.byPool[p] = limit.NewBudget(p.name+", of which one caller may have three quarters", p.share, turnLimit)
	}
	return s.byPool[p]
}

// ReserveWork takes bytes for a request that may wait for its caller or for a source, or gives a 429.
// They return when the request ends. Only the goroutine of the request's handler may call it.
// Outside an admitted request it does nothing.
func ReserveWork(ctx context.Context, bytes int64) error {
	if a := admissionOf(ctx); a != nil && bytes > freeBytes {
		return a.take(ctx, a.pools.work, bytes)
	}
	return nil
}

// ReserveList is ReserveWork for a list that is made from what the node knows already.
func ReserveList(ctx context.Context, bytes int64) error {
	if a := admissionOf(ctx); a != nil && bytes > freeBytes {
		return a.take(ctx, a.pools.lists, bytes)
	}
	return nil
}

// Release returns early what a request has reserved.
func Release(ctx context.Context) {
	if a := admissionOf(ctx); a != nil {
		a.release()
	}
}

// AtOnce lets so many admitted requests into next at a time. what names them in a refusal, as "pulls" does.
func AtOnce(most int64, what string, next http.Handler) http.Handler {
	turns := newPool(fmt.Sprintf("%d %s at once", most, what), most)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := admissionOf(r.Context()).take(r.Context(), turns, 1); err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		next.ServeHTTP(w, r)
	})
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

// A reservation is what a request has taken from a pool, and from its caller's share of that.
type reservation struct {
	from            *pool
	cost            int64
	toShare, toPool func() // These return it.
}

// take waits at the caller's share first, so that a flood from one caller is not in line ahead of the others.
// A request that needs more than the pool's most is charged that.
func (a *admission) take(ctx context.Context, from *pool, cost int64) error {
	room := from.most
	for _, earlier := range a.reserved {
		if earlier.from == from {
			room -= earlier.cost
		}
	}
	cost = min(cost, room)
	if cost == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, turnLimit)
	defer cancel()
	toShare, err := a.shares.of(from).Take(ctx, cost)
	if err != nil {
		return err
	}
	toPool, err := from.all.Take(ctx, cost)
	if err != nil {
		toShare()
		return err
	}
	a.reserved = append(a.reserved, reservation{from, cost, toShare, toPool})
	return nil
}

func (a *admission) release() {
	for _, r := range a.reserved {
		r.toPool()
		r.toShare()
	}
	a.reserved = nil
}
