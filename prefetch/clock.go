package prefetch

// All that depends on time. Fetches in flight are looked at on each tick. What waits has
// an alarm instead, so it costs nothing however much of it there is.

import (
	"slices"
	"time"
)

const tickEvery = 20 * time.Millisecond

// needsTicksLocked reports whether a fetch is in flight, or one waits for bandwidth.
func (q *Queue) needsTicksLocked() bool {
	if q.ctx.Err() != nil {
		return false
	}
	if q.stats.InFlight > 0 {
		return true
	}
	isEager := func(l *lane) bool { return len(l.lines[Rest]) > 0 || len(l.lines[Mirror]) > 0 }
	return q.bandwidth.inDebt() && slices.ContainsFunc(q.active, isEager)
}

func (q *Queue) startTickingLocked(now time.Time) {
	if q.ticking || !q.needsTicksLocked() {
		return
	}
	q.ticking = true
	for _, l := range q.active {
		l.pace.restart(now, l.bytes)
	}
	q.running.Go(func() {
		ticker := time.NewTicker(tickEvery)
		defer ticker.Stop()
		for range ticker.C {
			if !q.tick() {
				return
			}
		}
	})
}

// tick reports whether another is needed.
func (q *Queue) tick() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.collectLocked()
	now := time.Now()
	for _, l := range q.active {
		l.pace.adapt(now, l.bytes)
		for f := range l.fetches {
			if f.moving && now.Sub(f.filled) > stalledAfter {
				l.sluggish = true
				f.setMovingLocked(false)
			}
			f.watchLocked(now)
			if j := f.job; f == j.fetches[0] { // A want may need only the start of a range.
				j.endLocked(nil, (*Want).satisfiedLocked)
			}
		}
	}
	q.dispatchLocked()
	q.active = slices.DeleteFunc(q.active, func(l *lane) bool {
		l.active = l.hasWorkLocked()
		return !l.active
	})
	q.publishSpeedLocked()
	q.ticking = q.needsTicksLocked()
	return q.ticking
}

// An alarm calls a review with q.mu held, and then starts what that has made possible.
// It may ring early, so each review sets it anew. q.mu guards it.
type alarm struct {
	q      *Queue
	review func(now time.Time)
	timer  *time.Timer
	at     time.Time // Zero when it is not set.
}

func (q *Queue) newAlarm(review func(now time.Time)) alarm { return alarm{q: q, review: review} }

// setBy makes the alarm ring no later than at.
func (a *alarm) setBy(at time.Time) {
	if !a.at.IsZero() && !at.Before(a.at) {
		return
	}
	a.at = at
	if a.timer == nil {
		a.timer = time.AfterFunc(time.Until(at), a.ring)
	} else {
		a.timer.Reset(time.Until(at))
	}
}

func (a *alarm) stop() {
	if !a.at.IsZero() {
		a.at = time.Time{}
		a.timer.Stop()
	}
}

func (a *alarm) ring() {
	a.q.mu.Lock()
	defer a.q.mu.Unlock()
	a.stop()
	a.review(time.Now())
	a.q.dispatchLocked()
}
