package prefetch

import (
	"time"

	"stoke.dev/stoke/internal/util/backoff"
)

// A streak is a run of failures. The first retry is at once, and the later ones back off.
type streak struct {
	failures  int
	failedAt  time.Time
	notBefore time.Time
}

// fail reports whether the failure was news. Requests that were in flight
// together fail together, and count as one.
func (s *streak) fail(began, now time.Time) bool {
	if began.Before(s.failedAt) {
		return false
	}
	s.failedAt = now
	s.notBefore = now
	if s.failures > 0 {
		s.notBefore = now.Add(backoff.Source.Pause(s.failures))
	}
	s.failures++
	return true
}

// A gate holds back all requests to a server that has asked for fewer. Each
// refusal halves the number allowed, and each success adds one.
type gate struct {
	streak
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
