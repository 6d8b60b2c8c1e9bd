package prefetch

import (
	"errors"
	"time"

	"stoke.dev/stoke/cache"
)

const (
	tickEvery = 20 * time.Millisecond

	// urgentSlots are requests beyond the pace's limit, kept for readers so that
	// they never queue behind a pull.
	urgentSlots = 8

	// maxWriters is how many of a file's fetches may be queued for the disk before
	// new ones go to the next file. The kernel takes one write to a file at a time,
	// so on a fast wire that is the limit, and only other files can get past it.
	maxWriters = 3
)

// dispatch starts fetches while there are slots and wants. q.mu is held.
func (q *Queue) dispatch() {
	now := time.Now()
	for class := range classes {
		for started := true; started; {
			started = q.hasSlot(class, now) && q.startOne(class, now)
		}
	}
	if !q.ticking && q.busy() && q.ctx.Err() == nil {
		q.ticking = true
		q.running.Go(q.tickLoop)
	}
}

func (q *Queue) hasSlot(class Class, now time.Time) bool {
	slots, lent := q.pace.limit, 0
	for f := range q.fetches {
		if f.class == Lent {
			lent++
		}
	}
	switch {
	case class == Lent:
		return lent < slots
	case class >= Rest && !q.cap.open(now):
		return false
	case class == Blocked:
		slots += urgentSlots
	case class == Ahead: // It starts beside background work, which then waits for it to end.
		for f := range q.fetches {
			if f.class >= Rest && slots < q.pace.limit+urgentSlots/2 {
				slots++
			}
		}
	}
	full := len(q.fetches)-lent >= min(slots, q.opts.MaxConnections)
	q.pace.saturated = q.pace.saturated || full && len(q.wants[class]) > 0
	return !full
}

// startOne starts the next range of a class. Readers take turns; checkpoints
// and pulls go in the order asked, since a finished model is worth more than two halves.
func (q *Queue) startOne(class Class, now time.Time) bool {
	wants := q.wants[class]
	for i, w := range wants {
		j := w.job
		if w.next >= w.hi || class > Lent && j.writers >= maxWriters {
			continue
		}
		lo, hi, checkable := q.nextRange(w)
		if lo >= hi || !checkable && !j.mayTry(now) {
			continue
		}
		w.next = hi
		if class == Ahead {
			copy(wants[i:], wants[i+1:])
			wants[len(wants)-1] = w
		}
		f := &fetch{job: j, class: class, span: span{lo, hi}, checkOnly: checkable, began: now}
		if j.whole && !checkable {
			f.whole, f.wanted, f.span = true, f.span, span{0, j.blocks()}
		}
		if class >= Rest && !checkable {
			q.cap.take(int64(f.hi-f.lo) * j.blob.BlockSize())
		}
		q.start(f)
		return true
	}
	return false
}

// nextRange gives the first run of w's blocks that nobody has or is bringing.
func (q *Queue) nextRange(w *Want) (lo, hi int, checkable bool) {
	j := w.job
	for w.next = max(w.next, w.lo); w.next < w.hi; w.next++ {
		if w.next, _, _ = j.blob.Gap(w.next, w.hi, 0); w.next == w.hi || !j.claimed[w.next] {
			break
		}
	}
	if w.next >= w.hi {
		return 0, 0, false
	}
	// Ranges end on multiples of their size, so that wants which start anywhere
	// leave few scraps between them.
	size, end := q.rangeBlocks(w), w.hi
	if j.eager > 0 {
		end = j.blocks()
	}
	lo, hi, checkable = j.blob.Gap(w.next, end, size-w.next%size)
	for i := lo; i < hi; i++ {
		if j.claimed[i] {
			return lo, i, checkable
		}
	}
	return lo, hi, checkable
}

// rangeBlocks sizes a request. A large one pays for its first byte; small ones
// side by side arrive sooner, which matters at the start of a read and at the
// very end of the work.
func (q *Queue) rangeBlocks(w *Want) int {
	most := q.opts.RangeBlocks
	if w.class == Lent {
		return most
	}
	if w.job.eager == 0 {
		if w.class == Blocked || w.hi-w.start < most {
			return 1
		}
		return most
	}
	left := 0
	for class := Rest; class < classes; class++ {
		for _, other := range q.wants[class] {
			left += max(0, other.hi-other.next)
		}
	}
	for most > 2 && left < most*q.pace.limit/2 {
		most /= 2
	}
	return most
}

// finish accounts for a fetch that has ended. q.mu is held.
func (q *Queue) finish(f *fetch, err error) {
	j, now := f.job, time.Now()
	delete(q.fetches, f)
	j.inFlight--
	if !f.checkOnly {
		j.gate.inFlight--
	}
	for i := f.lo; i < f.hi; i++ {
		delete(j.claimed, i)
	}
	q.end(nil, func(w *Want) bool { return w.job == j && w.satisfied() })
	overlaps := func(w *Want) bool { return w.job == j && w.lo < f.hi && f.lo < w.hi }
	for _, wants := range q.wants {
		for _, w := range wants {
			if overlaps(w) {
				w.next = min(w.next, max(w.lo, f.lo))
			}
		}
	}

	if f.whole {
		j.whole = false // A proxy may ignore Range only now and then.
	}

	var permanent interface{ Permanent() bool }
	switch _, full := errors.AsType[*cache.FullError](err); {
	case f.checkOnly || errors.Is(err, errAborted):
	case err == nil:
		j.backoff, j.lastErr = backoff{}, nil
		j.gate.succeeded(now)
	case needsWhole(err) && !f.whole:
		j.whole = true
	case errors.As(err, &permanent) && permanent.Permanent():
		q.end(err, func(w *Want) bool { return w.job == j && (w.class != Blocked || overlaps(w)) })
	case full && f.class != Blocked:
		q.end(err, func(w *Want) bool { return w.job == j && w.class == f.class })
	default:
		q.stats.Retries++
		j.failed(f, err, now)
	}
}

func (q *Queue) busy() bool {
	for _, wants := range q.wants {
		if len(wants) > 0 {
			return true
		}
	}
	return len(q.fetches) > 0
}

// tickLoop does all that depends on time, and runs only while there is work.
func (q *Queue) tickLoop() {
	tick := time.NewTicker(tickEvery)
	defer tick.Stop()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pace.restart(time.Now(), q.stats.Bytes)
	for q.busy() {
		q.mu.Unlock()
		<-tick.C
		q.mu.Lock()
		now := time.Now()
		q.pace.adapt(now, q.stats.Bytes)
		for f := range q.fetches {
			q.watch(f, now)
		}
		q.expire(now)
		q.dispatch()
	}
	q.ticking = false
}
