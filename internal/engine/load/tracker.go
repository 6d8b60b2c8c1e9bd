package load

import (
	"errors"
	"log/slog"
	"strings"
	"sync"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
)

// Options configure a Tracker.
type Options struct {
	Revisions *revision.Registry
	// JournalDir is where loads are recorded, if readers outlive the daemon. Boot names this boot of the machine.
	JournalDir, Boot string
	Started          func(model string) // A start has reached the weights.
	Log              *slog.Logger
}

// A Tracker follows every revision's load. It is safe for concurrent use.
type Tracker struct {
	Options
	journal *journalWriter // Nil if loads end with the daemon.

	mu      sync.Mutex // Guards the fields below, and is never held across a system call.
	states  map[*revision.Revision]*state
	running map[*state]bool     // Those that Expire has yet to see end.
	holders map[string]*state   // By name: the load that may be holding it.
	lost    map[string]lostLoad // By name.
	lastID  uint64              // Of a declaration.
}

type state struct {
	Load
	revision *revision.Revision
	broken   time.Time // When a reader last found that the source had lost the revision.
}

// A lostLoad has a revision that the last daemon did not live to record.
type lostLoad struct {
	Record
	until time.Time
}

// ErrLost fails the one open that would have given a lost load a second revision.
var ErrLost = errors.New("the model changed at the source while the daemon was away, in the middle of a load; load it again")

// NewTracker returns a tracker that has taken over the loads which the last daemon left.
func NewTracker(opts Options) *Tracker {
	t := &Tracker{
		Options: opts, states: map[*revision.Revision]*state{}, running: map[*state]bool{},
		holders: map[string]*state{}, lost: map[string]lostLoad{},
	}
	if opts.JournalDir == "" {
		return t
	}
	journal, records, err := OpenJournal(opts.JournalDir, opts.Boot)
	if err != nil {
		t.Log.Error("cannot record loads, so a restart could give one two revisions; check the disk under --cache-dir", "cause", err)
		return t
	}
	t.journal = &journalWriter{Journal: journal, recordOf: t.record, log: t.Log, pending: map[string]*pendingRecord{}}
	for name, record := range records {
		if r := t.Revisions.Get(name + "@" + record.Revision); r != nil {
			t.step(r, func(*state) Event { return Resumed{record} })
		} else {
			t.lost[name] = lostLoad{record, time.Now().Add(max(record.Allowed, Gap))}
		}
	}
	return t
}

// step moves a revision's load on by the event that is made under the lock, and does what
// that asks for. It returns once a change of the name's holder is in the journal.
func (t *Tracker) step(r *revision.Revision, event func(*state) Event) {
	for _, action := range t.apply(r, event) {
		switch action {
		case CountStart:
			r.CountStart()
		case ReportWeights:
			t.Started(r.Name)
		case Save:
			r.Save()
		}
	}
	t.journal.flush(r.Name)
}

func (t *Tracker) apply(r *revision.Revision, event func(*state) Event) []Action {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.stateLocked(r)
	now := time.Now()
	actions := s.Step(event(s), now)
	if s.Holds(now) {
		t.holders[r.Name] = s
	}
	for _, action := range actions {
		if action == Save && t.holders[r.Name] == s {
			t.journal.touch(r.Name)
		}
	}
	return actions
}

// stateLocked gives a revision's state, which Expire then looks after.
func (t *Tracker) stateLocked(r *revision.Revision) *state {
	s := t.states[r]
	if s == nil {
		s = &state{revision: r}
		t.states[r] = s
	}
	t.running[s] = true
	return s
}

// An Access is a reader's open file.
type Access struct {
	revision.File
	ByPlainName bool // Its path named no revision.
}

// Opened follows an open. alone says that the revision has no other file open. The hold
// that it may begin is in the journal when it returns, so no restart falls between the two.
func (t *Tracker) Opened(a Access, alone bool) { t.opened(a, alone, false) }

// Reopened follows an open that an earlier daemon made, which is no new start.
func (t *Tracker) Reopened(a Access) { t.opened(a, false, true) }

func (t *Tracker) opened(a Access, alone, again bool) {
	r := a.Revision
	wasIdle := time.Since(r.Touch()) > Gap && alone
	event := Opened{File: a.Path, Size: a.Size, Weights: a.MeansLoad(), Again: again, Fresh: wasIdle || r.History().Starts == 0}
	var checkpoint model.Checkpoint
	if model.IsWeights(a.File.File) {
		checkpoint, _ = r.Tree().Containing(a.Path)
		r.Traffic.WeightsOpened.Store(time.Now().UnixNano())
	}
	t.step(r, func(s *state) Event {
		event.MayHold = t.mayHoldLocked(s, a)
		isFirstShard := len(checkpoint.Weights) > 0 && checkpoint.Weights[0].Path == a.Path
		if isFirstShard || !s.HasOpened(a.Path, time.Now()) {
			for _, shard := range checkpoint.Weights {
				event.Shards = append(event.Shards, shard.Path)
			}
		}
		return event
	})
}

// Progressed follows a read that has had its bytes after a wait.
func (t *Tracker) Progressed(a Access) {
	t.step(a.Revision, func(s *state) Event { return Progressed{MayHold: t.mayHoldLocked(s, a)} })
}

// mayHoldLocked reports whether a reader keeps the plain name at its revision.
func (t *Tracker) mayHoldLocked(s *state, a Access) bool {
	if !a.ByPlainName {
		return false
	}
	if holder := t.holderLocked(a.Revision.Name); holder != nil {
		return holder == s
	}
	h := a.Revision.History()
	return !h.Outdated && !h.Confirmed.Before(s.broken)
}

// Declare holds a name until end is called: at r, or at the revision that another load holds it at, which it gives.
func (t *Tracker) Declare(r *revision.Revision) (held *revision.Revision, end func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.holderLocked(r.Name)
	if s == nil {
		s = t.stateLocked(r)
	}
	t.lastID++
	id := t.lastID
	s.Step(Declared{id, s.revision != r}, time.Now())
	t.holders[r.Name] = s
	return s.revision, func() { t.step(s.revision, func(*state) Event { return Undeclared{id} }) }
}

// Failed follows a read that found its version gone from the source. The very next open sees the new revision.
func (t *Tracker) Failed(r *revision.Revision) {
	t.step(r, func(s *state) Event {
		s.broken = time.Now()
		return Failed{}
	})
}

// Evicted ends the load of a revision whose bytes a user has had removed.
func (t *Tracker) Evicted(r *revision.Revision) {
	t.step(r, func(*state) Event { return Evicted{} })
}

// ShowLatest lets the mount show what an operator has just pulled, unless a loader is between shards.
func (t *Tracker) ShowLatest(r *revision.Revision) {
	if holder := t.holder(r.Name); holder != nil && holder != r {
		t.step(holder, func(*state) Event { return Superseded{} })
	}
}

// holderLocked gives the load that holds a name, or nil.
func (t *Tracker) holderLocked(name string) *state {
	s := t.holders[name]
	if s != nil && !s.Holds(time.Now()) {
		delete(t.holders, name)
		t.journal.touch(name)
		return nil
	}
	return s
}

func (t *Tracker) holder(name string) *revision.Revision {
	t.mu.Lock()
	defer t.mu.Unlock()
	if s := t.holderLocked(name); s != nil {
		return s.revision
	}
	return nil
}

// Held gives the place of a path in the revision that a load under way holds its model at.
func (t *Tracker) Held(p string) (revision.Place, bool) {
	for name := p; name != ""; name = model.Parent(name) {
		if r := t.holder(name); r != nil {
			rel := strings.TrimPrefix(p[len(r.Dir):], "/")
			return revision.Place{Revision: r, Rel: rel}, r.Owns(rel)
		}
	}
	return revision.Place{}, false
}

// HeldFile is Held for a file that the revision has.
func (t *Tracker) HeldFile(p string) (revision.File, bool) {
	place, ok := t.Held(p)
	if !ok {
		return revision.File{}, false
	}
	return place.Revision.Find(place.Rel)
}

// CheckLost comes before a reader's open by the plain name. It gives ErrLost, once, if r would
// be a second revision for a lost load.
func (t *Tracker) CheckLost(r *revision.Revision) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	lost, ok := t.lost[r.Name]
	if !ok {
		return nil
	}
	delete(t.lost, r.Name)
	t.journal.touch(r.Name)
	if lost.Revision != r.Revision {
		return ErrLost
	}
	return nil
}

// IsRunning reports whether a load of the revision is under way.
func (t *Tracker) IsRunning(r *revision.Revision) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.states[r]
	now := time.Now()
	return s != nil && (s.Running(now) || s.isDeclared(now))
}

// IsUnfinished reports whether a loader is between two of the revision's shards, or an engine is starting with it.
func (t *Tracker) IsUnfinished(r *revision.Revision) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.states[r]
	now := time.Now()
	return s != nil && (s.Running(now) && s.isBetweenShards() || s.isDeclared(now))
}

// Expire drops what is kept of the loads that are over, in memory and in the journal.
func (t *Tracker) Expire() {
	defer t.journal.flushAll()
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	for name := range t.holders {
		t.holderLocked(name)
	}
	for s := range t.running {
		if s.Running(now) || s.Holds(now) {
			continue
		}
		delete(t.running, s)
		s.Load = Load{uncounted: s.uncounted}
		if !s.uncounted && s.broken.IsZero() {
			delete(t.states, s.revision)
		}
	}
	for name, lost := range t.lost {
		if now.After(lost.until) {
			delete(t.lost, name)
			t.journal.touch(name)
		}
	}
}

// Forget drops what is kept of a revision that has been forgotten.
func (t *Tracker) Forget(r *revision.Revision) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if s := t.states[r]; s != nil && !t.running[s] {
		delete(t.states, r)
	}
}

// record gives what the journal should have for a name, if a load holds it.
func (t *Tracker) record(name string) (record Record, held bool) {
	t.mu.Lock()
	lost, isLost := t.lost[name]
	t.mu.Unlock()
	if isLost { // Its loader has yet to come back, so another restart must not forget it.
		return lost.Record, true
	}
	r := t.holder(name)
	if r == nil {
		return record, false
	}
	tree := r.Tree() // Before the lock, since it may take long.
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.holders[name]
	if s == nil || s.revision != r {
		return record, false // That change has a write of its own to come.
	}
	record = s.Record(time.Now(), func(file string) bool {
		_, isShard := tree.Containing(file)
		return isShard
	})
	record.Revision = r.Revision
	return record, true
}
