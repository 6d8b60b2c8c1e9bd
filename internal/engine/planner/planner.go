// Package planner decides what to fetch before anyone waits for it.
//
// A Reader watches one open file. Once its reads go past the header, the planner fetches ahead
// of each stream, and starts the rest of the file's checkpoint. A checkpoint that cannot fit is
// read through a sliding window instead. The planner also reads the indexes and headers that say
// which files belong together, and reads a cached checkpoint into memory ahead of its loader.
package planner

import (
	"log/slog"
	"sync"
	"sync/atomic"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/integrity"
	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/util/background"
	"stoke.dev/stoke/prefetch"
)

// Options configure a Planner.
type Options struct {
	Cache      *cache.Cache
	Queue      *prefetch.Queue
	Resolver   revision.Resolver
	Objects    *object.Table
	Space      *space.Manager
	Loads      *load.Tracker
	ColdStarts *load.ColdStarts
	Checker    *integrity.Checker
	Prefetch   bool // Fetch the rest of a checkpoint once it is being loaded.
	Background *background.Group
	Log        *slog.Logger
}

// A Planner is safe for concurrent use.
type Planner struct {
	Options
	loadingNow atomic.Int64 // The open files whose reads have gone past their header.
	diskSpeed  atomic.Int64 // In bytes a second, of the last read-ahead from the disk.

	mu       sync.Mutex // Guards the maps, and the counts of users in their values. No read takes it.
	plans    map[*revision.Revision]*plan
	readings map[cache.ID]*reading
	indexes  map[*revision.Revision]string // A shard index that was opened, and no shard yet.
	parsing  map[string]chan struct{}      // See parsingTurns.
}

// A plan is what has been set going for a revision. It lasts while that has a reader, or work that a reader caused.
type plan struct {
	revision *revision.Revision
	users    int
	warming  atomic.Bool

	mu      sync.Mutex
	planned map[string]bool // Paths whose checkpoint has been dealt with.
}

// New returns an idle planner.
func New(opts Options) *Planner {
	return &Planner{
		Options: opts, parsing: map[string]chan struct{}{},
		plans: map[*revision.Revision]*plan{}, readings: map[cache.ID]*reading{}, indexes: map[*revision.Revision]string{},
	}
}

// joinPlan gives a revision's plan, which needs one leavePlan.
func (p *Planner) joinPlan(r *revision.Revision) *plan {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.plans[r] == nil {
		p.plans[r] = &plan{revision: r}
	}
	p.plans[r].users++
	return p.plans[r]
}

func (p *Planner) leavePlan(joined *plan) {
	p.mu.Lock()
	defer p.mu.Unlock()
	joined.users--
	if joined.users == 0 {
		delete(p.plans, joined.revision)
	}
}

// mark reports whether a path had not been planned before.
func (p *plan) mark(path string) (isNew bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.markLocked(path)
}

func (p *plan) markLocked(path string) (isNew bool) {
	if p.planned == nil {
		p.planned = map[string]bool{}
	}
	isNew = !p.planned[path]
	p.planned[path] = true
	return isNew
}

func (p *plan) has(path string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.planned[path]
}

func (p *plan) unmark(path string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.planned, path)
}

func (p *plan) reset() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.planned = nil
}

// swapIndex sets the index that a revision's loader has just opened, or with "" none, and gives the one before.
func (p *Planner) swapIndex(r *revision.Revision, index string) (before string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	before = p.indexes[r]
	delete(p.indexes, r)
	if index != "" {
		p.indexes[r] = index
	}
	return before
}

// Forget drops what is kept of a revision that has been evicted or forgotten.
func (p *Planner) Forget(r *revision.Revision) {
	p.mu.Lock()
	delete(p.indexes, r)
	underWay := p.plans[r]
	p.mu.Unlock()
	if underWay != nil {
		underWay.reset()
	}
}
