package prefetch

import (
	"slices"
	"time"
)

const (
	// urgentSlots are requests beyond the pace's limit, kept for readers so that
	// they never queue behind a pull.
	urgentSlots = 8

	// yieldingSlots is all that pulls get while another source sends a checkpoint that is
	// being loaded, since the two may share a wire.
	yieldingSlots = 2

	// stalledAfter is how long a fetch may take to fill its buffer, and still count against
	// the cap that all sources share.
	stalledAfter = 500 * time.Millisecond
)

// A lane is one server's part of the queue. What happens to its requests changes the
// slots, the pace, the hedges and the throttling of no other lane.
type lane struct {
	q    *Queue
	pace pace
	gate gate

	jobs      map[*Job]bool // Those that have wants.
	wanted    tally         // Their wants, in line or not.
	unclaimed int           // Blocks that their eager wants have yet to claim.
	lines     [classes]line

	fetches  map[*fetch]bool
	inFlight tally
	moving   tally // The fetches that have not stalled.
	sluggish bool  // One has, and none has moved since. So new ones begin as stalled.
	bytes    int64
	hedged   int64 // Bytes that hedges have asked for.
	lastTurn int64 // When it last started a fetch.
	active   bool  // It is in q.active.
	alarm    alarm // For the gate's opening, and for an outage that lasts.
}

// A tally counts by class.
type tally [classes]int

// own counts what is for this node, and not for a peer.
func (t *tally) own() int { return t[Blocked] + t[Ahead] + t[Rest] + t[Mirror] }

func newLane(q *Queue) *lane {
	l := &lane{q: q, pace: newPace(q.opts.MaxConnections), jobs: map[*Job]bool{}, fetches: map[*fetch]bool{}}
	l.alarm = q.newAlarm(l.reviewLocked)
	return l
}

func (l *lane) activateLocked() {
	if !l.active {
		l.active = true
		l.q.active = append(l.q.active, l)
		l.pace.restart(time.Now(), l.bytes)
	}
}

func (l *lane) hasWorkLocked() bool {
	return len(l.fetches) > 0 || slices.ContainsFunc(l.lines[:], func(wants line) bool { return len(wants) > 0 })
}

// hasSlotLocked reports whether the lane's own limits allow one more fetch of a class.
// If the pace is what forbids it, the pace is told.
func (l *lane) hasSlotLocked(class Class) bool {
	slots := l.pace.limit
	othersAreLoading := l.q.moving[Rest] > l.moving[Rest]+l.q.checks.moving[Rest]
	switch {
	case class == Lent:
		return l.inFlight[Lent] < slots
	case class == Blocked:
		slots += urgentSlots
	case class == Ahead: // It starts beside background work, which then waits for it to end.
		slots += min(l.inFlight[Rest]+l.inFlight[Mirror], urgentSlots/2)
	case class == Mirror && othersAreLoading && l.inFlight[Mirror] >= yieldingSlots:
		return false
	}
	full := l.inFlight.own() >= min(slots, l.q.opts.MaxConnections)
	if full && l.wanted[class] > 0 {
		l.pace.saturated = true
	}
	return !full
}

// goesBeforeLocked shares the cap out evenly: the lane that has less of it goes first, and equals take turns.
func (l *lane) goesBeforeLocked(other *lane) bool {
	if mine, theirs := l.moving.own(), other.moving.own(); mine != theirs {
		return mine < theirs
	}
	return l.lastTurn < other.lastTurn
}

// reviewLocked fails what an outage has held up for too long, and sets the alarm for the
// next time at which the gate can change by itself.
func (l *lane) reviewLocked(now time.Time) {
	patience := l.q.opts.Patience
	if l.gate.outage.outlasts(patience, now) {
		for j := range l.jobs {
			j.expireLocked(now)
		}
	}
	if l.q.ctx.Err() != nil {
		return
	}
	if resumes := l.gate.resumes(); resumes.After(now) {
		l.alarm.setBy(resumes)
	}
	if tooLong := l.gate.outage.since.Add(patience + 1); tooLong.After(now) && tooLong.Before(l.gate.outage.until) {
		l.alarm.setBy(tooLong)
	}
}

// setMovingLocked says whether f counts against the cap that all lanes share.
func (f *fetch) setMovingLocked(moving bool) {
	if f.moving == moving {
		return
	}
	f.moving = moving
	change := -1
	if moving {
		change = +1
	}
	f.lane.moving[f.class] += change
	f.job.q.moving[f.class] += change
}
