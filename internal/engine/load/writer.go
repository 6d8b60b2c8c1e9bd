package load

// Behind a keeper a loader outlives the daemon, so the next daemon must know which
// revision each load under way has begun with.

import (
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// A journalWriter writes the loads that have changed. It is nil where loads end with the
// daemon, and then does nothing.
type journalWriter struct {
	*Journal
	recordOf func(name string) (record Record, held bool)
	log      *slog.Logger
	failing  atomic.Bool

	mu      sync.Mutex // Guards pending, and each one's changed.
	pending map[string]*pendingRecord
}

// A pendingRecord is a model's record while it has changes to write. Each has its own
// lock, so that no open waits for another model's write.
type pendingRecord struct {
	writing sync.Mutex // Held for a whole write, and before the tracker's lock.
	changed bool
}

// touch notes that a model's hold has changed. It does no I/O.
func (j *journalWriter) touch(name string) {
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

// flush returns once a model's changes so far are in the journal. The tracker's lock is not held.
func (j *journalWriter) flush(name string) {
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

func (j *journalWriter) flushAll() {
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

func (j *journalWriter) write(name string) {
	var err error
	if record, held := j.recordOf(name); held {
		err = j.Write(name, record)
	} else {
		err = j.Remove(name)
	}
	wasFailing := j.failing.Swap(err != nil)
	if err != nil && !wasFailing {
		j.log.Error("cannot record a load, so a restart now could give it two revisions; check the disk under --cache-dir", "cause", err)
	}
}
