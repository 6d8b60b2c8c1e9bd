package access

import (
	"maps"
	"sync"

	"golang.org/x/time/rate"
)

// The limits of one caller.
const (
	perSecond   = 500
	burst       = 1000
	maxUnderWay = 512 // Leases count.
)

const sweepAbove = 10_000

type limits struct {
	mu      sync.Mutex // Guards callers.
	callers map[string]*allowance
}

type allowance struct {
	rate     *rate.Limiter
	underWay int
}

func (l *limits) enter(name string) (done func(), ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.callers[name]
	if a == nil {
		if l.callers == nil {
			l.callers = map[string]*allowance{}
		} else if len(l.callers) > sweepAbove {
			maps.DeleteFunc(l.callers, func(_ string, a *allowance) bool { return a.underWay == 0 && a.rate.Tokens() > burst/2 })
		}
		a = &allowance{rate: rate.NewLimiter(perSecond, burst)}
		l.callers[name] = a
	}
	if a.underWay >= maxUnderWay || !a.rate.Allow() {
		return nil, false
	}
	a.underWay++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		a.underWay--
	}, true
}
