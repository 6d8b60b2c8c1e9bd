package access

// How many requests each caller, and all callers together, may send.

import (
	"maps"
	"net/http"
	"sync"

	"golang.org/x/time/rate"

	"stoke.dev/stoke/internal/util/httpjson"
)

// The limits of one caller.
const (
	perSecond   = 500
	burst       = 1000
	maxUnderWay = 512 // Leases count.

	maxOfAVolume = 64 // The same for the socket of a volume, since anyone who can make a pod can have one.
)

// The limits of all callers together. Tenants cannot keep the node's operator out.
const (
	maxInAll         = 640
	keptForOperators = 64
)

const sweepAbove = 10_000

var errNodeBusy = httpjson.Errorf(http.StatusTooManyRequests,
	"the daemon is at its limit of %d requests under way, leases and downloads included; try again shortly", maxInAll)

func errCallerBusy(mostOwn int) error {
	return httpjson.Errorf(http.StatusTooManyRequests,
		"a caller may send %d requests a second, and have %d under way; slow down", perSecond, mostOwn)
}

type limits struct {
	mu       sync.Mutex // Guards the fields below, and each allowance.
	callers  map[string]*allowance
	underWay int
}

type allowance struct {
	rate     *rate.Limiter
	underWay int
	shares   shares
}

// enter counts a request until done is called, or gives its refusal.
func (l *limits) enter(name string, mostOwn int, isOperator bool) (own *shares, done func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.allowanceLocked(name)
	if a.underWay >= mostOwn || !a.rate.Allow() {
		return nil, nil, errCallerBusy(mostOwn)
	}
	most := maxInAll
	if isOperator {
		most += keptForOperators
	}
	if l.underWay >= most {
		return nil, nil, errNodeBusy
	}
	a.underWay++
	l.underWay++
	return &a.shares, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		a.underWay--
		l.underWay--
	}, nil
}

func (l *limits) allowanceLocked(name string) *allowance {
	if a := l.callers[name]; a != nil {
		return a
	}
	if l.callers == nil {
		l.callers = map[string]*allowance{}
	}
	if len(l.callers) > sweepAbove {
		maps.DeleteFunc(l.callers, func(_ string, a *allowance) bool { return a.underWay == 0 && a.rate.Tokens() > burst/2 })
	}
	a := &allowance{rate: rate.NewLimiter(perSecond, burst)}
	l.callers[name] = a
	return a
}
