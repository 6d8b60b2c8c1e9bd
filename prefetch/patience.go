package prefetch

// When a failing file is tried again, and when it is given up.

import (
	"cmp"
	"errors"
	"fmt"
	"time"
)

// failAgainFor covers the kernel's own retry of a failed read, which would
// otherwise make the reader wait out the patience twice.
const failAgainFor = time.Second

// PausedUntil gives the end of a delay that the source's rate limit has stated, or the zero
// time if none is holding the job back. A pull waits it out; a reader's patience runs on.
// The delay of an outage does not count.
func (j *Job) PausedUntil() time.Time {
	j.q.mu.Lock()
	defer j.q.mu.Unlock()
	if until := j.pauseEnd(); time.Now().Before(until) {
		return until
	}
	return time.Time{}
}

func (j *Job) pauseEnd() time.Time { return later(j.pausedUntil, j.gate.pausedUntil) }

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// mayTry holds a failing file to one request at a time, after its back-off.
func (j *Job) mayTry(now time.Time) bool {
	if now.Before(later(j.notBefore, j.pauseEnd())) || !j.gate.open(now) {
		return false
	}
	alone := j.failures >= 2 || j.whole
	return !alone || j.inFlight == 0
}

// failed takes note of an error that is worth a retry. q.mu is held.
func (j *Job) failed(f *fetch, err error, now time.Time) {
	if j.lastErr == nil {
		j.failingSince = later(f.began, j.progress)
	}
	j.lastErr = err
	j.fail(f.began, now)

	var throttle interface{ Throttled() (time.Duration, bool) }
	if !errors.As(err, &throttle) {
		return
	}
	after, throttled := throttle.Throttled()
	if !throttled {
		return
	}
	var server interface{ Down() bool }
	if errors.As(err, &server) && server.Down() {
		j.gate.down(f.began, now, after, err)
		return
	}
	var scope interface{ Alone() bool }
	if after > 0 && errors.As(err, &scope) && scope.Alone() {
		j.pausedUntil = later(j.pausedUntil, now.Add(after))
	} else {
		j.gate.throttled(f.began, now, after)
	}
	j.failingSince = later(j.failingSince, j.pauseEnd())
}

// retrying stops the clock of a failing job for the time in which it was not
// allowed to try: a rate limit's delay, and the wait for a slot. q.mu is held.
func (j *Job) retrying(now time.Time) {
	if j.lastErr == nil || j.inFlight > 0 {
		return
	}
	ready := later(later(j.notBefore, j.pausedUntil), j.gate.resumes())
	queued := max(0, now.Sub(ready))
	j.failingSince = later(j.failingSince, j.pauseEnd()).Add(queued)
}

// late reports whether w has waited too long. Only a reader's clock always runs.
// Any other want may simply be queued, so its file or its server must have kept failing.
func (q *Queue) late(w *Want, now time.Time) bool {
	j := w.job
	if now.Sub(later(w.since, j.progress)) <= q.opts.Patience {
		return false
	}
	if w.class == Blocked || j.gate.outage.outlasts(q.opts.Patience, now) {
		return true
	}
	return j.lastErr != nil && j.failedAt.Sub(j.failingSince) > q.opts.Patience
}

// expire fails the wants of files that have made no progress for too long.
func (q *Queue) expire(now time.Time) {
	// Blocks also come and go behind the queue's back, when they are checked.
	q.end(nil, (*Want).satisfied)
	var late []*Want
	for _, wants := range q.wants {
		for _, w := range wants {
			if w.job.inFlight == 0 && w.class != Ahead {
				w.next = w.lo
			}
			if q.late(w, now) {
				late = append(late, w)
			}
		}
	}
	for _, w := range late {
		if w.ended {
			continue
		}
		w.job.gaveUp = now
		q.end(q.timeout(w.job, now), func(other *Want) bool {
			return other == w || other.job == w.job && other.class != Mirror // A pull goes by its own clock.
		})
	}
}

func (q *Queue) timeout(j *Job, now time.Time) error {
	cause := j.lastErr
	if now.Before(j.gate.outage.until) { // The job may never have had its turn.
		cause = j.gate.outage.cause
	}
	return fmt.Errorf("no bytes for %v: %w", q.opts.Patience, cmp.Or(cause, errStalled))
}
