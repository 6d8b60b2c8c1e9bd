package prefetch

// Which range starts next, and what its end means.

import (
	"context"
	"errors"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
)

// maxWriters is how many of a file's fetches may be queued for the disk before
// new ones go to the next file. The kernel takes one write to a file at a time,
// so on a fast wire that is the limit, and only other files can get past it.
const maxWriters = 3

// dispatchLocked starts fetches while there are slots and wants.
func (q *Queue) dispatchLocked() {
	now := time.Now()
	q.readmitCrowdedLocked()
	for class := range classes {
		for {
			l := q.nextLaneLocked(class, now)
			if l == nil {
				break
			}
			l.lines[class][0].takeTurnLocked(now)
		}
	}
	q.startTickingLocked(now)
}

// readmitCrowdedLocked lines up the wants of the crowded jobs that have room for a writer again.
func (q *Queue) readmitCrowdedLocked() {
	for j := range q.crowded {
		if j.writers.Load() >= maxWriters {
			continue
		}
		delete(q.crowded, j)
		for _, w := range j.wants {
			w.lineUpLocked()
		}
	}
}

// nextLaneLocked gives the lane whose first want of a class goes next, or nil if none may.
func (q *Queue) nextLaneLocked(class Class, now time.Time) *lane {
	if class >= Rest && !q.bandwidth.open(now) {
		return nil
	}
	var next *lane
	for _, l := range q.active {
		ready := l.hasSlotLocked(class) && len(l.lines[class]) > 0 && l.gate.open(now)
		if ready && (next == nil || l.goesBeforeLocked(next)) {
			next = l
		}
	}
	if class != Lent && q.moving.own() >= q.opts.MaxConnections {
		return nil
	}
	return next
}

func (q *Queue) nextTurnLocked() int64 {
	q.turns++
	return q.turns
}

// takeTurnLocked starts the next range of w, which is first in line, or else takes w out
// of that line. Read-ahead then goes to the back, so that its readers take turns. The
// others keep their places, since a finished model is worth more than two halves.
func (w *Want) takeTurnLocked(now time.Time) {
	j, q := w.job, w.job.q
	l := w.advanceLocked()
	switch {
	case l == nil && w.satisfiedLocked():
		w.endLocked(nil)
	case l == nil && len(j.fetches) == 0 && w.class != Ahead: // A block was withdrawn while it stood in line.
		w.lineUpLocked()
	case l != w.lane:
		w.joinLineLocked(l)
	case w.class > Lent && j.writers.Load() >= maxWriters:
		q.crowded[j] = true
		w.leaveLineLocked()
	case l != q.checks && !j.mayTryLocked(now):
		w.leaveLineLocked()
	default:
		w.startRangeLocked(now)
	}
}

// startRangeLocked starts a fetch of the run of missing blocks at w.next.
func (w *Want) startRangeLocked(now time.Time) {
	j, q, l := w.job, w.job.q, w.lane
	blocks, checkable := w.nextRangeLocked()
	if blocks.lo == blocks.hi || checkable != (l == q.checks) {
		return // The blocks have just changed, which its next turn will see.
	}
	w.setNextLocked(blocks.hi)
	if w.class == Ahead {
		w.leaveLineLocked()
		w.turn = q.nextTurnLocked()
	}
	f := &fetch{job: j, lane: l, class: w.class, span: blocks, checkOnly: checkable, began: now, filled: now}
	f.flow.filled = now
	if j.whole && !checkable {
		f.whole = true
		f.wanted = blocks
		f.span = span{0, j.blocks()}
	}
	if w.class >= Rest && !checkable {
		q.bandwidth.take(int64(f.hi-f.lo) * j.blob.BlockSize())
	}
	f.startLocked()
	w.lineUpLocked()
}

// nextRangeLocked gives the run of blocks from w.next that nobody has or is bringing.
func (w *Want) nextRangeLocked() (blocks span, checkable bool) {
	j := w.job
	end := w.hi
	if j.eager > 0 {
		end = j.blocks()
	}
	// Ranges end on multiples of their size, so that wants which start anywhere
	// leave few scraps between them.
	size := w.rangeBlocksLocked()
	lo, hi, checkable := j.blob.Gap(w.next, end, size-w.next%size)
	for i := lo; i < hi; i++ {
		if j.claimed[i] {
			return span{lo, i}, checkable
		}
	}
	return span{lo, hi}, checkable
}

// rangeBlocksLocked sizes a request. A large one pays for its first byte; small ones
// side by side arrive sooner, which matters at the start of a read and at the
// very end of the work.
func (w *Want) rangeBlocksLocked() int {
	most := w.job.q.opts.RangeBlocks
	if w.class == Lent {
		return most
	}
	if w.job.eager == 0 {
		if w.class == Blocked || w.hi-w.start < most {
			return 1
		}
		return most
	}
	l := w.job.lane
	for most > 2 && l.unclaimed < most*l.pace.limit/2 {
		most /= 2
	}
	return most
}

// startLocked claims f's blocks and its slot, and runs it.
func (f *fetch) startLocked() {
	j, l, q := f.job, f.lane, f.job.q
	for i := f.lo; i < f.hi; i++ {
		j.claimed[i] = true
	}
	f.ctx, f.cancel = context.WithCancelCause(q.ctx)
	if !f.checkOnly {
		j.retryingLocked(f.began)
	}
	j.fetches = append(j.fetches, f)
	l.fetches[f] = true
	l.inFlight[f.class]++
	l.gate.inFlight++
	l.lastTurn = q.nextTurnLocked()
	q.stats.InFlight++
	f.setMovingLocked(!l.sluggish)
	q.running.Go(func() { f.finish(f.run()) })
}

// releaseLocked undoes startLocked. What f has not brought may be claimed again.
func (f *fetch) releaseLocked() {
	j, l := f.job, f.lane
	for i := f.lo; i < f.hi; i++ {
		delete(j.claimed, i)
	}
	j.fetches = slices.DeleteFunc(j.fetches, func(other *fetch) bool { return other == f })
	delete(l.fetches, f)
	l.inFlight[f.class]--
	l.gate.inFlight--
	j.q.stats.InFlight--
	f.setMovingLocked(false)

	j.endLocked(nil, (*Want).satisfiedLocked)
	for _, w := range j.wants {
		if f.overlaps(w) {
			w.setNextLocked(min(w.next, max(w.lo, f.lo)))
		}
	}
}

func (s span) overlaps(w *Want) bool { return w.lo < s.hi && s.lo < w.hi }

// finish accounts for a fetch that has ended, and starts the next.
func (f *fetch) finish(err error) {
	j, q := f.job, f.job.q
	f.cancel(errAborted)

	q.mu.Lock()
	j.collectLocked()
	now := time.Now()
	f.releaseLocked()
	f.noteOutcomeLocked(err, now)
	j.reviewLocked(now)
	f.lane.reviewLocked(now)
	q.dispatchLocked()
	var idle func()
	if len(j.fetches) == 0 {
		idle = j.idle
		j.idle = nil
	}
	q.mu.Unlock()

	if idle != nil {
		idle()
	}
}

// noteOutcomeLocked decides between a retry and the failure of the wants that f was for.
func (f *fetch) noteOutcomeLocked(err error, now time.Time) {
	j := f.job
	if f.whole {
		j.whole = false // A proxy may ignore Range only now and then.
	}
	_, noRoom := errors.AsType[*cache.FullError](err)
	switch {
	case f.checkOnly || errors.Is(err, errAborted):
	case err == nil:
		j.streak = streak{}
		j.lastErr = nil
		j.lane.gate.succeeded(now)
	case needsWhole(err) && !f.whole:
		j.whole = true
	case isPermanent(err):
		j.endLocked(err, func(w *Want) bool { return w.class != Blocked || f.overlaps(w) })
	case noRoom && f.class != Blocked:
		j.endLocked(err, func(w *Want) bool { return w.class == f.class })
	default:
		j.q.stats.Retries++
		j.failedLocked(f, err, now)
	}
}

func isPermanent(err error) bool {
	var final interface{ Permanent() bool }
	return errors.As(err, &final) && final.Permanent()
}
