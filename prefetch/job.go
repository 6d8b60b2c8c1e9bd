package prefetch

import (
	"slices"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
)

// A Job is one blob's place in the queue. A blob has at most one.
type Job struct {
	q    *Queue
	blob *cache.Blob
	src  Source
	lane *lane

	writers atomic.Int32 // The fetches that are writing, or waiting to.

	wants    []*Want
	eager    int // Wants for the whole blob, whose fetches need not be sparing.
	fetches  []*fetch
	claimed  map[int]bool // Blocks that a fetch is bringing.
	idle     func()       // Called when the last fetch in flight ends.
	whole    bool         // The next fetch, or the one in flight, takes the blob in one pass.
	progress time.Time    // When new bytes last came.
	alarm    alarm        // For the end of a pause, or of a want's patience.

	streak
	lastErr      error
	failingSince time.Time
	pausedUntil  time.Time
	gaveUp       time.Time // When a want last timed out.
}

// NewJob lets blob be wanted.
func (q *Queue) NewJob(blob *cache.Blob, src Source) *Job {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.lanes[src.Origin] == nil {
		q.lanes[src.Origin] = newLane(q)
	}
	j := &Job{q: q, blob: blob, src: src, lane: q.lanes[src.Origin], claimed: map[int]bool{}}
	j.alarm = q.newAlarm(j.reviewLocked)
	return j
}

// WhenIdle calls f once none of the job's fetches is in flight, which may be at
// once. Only then may the blob be closed. A later call replaces an earlier f.
func (j *Job) WhenIdle(f func()) {
	j.q.mu.Lock()
	idle := len(j.fetches) == 0
	if !idle {
		j.idle = f
	}
	j.q.mu.Unlock()
	if idle {
		f()
	}
}

// Idle reports whether none of the job's fetches is in flight.
func (j *Job) Idle() bool {
	j.q.mu.Lock()
	defer j.q.mu.Unlock()
	return len(j.fetches) == 0
}

// Abort cancels the job's fetches in flight. Wants that remain start new ones.
func (j *Job) Abort() {
	j.q.mu.Lock()
	defer j.q.mu.Unlock()
	for _, f := range j.fetches {
		f.cancel(errAborted)
	}
}

func (j *Job) blocks() int { return int((j.blob.Size() + j.blob.BlockSize() - 1) / j.blob.BlockSize()) }

// addLocked takes on a want.
func (j *Job) addLocked(w *Want) {
	j.wants = append(j.wants, w)
	j.lane.jobs[j] = true
	w.countLocked(+1)
	w.turn = j.q.nextTurnLocked()
	w.lineUpLocked()
	j.alarm.setBy(w.deadlineLocked())
	if resumes := j.resumesLocked(); resumes.After(w.since) {
		j.alarm.setBy(resumes)
	}
}

// endLocked finishes the job's wants that match.
func (j *Job) endLocked(err error, match func(*Want) bool) {
	j.wants = slices.DeleteFunc(j.wants, func(w *Want) bool {
		if !match(w) {
			return false
		}
		w.leaveLineLocked()
		w.countLocked(-1)
		w.finish(err)
		return true
	})
	if len(j.wants) == 0 {
		delete(j.lane.jobs, j)
		j.alarm.stop()
	}
}

// reviewLocked brings the job's wants up to date. It ends those that have their bytes or
// have waited too long, puts the others in line, and sets the alarm for the next review.
func (j *Job) reviewLocked(now time.Time) {
	j.endLocked(nil, (*Want).satisfiedLocked)
	j.expireLocked(now)
	for _, w := range j.wants {
		w.lineUpLocked()
		if deadline := w.deadlineLocked(); deadline.After(now) {
			j.alarm.setBy(deadline)
		}
	}
	if resumes := j.resumesLocked(); len(j.wants) > 0 && resumes.After(now) {
		j.alarm.setBy(resumes)
	}
}
