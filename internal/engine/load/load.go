// Package load follows the loads of one revision of a model, from the opens and the
// waits of its readers. A loader does not say when it begins or ends, so both are inferred,
// unless `stoke run` has declared them.
//
// A load that comes through a model's plain name holds that name: the name goes on
// meaning its revision until the load is over, whatever the source has by then.
//
// Load is a pure state machine. The Tracker runs one for each revision, and keeps them in a
// Journal across a restart of the daemon. ColdStarts measures those that had to fetch.
package load

import (
	"maps"
	"slices"
	"time"
)

const (
	// Gap is how long a loader may go without progress before its load counts as over.
	Gap = 3 * time.Second
	// slowLoader is the least speed, in bytes a second, at which a loader is taken to get
	// through a shard. Its reads cannot be seen, and it opens the next only afterwards.
	slowLoader = 50e6
	// repeatsFor is how long after a load's first pass over its shards another pass may begin.
	// A loader may read every header and then every tensor, and one replica may follow another
	// closely. Without an end, one that loads again and again would never see a new revision.
	repeatsFor = 30 * time.Second
	// declaredFor is the longest that an engine which never gets ready keeps its model's name.
	declaredFor = 10 * time.Minute
)

// A Load is the state of one revision. The zero Load is idle.
type Load struct {
	opened    map[string]bool
	awaited   map[string]bool // The other shards of the checkpoints that have been begun.
	lagging   map[string]int  // For each shard, the readers who opened the first after another had, and have yet to open this.
	ends      time.Time       // Unless there is more progress.
	holdsTo   time.Time       // The same, counting only progress through the plain name.
	passed    time.Time       // When it first had opened every shard.
	uncounted bool            // It is a new start that has not reached the weights yet.

	declared   map[uint64]bool // The engines that are starting.
	declaredTo time.Time       // They hold the name until then, at the most.
}

// An Event is something that has happened to a revision.
type Event interface {
	apply(*Load, time.Time) []Action
}

// An Action is what the owner of a Load must do after a step.
type Action int

// The actions.
const (
	CountStart    Action = iota + 1 // A start has begun.
	ReportWeights                   // That start has reached the weights.
	Save                            // The Record has changed.
)

// Step moves the load on.
func (l *Load) Step(event Event, now time.Time) []Action { return event.apply(l, now) }

// Running reports whether a load is under way.
func (l *Load) Running(now time.Time) bool { return now.Before(l.ends) }

// Holds reports whether the model's plain name must still mean this revision.
func (l *Load) Holds(now time.Time) bool { return now.Before(l.holdsTo) || l.isDeclared(now) }

func (l *Load) isDeclared(now time.Time) bool { return len(l.declared) > 0 && now.Before(l.declaredTo) }

// HasOpened reports whether the load under way has opened a file.
func (l *Load) HasOpened(file string, now time.Time) bool { return l.Running(now) && l.opened[file] }

// Opened is a reader's open of a file.
type Opened struct {
	File    string
	Size    int64
	Shards  []string // Of the file's checkpoint, in order, if it is a shard. Once HasOpened, only the first needs them.
	Weights bool     // Using the file means that the model is being loaded.
	// Fresh says that the revision has been idle. A slow loader that pauses between two
	// shards for longer than was allowed is still the same start.
	Fresh   bool
	MayHold bool // It came through the plain name, and no other revision has that.
	Again   bool // An earlier daemon opened it, so it begins no start.
}

// Opening one file again and again is no progress, or a poller would hold an old revision for ever.
func (e Opened) apply(l *Load, now time.Time) (actions []Action) {
	if !l.Running(now) {
		l.opened, l.awaited = map[string]bool{}, map[string]bool{}
		l.lagging = nil
		l.passed = time.Time{}
		if e.Fresh && !e.Again {
			l.uncounted = true
			actions = append(actions, CountStart)
		}
	}
	if l.uncounted && e.Weights {
		l.uncounted = false
		actions = append(actions, ReportWeights)
	}
	if e.beginsAnotherPass(l) {
		for _, shard := range e.Shards {
			delete(l.opened, shard)
		}
	}
	takesName := e.MayHold && !now.Before(l.holdsTo) // Readers of MODEL@REVISION have been alone so far.
	if l.opened[e.File] && !e.Again && !takesName {
		return append(actions, e.repeat(l, now)...)
	}

	wasAwaited := l.awaited[e.File]
	l.opened[e.File] = true
	delete(l.awaited, e.File)
	for _, shard := range e.Shards {
		if !l.opened[shard] {
			l.awaited[shard] = true
		}
	}
	if len(l.awaited) > 0 {
		l.extend(now.Add(time.Duration(float64(e.Size) / slowLoader * float64(time.Second))))
	} else {
		l.ends = now // No shard is to follow, so the time allowed for the last one is not needed.
	}
	Progressed{e.MayHold}.apply(l, now)
	if wasAwaited && len(l.awaited) == 0 {
		l.endPass(now)
	}
	return append(actions, Save)
}

// repeat follows the open of a file that the load has opened before. That is progress only
// for a second reader of the shards, who is behind the first.
func (e Opened) repeat(l *Load, now time.Time) []Action {
	if len(e.Shards) > 0 && e.File == e.Shards[0] {
		if l.lagging == nil {
			l.lagging = map[string]int{}
		}
		for _, shard := range e.Shards[1:] {
			l.lagging[shard]++
		}
		return nil
	}
	if l.lagging[e.File] == 0 {
		return nil
	}
	l.lagging[e.File]--
	if l.lagging[e.File] == 0 {
		delete(l.lagging, e.File)
	}
	return Progressed{e.MayHold}.apply(l, now)
}

func (l *Load) isBetweenShards() bool { return len(l.awaited) > 0 || len(l.lagging) > 0 }

// beginsAnotherPass reports whether a loader is back at the first shard, after a later one.
func (e Opened) beginsAnotherPass(l *Load) bool {
	if e.Again || len(e.Shards) < 2 || e.File != e.Shards[0] || !l.opened[e.File] {
		return false
	}
	return slices.ContainsFunc(e.Shards[1:], func(shard string) bool { return l.opened[shard] })
}

// endPass ends a load that has gone on repeating itself. Between two passes is where a new revision does no harm.
func (l *Load) endPass(now time.Time) {
	if l.passed.IsZero() {
		l.passed = now
	} else if now.Sub(l.passed) > repeatsFor {
		l.ends, l.holdsTo = now, now
	}
}

func (l *Load) extend(until time.Time) {
	if until.After(l.ends) {
		l.ends = until
	}
}

// Progressed is a read that has had its bytes after a wait.
type Progressed struct{ MayHold bool }

func (e Progressed) apply(l *Load, now time.Time) (actions []Action) {
	if l.opened == nil {
		l.opened, l.awaited = map[string]bool{}, map[string]bool{}
	}
	l.extend(now.Add(Gap))
	if !e.MayHold {
		return nil
	}
	if !now.Before(l.holdsTo) {
		actions = append(actions, Save)
	}
	l.holdsTo = l.ends
	return actions
}

// Declared is the start of an engine that will read by the plain name. It may read the config long before
// the weights, so it holds the name until it is Undeclared.
type Declared struct {
	ID uint64
	// Outdated says that the source has a newer revision. Engines that overlap must not keep that out for ever.
	Outdated bool
}

func (e Declared) apply(l *Load, now time.Time) []Action {
	if l.declared == nil {
		l.declared = map[uint64]bool{}
	}
	l.declared[e.ID] = true
	if !e.Outdated || l.declaredTo.IsZero() {
		l.declaredTo = now.Add(declaredFor)
	}
	return nil
}

// Undeclared says that the engine is ready, or has ended.
type Undeclared struct{ ID uint64 }

func (e Undeclared) apply(l *Load, _ time.Time) []Action {
	delete(l.declared, e.ID)
	return nil
}

// Failed is a read that found its version gone from the source. The very next open
// must see the new revision.
type Failed struct{}

func (Failed) apply(l *Load, _ time.Time) []Action {
	l.holdsTo = time.Time{}
	l.declared = nil
	return []Action{Save}
}

// Superseded is an operator's pull of a newer revision. That shows at once, unless a
// loader is between two shards, or an engine is starting.
type Superseded struct{}

func (Superseded) apply(l *Load, now time.Time) []Action {
	if l.isBetweenShards() || l.isDeclared(now) {
		return nil
	}
	return Failed{}.apply(l, now)
}

// Evicted is the removal of the revision's bytes. A loader that is between two shards goes
// on with that revision all the same, from the source, or fails.
type Evicted struct{}

func (Evicted) apply(l *Load, now time.Time) []Action {
	if l.isBetweenShards() && l.Holds(now) {
		return nil
	}
	*l = Load{}
	return []Action{Save}
}

// A Record is what must outlive the daemon of a load that holds its name.
type Record struct {
	Revision string        `json:"revision"`
	Awaited  []string      `json:"awaited,omitempty"`
	Shards   []string      `json:"shards,omitempty"` // Those that have been opened.
	Allowed  time.Duration `json:"allowed"`          // The time that it had left.
}

// Record gives the load's state, but for its Revision. isShard picks the opened files that matter.
func (l *Load) Record(now time.Time, isShard func(string) bool) Record {
	r := Record{Awaited: slices.Sorted(maps.Keys(l.awaited)), Allowed: l.holdsTo.Sub(now)}
	if len(r.Awaited) > 0 {
		r.Shards = slices.DeleteFunc(slices.Sorted(maps.Keys(l.opened)), func(file string) bool { return !isShard(file) })
	}
	return r
}

// Resumed is the start of a daemon whose predecessor left a record. The loader could
// not go on while there was no daemon, so that time does not count.
type Resumed struct{ Record }

func (e Resumed) apply(l *Load, now time.Time) []Action {
	*l = Load{opened: map[string]bool{}, awaited: map[string]bool{}, ends: now.Add(max(e.Allowed, Gap))}
	l.holdsTo = l.ends
	for _, file := range e.Shards {
		l.opened[file] = true
	}
	for _, file := range e.Awaited {
		l.awaited[file] = true
	}
	return nil
}
