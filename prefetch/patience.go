package prefetch

// When a failing file is tried again, and when it is given up.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

// The kernel asks again at once for a read that has failed, and the queue cannot tell that
// from a new reader. It goes by the time since the timeout.
const (
	// failAgainFor is how long a read shares the timeout, untried. This failure must be quick:
	// a page fault that a signal interrupts starts again, so a thread that gets signals would
	// never see a slow one.
	failAgainFor = 100 * time.Millisecond

	// Until repeatWithin, a read gets a fresh request, which finds a source that is back. It gets
	// only a short wait, since on a busy machine it may still be the kernel's retry.
	repeatWithin      = time.Second
	minRepeatPatience = time.Second
)

// PausedUntil gives the end of a delay that the source's rate limit has stated, or the zero
// time if none is holding the job back. A pull waits it out; a reader's patience runs on.
// The delay of an outage does not count.
func (j *Job) PausedUntil() time.Time {
	j.q.mu.Lock()
	defer j.q.mu.Unlock()
	if until := j.pauseEndLocked(); time.Now().Before(until) {
		return until
	}
	return time.Time{}
}

func (j *Job) pauseEndLocked() time.Time { return later(j.pausedUntil, j.lane.gate.pausedUntil) }

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// resumesLocked gives the end of the job's own back-off and delay. Its lane may have others.
func (j *Job) resumesLocked() time.Time { return later(j.notBefore, j.pausedUntil) }

// mayTryLocked holds a failing file to one request at a time, after its back-off.
func (j *Job) mayTryLocked(now time.Time) bool {
	if now.Before(j.resumesLocked()) {
		return false
	}
	alone := j.failures >= 2 || j.whole
	return !alone || len(j.fetches) == 0
}

// failedLocked takes note of an error that is worth a retry.
func (j *Job) failedLocked(f *fetch, err error, now time.Time) {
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
		j.lane.gate.down(f.began, now, after, err)
		return
	}
	var scope interface{ Alone() bool }
	if after > 0 && errors.As(err, &scope) && scope.Alone() {
		j.pausedUntil = later(j.pausedUntil, now.Add(after))
	} else {
		j.lane.gate.throttled(f.began, now, after)
	}
	j.failingSince = later(j.failingSince, j.pauseEndLocked())
}

// retryingLocked stops the clock of a failing job for the time in which it was not
// allowed to try: a rate limit's delay, and the wait for a slot.
func (j *Job) retryingLocked(now time.Time) {
	if j.lastErr == nil || len(j.fetches) > 0 {
		return
	}
	ready := later(j.resumesLocked(), j.lane.gate.resumes())
	queued := max(0, now.Sub(ready))
	j.failingSince = later(j.failingSince, j.pauseEndLocked()).Add(queued)
}

// hasJustTimedOutLocked reports whether a want has just failed, and no byte has come since.
func (j *Job) hasJustTimedOutLocked(now time.Time) bool {
	if now.Sub(j.gaveUp) >= repeatWithin {
		return false
	}
	j.collectLocked()
	return j.progress.Before(j.gaveUp)
}

// addRepeatLocked fails a reader's want that follows a timeout, or has the source asked afresh for it.
func (j *Job) addRepeatLocked(w *Want) {
	if w.since.Sub(j.gaveUp) < failAgainFor {
		w.finish(j.timeoutLocked(w.since))
		return
	}
	w.repeat = true
	j.notBefore = time.Time{}
	for _, f := range j.fetches {
		f.doubted = true
	}
	j.addLocked(w)
	j.q.dispatchLocked()
	if len(j.fetches) > 0 {
		return
	}
	for f := range j.lane.fetches { // They may have taken every slot. One that ends is enough.
		if !f.moving {
			f.doubted = true
			return
		}
	}
}

// isOnTrialLocked reports whether w follows a timeout, and the source has sent nothing since.
func (w *Want) isOnTrialLocked() bool { return w.repeat && w.job.progress.Before(w.since) }

// deadlineLocked gives the first moment at which w has had no bytes for too long.
func (w *Want) deadlineLocked() time.Time {
	j := w.job
	patience := j.q.opts.Patience
	if w.isOnTrialLocked() {
		patience = min(patience/2, max(minRepeatPatience, j.lane.pace.hedgeAfter()))
	}
	return later(w.since, j.progress).Add(patience + 1)
}

// isLateLocked reports whether w has waited too long. Only a reader's clock always runs.
// Any other want may simply be queued, so its file or its server must have kept failing.
func (w *Want) isLateLocked(now time.Time) bool {
	j := w.job
	patience := j.q.opts.Patience
	if now.Before(w.deadlineLocked()) {
		return false
	}
	if w.class == Blocked || j.lane.gate.outage.outlasts(patience, now) {
		return true
	}
	return j.lastErr != nil && j.failedAt.Sub(j.failingSince) > patience
}

// expireLocked fails the wants that are late. One that has had all of the patience takes
// the file's others with it, but for a pull's, which goes by its own clock.
func (j *Job) expireLocked(now time.Time) {
	j.collectLocked()
	isLate := func(w *Want) bool { return w.isLateLocked(now) }
	if !slices.ContainsFunc(j.wants, isLate) {
		return
	}
	j.gaveUp = now
	fileFails := slices.ContainsFunc(j.wants, func(w *Want) bool { return isLate(w) && !w.isOnTrialLocked() })
	j.endLocked(j.timeoutLocked(now), func(w *Want) bool { return isLate(w) || fileFails && w.class != Mirror })
}

var errDiskStalled = errors.New("the cache's disk takes no writes; check it")

func (j *Job) timeoutLocked(now time.Time) error {
	cause := j.lastErr
	if outage := j.lane.gate.outage; now.Before(outage.until) { // The job may never have had its turn.
		cause = outage.cause
	}
	if slices.ContainsFunc(j.fetches, func(f *fetch) bool { return f.writing }) {
		cause = errDiskStalled
	}
	return fmt.Errorf("no bytes for %v: %w", j.q.opts.Patience, cmp.Or(cause, errStalled))
}
