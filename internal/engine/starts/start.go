package starts

import (
	"slices"
	"time"

	"stoke.dev/stoke/api"
)

const (
	// quietFor ends a start that has nothing more to do.
	quietFor = 3 * time.Second
	// patientFor ends one that has files open, or shards to come.
	patientFor = time.Minute
	// expectedFor ends one whose engine says nothing more, and has not reached the weights.
	expectedFor = 2 * time.Minute
	// declaredFor ends one whose engine has neither got ready nor ended.
	declaredFor = 10 * time.Minute
	maxReaders  = 4
)

// A start is the state of one load while it lasts. It is pure: each call is told the time.
type start struct {
	row      api.Start
	timeline timeline
	// lastActive is its end so far. What passes after that is the loader's only if more is to come.
	lastActive time.Time

	isLoad     bool // It has reached the weights. Reading a config is no start.
	opened     map[string]bool
	awaited    map[string]bool // The shards that are still to be opened.
	openFiles  int
	engines    int // Those of `stoke run` that are starting.
	isDeclared bool
}

func newStart(model, revision string, now time.Time) *start {
	return &start{
		row:        api.Start{Model: model, Revision: revision, Began: now, Readers: []api.Reader{}},
		lastActive: now, opened: map[string]bool{}, awaited: map[string]bool{},
	}
}

func (s *start) touch(now time.Time) {
	if now.After(s.lastActive) {
		s.lastActive = now
	}
}

// spend gives a span to a cause, and any gap before it to the loader.
func (s *start) spend(cause api.Cause, from, to time.Time) {
	bookTo := func(cause api.Cause, end time.Time) {
		s.timeline.extend(cause, max(end.Sub(s.row.Began), s.timeline.length)-s.timeline.length)
	}
	bookTo(api.CauseLoader, from)
	bookTo(cause, to)
	s.touch(to)
}

// observe takes a glimpse to stand for the span that it ends.
func (s *start) observe(g Glimpse, from, to time.Time) {
	switch {
	case g.Waiting:
		s.spend(g.blame(to, s.row.Tier == api.TierDisk), from, to)
	case g.Reading && s.isLoad: // Before that, the engine is still at its imports.
		s.spend(api.CauseDisk, from, to)
	}
}

func (s *start) has(by api.Reader) bool {
	return slices.ContainsFunc(s.row.Readers, func(r api.Reader) bool { return r.PID == by.PID && r.User == by.User })
}

func (s *start) addReader(by *api.Reader) {
	if by != nil && !s.has(*by) && len(s.row.Readers) < maxReaders {
		s.row.Readers = append(s.row.Readers, *by)
	}
}

// open follows the open of a file. Opening one again is no progress, or a poller's start would never end.
func (s *start) open(file string, now time.Time) (isProgress bool) {
	s.openFiles++
	if s.opened[file] {
		return false
	}
	s.opened[file] = true
	delete(s.awaited, file)
	s.touch(now)
	return true
}

// reachWeights follows the first open of a checkpoint's weights.
func (s *start) reachWeights(checkpoint string, shards []string) {
	s.isLoad = true
	s.row.Checkpoint = checkpoint
	for _, shard := range shards {
		if !s.opened[shard] {
			s.awaited[shard] = true
		}
	}
}

func (s *start) isQuiet(now time.Time) bool { return now.Sub(s.lastActive) >= quietFor }

// isFollowedBy reports whether an open of weights is that of the next loader. Loaders that overlap share a start.
func (s *start) isFollowedBy(by *api.Reader, file string, now time.Time) bool {
	if !s.opened[file] {
		return false
	}
	isAnother := by != nil && !s.has(*by)
	isFinished := s.openFiles == 0 && len(s.awaited) == 0 && s.engines == 0
	return isAnother && (isFinished || s.isQuiet(now))
}

// takesEngine reports whether an engine that starts now overlaps with this start.
func (s *start) takesEngine(now time.Time) bool {
	if s.engines > 0 {
		return !s.isLoad || !s.isQuiet(now)
	}
	return !s.isLoad && !s.isQuiet(now)
}

func (s *start) isOver(now time.Time) bool {
	limit := quietFor
	switch {
	case s.engines > 0:
		limit = declaredFor
	case s.isDeclared && !s.isLoad:
		limit = expectedFor
	case s.isLoad && s.openFiles+len(s.awaited) > 0:
		limit = patientFor
	}
	return now.Sub(s.lastActive) >= limit
}

// describe gives the start as if it ended at its last activity.
func (s start) describe() api.Start {
	s.spend(api.CauseLoader, s.lastActive, s.lastActive)
	s.row.Readers = slices.Clone(s.row.Readers)
	s.timeline.describe(&s.row)
	return s.row
}
