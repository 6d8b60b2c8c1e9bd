package prefetch

import (
	"container/heap"
	"context"
	"time"
)

// A Want asks for a span of a blob until it is there, has failed or is dropped.
//
// It stands in a lane's line only while it may have a range to start. Otherwise it waits
// with its job, for a fetch to end or for the job's alarm.
type Want struct {
	job    *Job
	class  Class
	lo, hi int // Blocks. lo moves up as they land, so none is asked for twice.
	next   int // No block below this is left to claim.
	start  int
	since  time.Time
	repeat bool // A reader asks again just after a timeout.

	turn  int64 // Its place in line; the lowest goes first.
	lane  *lane // Whose line it stands in, or nil,
	index int   // and where in that heap.

	done  chan struct{}
	err   error
	ended bool
}

// Want asks for bytes [off, off+n), cut to the blob's size.
func (j *Job) Want(off, n int64, class Class) *Want {
	size := j.blob.BlockSize()
	end := min(off+n, j.blob.Size())
	lo, hi := int(off/size), int((end+size-1)/size)
	w := &Want{job: j, class: class, lo: lo, hi: hi, next: lo, start: lo, since: time.Now(), done: make(chan struct{})}

	q := j.q
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case off >= end || w.satisfiedLocked():
		w.finish(nil)
	case q.ctx.Err() != nil:
		w.finish(ErrClosed)
	case class == Blocked && j.hasJustTimedOutLocked(w.since):
		j.addRepeatLocked(w)
	default:
		j.addLocked(w)
		q.dispatchLocked()
	}
	return w
}

// Done is closed when the span has arrived, or the want has failed or been dropped.
func (w *Want) Done() <-chan struct{} { return w.done }

// Err says why the span did not arrive. Call it after Done is closed.
func (w *Want) Err() error { return w.err }

// Drop withdraws the want. Fetches that it started carry on.
func (w *Want) Drop() {
	q := w.job.q
	q.mu.Lock()
	defer q.mu.Unlock()
	if !w.ended {
		w.endLocked(context.Canceled)
	}
}

func (w *Want) endLocked(err error) {
	w.job.endLocked(err, func(other *Want) bool { return other == w })
}

func (w *Want) finish(err error) {
	w.err = err
	w.ended = true
	close(w.done)
}

// countLocked adds w to the totals of its job and its source's lane, or with -1 takes it out.
func (w *Want) countLocked(sign int) {
	l := w.job.lane
	l.wanted[w.class] += sign
	if w.class >= Rest {
		w.job.eager += sign
		l.unclaimed += sign * max(0, w.hi-w.next)
	}
}

// setNextLocked is the one way to change next, which the lane's totals depend on.
func (w *Want) setNextLocked(next int) {
	w.countLocked(-1)
	w.next = next
	w.countLocked(+1)
}

func (w *Want) satisfiedLocked() bool {
	w.lo, _, _ = w.job.blob.Gap(w.lo, w.hi, 0)
	return w.lo >= w.hi
}

// advanceLocked moves next to the first block that nobody has or is bringing. It gives
// the lane that can bring that block, or nil if there is no such block.
func (w *Want) advanceLocked() *lane {
	j := w.job
	for next := max(w.next, w.lo); next < w.hi; next++ {
		var checkable bool
		next, _, checkable = j.blob.Gap(next, w.hi, 0)
		if next == w.hi || j.claimed[next] {
			continue
		}
		w.setNextLocked(next)
		if checkable {
			return j.q.checks
		}
		return j.lane
	}
	w.setNextLocked(w.hi)
	return nil
}

// lineUpLocked puts w in line. A want with nothing to claim is left out while its job has
// a fetch in flight, since the end of that brings a review.
func (w *Want) lineUpLocked() {
	j := w.job
	idle := len(j.fetches) == 0
	if idle && w.class != Ahead { // Blocks may have been withdrawn. Read-ahead does not go back for them.
		w.setNextLocked(w.lo)
	}
	l := w.advanceLocked()
	if l == nil && idle {
		l = j.q.checks // Its blocks may have just been checked by someone else, which its turn will show.
	}
	w.joinLineLocked(l)
}

// joinLineLocked moves w to l's line, or out of line if l is nil.
func (w *Want) joinLineLocked(l *lane) {
	if w.lane == l {
		return
	}
	w.leaveLineLocked()
	if l != nil {
		w.lane = l
		heap.Push(&l.lines[w.class], w)
		l.activateLocked()
	}
}

func (w *Want) leaveLineLocked() {
	if w.lane != nil {
		heap.Remove(&w.lane.lines[w.class], w.index)
		w.lane = nil
	}
}

// A line is a heap of wants, by their turns.
type line []*Want

func (l *line) Len() int { return len(*l) }

func (l *line) Less(a, b int) bool { return (*l)[a].turn < (*l)[b].turn }

func (l *line) Swap(a, b int) {
	wants := *l
	wants[a], wants[b] = wants[b], wants[a]
	wants[a].index = a
	wants[b].index = b
}

func (l *line) Push(value any) {
	w := value.(*Want)
	w.index = len(*l)
	*l = append(*l, w)
}

func (l *line) Pop() any {
	wants := *l
	last := len(wants) - 1
	w := wants[last]
	wants[last] = nil
	*l = wants[:last]
	return w
}
