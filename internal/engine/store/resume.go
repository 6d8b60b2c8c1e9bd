package store

// Behind a keeper a loader outlives the daemon, so the next daemon must know which
// revision each load under way has begun with.

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/internal/engine/load"
)

// A loadJournal writes the loads that have changed. It is nil where loads end with the
// daemon, and then does nothing.
type loadJournal struct {
	*load.Journal
	s       *Store
	failing atomic.Bool

	mu      sync.Mutex // Guards pending, and each one's changed.
	pending map[string]*pendingRecord
}

// A pendingRecord is a model's record while it has changes to write. Each has its own
// lock, so that no open waits for another model's write.
type pendingRecord struct {
	writing sync.Mutex // Held for a whole write, and before s.mu.
	changed bool
}

// touch notes that a model's hold has changed. It does no I/O.
func (j *loadJournal) touch(name string) {
	if j == nil {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.pending[name] == nil {
		j.pending[name] = &pendingRecord{}
	}
	j.pending[name].changed = true
}

// flush returns once a model's changes so far are in the journal. s.mu is not held.
func (j *loadJournal) flush(name string) {
	if j == nil {
		return
	}
	j.mu.Lock()
	p := j.pending[name]
	j.mu.Unlock()
	if p == nil {
		return
	}

	p.writing.Lock()
	defer p.writing.Unlock()
	j.mu.Lock()
	changed := p.changed
	p.changed = false
	j.mu.Unlock()
	if changed {
		j.write(name)
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if !p.changed && j.pending[name] == p {
		delete(j.pending, name)
	}
}

func (j *loadJournal) flushAll() {
	if j == nil {
		return
	}
	j.mu.Lock()
	names := slices.Collect(maps.Keys(j.pending))
	j.mu.Unlock()
	for _, name := range names {
		j.flush(name)
	}
}

func (j *loadJournal) write(name string) {
	var err error
	if record, held := j.s.loadRecord(name); held {
		err = j.Write(name, record)
	} else {
		err = j.Remove(name)
	}
	wasFailing := j.failing.Swap(err != nil)
	if err != nil && !wasFailing {
		j.s.log.Error("cannot record a load, so a restart now could give it two revisions; check the disk under --cache-dir", "cause", err)
	}
}

func (s *Store) loadRecord(name string) (record load.Record, held bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, now := s.holders[name], time.Now()
	if e == nil || !e.load.Holds(now) {
		return record, false
	}
	record = e.load.Record(now, func(file string) bool {
		_, isShard := e.arranged().Containing(file)
		return isShard
	})
	record.Revision = e.Revision
	return record, true
}

// endLoads drops the records of the loads that are over.
func (s *Store) endLoads() {
	defer s.loads.flushAll()
	s.mu.Lock()
	defer s.mu.Unlock()
	for name := range s.holders {
		s.holder(name)
	}
	for name, lost := range s.lostLoads {
		if time.Now().After(lost.until) {
			delete(s.lostLoads, name)
			s.loads.touch(name)
		}
	}
}

// resumeLoads takes over the loads that the last daemon left. The store is not shared yet.
func (s *Store) resumeLoads(opts Options) {
	if !opts.KeepLoads {
		return
	}
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, a record outlasts a boot by one load.
	journal, records, err := load.OpenJournal(filepath.Join(opts.Dir, "loads"), string(boot))
	if err != nil {
		s.log.Error("cannot record loads, so a restart could give one two revisions; check the disk under --cache-dir", "cause", err)
		return
	}
	s.loads = &loadJournal{Journal: journal, s: s, pending: map[string]*pendingRecord{}}
	for name, record := range records {
		if e := s.entries[name+"@"+record.Revision]; e != nil {
			s.step(e, load.Resumed{Record: record})
		} else {
			s.lostLoads[name] = lostLoad{record.Revision, time.Now().Add(max(record.Allowed, load.Gap))}
		}
	}
}

// A lostLoad has a revision that the last daemon did not live to record.
type lostLoad struct {
	revision string
	until    time.Time
}

var errLostLoad = errors.New("the model changed at the source while the daemon was away, in the middle of a load; load it again")

// breaksLostLoad reports, once, whether e would be a second revision for a lost load.
func (s *Store) breaksLostLoad(e *entry) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	lost, ok := s.lostLoads[e.Name]
	if !ok {
		return false
	}
	delete(s.lostLoads, e.Name)
	s.loads.touch(e.Name)
	return lost.revision != e.Revision
}
