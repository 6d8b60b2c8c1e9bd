package prefetch

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	startConnections = 10
	epoch            = 250 * time.Millisecond
	worthwhile       = 1.2 // The gain in speed that justifies twice the requests.
	maxRest          = 64  // Epochs between trials.
)

// A pace decides how many requests to keep in flight. It tries twice as many for
// an epoch, and keeps them if the total speed rose. Once the wire is full more
// requests only slow each other, and each waiting reader with them, so it goes
// back, and tries ever more rarely.
type pace struct {
	limit, most int
	saturated   bool    // Work had to wait for a slot in this epoch.
	speed       float64 // Bytes a second.
	wire        float64 // A slowly fading maximum of it.
	began       time.Time
	bytes       int64

	before     int // The limit before the trial under way, or 0.
	rest, wait int // Epochs between trials, and until the next.

	waits [32]time.Duration // Recent times to first byte.
	seen  int
}

func newPace(most int) pace { return pace{limit: min(startConnections, most), most: most, wait: 1} }

// restart begins a spell of work. Its first epoch is mostly waiting for first bytes.
func (p *pace) restart(now time.Time, bytes int64) {
	p.limit, p.before, p.wait = cmp.Or(p.before, p.limit), 0, max(p.wait, 1)
	p.began, p.bytes, p.saturated = now, bytes, false
}

func (p *pace) adapt(now time.Time, bytes int64) {
	took := now.Sub(p.began)
	if took < max(epoch, 4*p.typicalWait()) {
		return
	}
	speed, last, saturated := float64(bytes-p.bytes)/took.Seconds(), p.speed, p.saturated
	p.began, p.bytes, p.saturated = now, bytes, false
	if !saturated || speed == 0 { // It says nothing of the wire.
		p.speed = cmp.Or(last, speed)
		return
	}
	p.speed, p.wire = speed, max(speed, p.wire*0.98)
	switch {
	case p.before > 0 && speed < last*worthwhile:
		p.rest = min(max(8, 2*p.rest), maxRest)
		p.limit, p.before, p.wait = p.before, 0, p.rest
	case p.before > 0 && p.limit == p.most:
		p.before = 0
	case p.wait > 0:
		p.wait--
	case p.limit < p.most:
		p.limit, p.before = min(2*p.limit, p.most), p.limit
	}
}

func (p *pace) answered(wait time.Duration) {
	p.waits[p.seen%len(p.waits)] = wait
	p.seen++
}

// typicalWait is the median of the recent times to first byte, or 0.
func (p *pace) typicalWait() time.Duration {
	waits := p.waits
	recent := waits[:max(1, min(p.seen, len(waits)))]
	slices.Sort(recent)
	return recent[len(recent)/2]
}

// hedgeAfter is how long a request may crawl before a second one races it.
func (p *pace) hedgeAfter() time.Duration {
	if p.seen == 0 {
		return 500 * time.Millisecond
	}
	return max(4*p.typicalWait(), 150*time.Millisecond)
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
func (b *backoff) fail(began, now time.Time) bool {
	if began.Before(b.failedAt) {
		return false
	}
	var pause time.Duration
	if b.failures > 0 {
		pause = min(25*time.Millisecond<<min(b.failures, 10), 2*time.Second)
		pause -= rand.N(pause / 2)
	}
	b.failures, b.failedAt, b.notBefore = b.failures+1, now, now.Add(pause)
	return true
}

// A gate holds back all requests to a server that has asked for fewer. Each
// refusal halves the number allowed, and each success adds one.
type gate struct {
	backoff
	inFlight    int
	allowed     int // Zero when not throttled.
	pausedUntil time.Time
	outage      outage
}

// An outage is a time in which a server says that it is down, and when to ask again.
// It holds requests back as a rate limit does, but stops nobody's clock.
type outage struct {
	cause    error
	unbroken bool      // The server has given no other answer since its last refusal.
	since    time.Time // The first refusal, or the last other answer.
	until    time.Time
}

// interrupt takes note of another answer. A delay that was stated still stands.
func (o *outage) interrupt(now time.Time) {
	o.unbroken = false
	o.since = now
}

// outlasts reports whether the server is still down, and has been for longer than patience.
func (o outage) outlasts(patience time.Duration, now time.Time) bool {
	return now.Before(o.until) && now.Sub(o.since) > patience
}

// resumes gives the end of the gate's back-off and of every delay.
func (g *gate) resumes() time.Time {
	return later(later(g.notBefore, g.pausedUntil), g.outage.until)
}

func (g *gate) open(now time.Time) bool {
	return !now.Before(g.resumes()) && (g.allowed == 0 || g.inFlight < g.allowed)
}

func (g *gate) throttled(began, now time.Time, after time.Duration) {
	if after > 0 {
		g.pausedUntil = later(g.pausedUntil, now.Add(after))
		g.outage.interrupt(now)
	}
	if g.fail(began, now) {
		g.allowed = max(1, (g.inFlight+1)/2)
	}
}

func (g *gate) down(began, now time.Time, after time.Duration, cause error) {
	g.throttled(began, now, 0)
	if !g.outage.unbroken {
		g.outage.since = now
	}
	g.outage.unbroken = true
	g.outage.cause = cause
	g.outage.until = later(g.outage.until, now.Add(after))
}

func (g *gate) succeeded(now time.Time) {
	g.outage.interrupt(now)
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
