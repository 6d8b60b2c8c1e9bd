package prefetch

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	minConnections   = 8
	startConnections = 16
	epoch            = 250 * time.Millisecond
)

// A pace decides how many requests to keep in flight. The total speed over the
// best speed of one request is how many the wire can use; it keeps twice that.
// While the wire has room the total rises with the count, so the count doubles
// each epoch. Once it is full, more requests only slow each other, and it stops.
type pace struct {
	limit, most int
	saturated   bool    // Work had to wait for a slot in this epoch.
	best        float64 // Bytes a second of one request, first byte included.
	speed       float64
	began       time.Time
	bytes       int64

	waits [32]time.Duration // Recent times to first byte.
	seen  int
}

func newPace(most int) pace { return pace{limit: min(startConnections, most), most: most} }

func (p *pace) restart(now time.Time, bytes int64) { p.began, p.bytes, p.saturated = now, bytes, false }

func (p *pace) finished(bytes int64, took time.Duration) {
	p.best = max(p.best, float64(bytes)/took.Seconds())
}

func (p *pace) adapt(now time.Time, bytes int64) {
	took := now.Sub(p.began)
	if took < epoch {
		return
	}
	if speed := float64(bytes-p.bytes) / took.Seconds(); p.saturated && speed > 0 && p.best > 0 {
		p.speed = speed
		want := int(math.Ceil(2 * speed / p.best))
		p.limit = min(max(want, p.limit*3/4, minConnections), 2*p.limit, p.most)
		// Forget slowly, so that a lucky request does not hold the count down for ever.
		p.best *= 0.995
	} else if p.speed == 0 {
		p.speed = speed
	}
	p.restart(now, bytes)
}

func (p *pace) answered(wait time.Duration) {
	p.waits[p.seen%len(p.waits)] = wait
	p.seen++
}

// hedgeAfter is how long a request may crawl before a second one races it.
func (p *pace) hedgeAfter() time.Duration {
	if p.seen == 0 {
		return 500 * time.Millisecond
	}
	waits := p.waits
	recent := waits[:min(p.seen, len(waits))]
	slices.Sort(recent)
	return max(4*recent[len(recent)/2], 150*time.Millisecond)
}

// A backoff spaces out attempts after failures: the first retry is at once, the
// later ones up to 2 s apart, with jitter.
type backoff struct {
	failures  int
	failedAt  time.Time
	notBefore time.Time
}

// fail reports whether the failure was news. Requests that were in flight
// together fail together, and count as one.
func (b *backoff) fail(began, now time.Time, atLeast time.Duration) bool {
	if began.Before(b.failedAt) {
		return false
	}
	var pause time.Duration
	if b.failures > 0 {
		pause = min(25*time.Millisecond<<min(b.failures, 10), 2*time.Second)
		pause -= rand.N(pause / 2)
	}
	b.failures, b.failedAt, b.notBefore = b.failures+1, now, now.Add(max(pause, atLeast))
	return true
}

// A gate holds back all requests to a server that has asked for fewer. Each
// refusal halves the number allowed, and each success adds one.
type gate struct {
	backoff
	inFlight int
	allowed  int // Zero when not throttled.
}

func (g *gate) open(now time.Time) bool {
	return !now.Before(g.notBefore) && (g.allowed == 0 || g.inFlight < g.allowed)
}

func (g *gate) throttled(began, now time.Time, after time.Duration) {
	if g.fail(began, now, after) {
		g.allowed = max(1, (g.inFlight+1)/2)
	}
}

func (g *gate) succeeded() {
	g.failures = 0
	if g.allowed > 0 {
		g.allowed++
	}
}

// A bucket caps a speed. It lends a whole range at a time, and stays shut until
// the debt is repaid.
type bucket struct {
	rate   float64 // Zero means no cap.
	credit float64
	at     time.Time
}

func (b *bucket) open(now time.Time) bool {
	if b.rate == 0 {
		return true
	}
	b.credit = min(b.credit+b.rate*now.Sub(b.at).Seconds(), b.rate*2*tickEvery.Seconds())
	b.at = now
	return b.credit > 0
}

func (b *bucket) take(bytes int64) { b.credit -= float64(bytes) }
