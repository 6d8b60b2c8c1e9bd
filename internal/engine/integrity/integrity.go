// Package integrity finds cached bytes that are wrong, and says what it has condemned.
//
// A block's hash proves only that it is as it arrived. Where the source has a checksum, each
// complete file is also checked against that, once. The cache's events feed the queue of those
// checks. The scrub and Verify read blocks back from the disk, to find rot. A Download keeps a
// client from ending up with a file that fails.
package integrity

import (
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/util/background"
)

// Options configure a Checker.
type Options struct {
	Cache     *cache.Cache // The checker takes its Completed and Invalidated events.
	Objects   *object.Table
	Revisions *revision.Registry
	Space     *space.Manager

	Loading    func(*revision.Revision) bool // A loader is at work on it, and needs the CPU.
	Patience   time.Duration                 // How long a source is waited for.
	Prefetch   bool                          // A file that is being read will be fetched whole.
	Scrub      Scrub
	Changed    func() // A file has become complete, or has been found wrong.
	Background *background.Group
	Log        *slog.Logger
}

// A Checker is safe for concurrent use.
type Checker struct {
	Options
	hashing  chan struct{} // Bounds the large files being hashed.
	suspects suspects
	turns    turns
	queue    queue

	scrubbedBytes, checksumFailures atomic.Int64

	// announcing is held to take the cache's events and pass them on. It guards condemned.
	announcing sync.Mutex
	condemned  func(name, revision string)
}

// New returns a checker that does nothing by itself until Start.
func New(opts Options) *Checker {
	c := &Checker{
		Options: opts, hashing: make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/2)), condemned: func(string, string) {},
		queue: queue{due: map[*revision.Revision]bool{}, busySources: map[string]bool{}},
	}
	// What had failed before a restart is checked before it is read, and gets one more try.
	for _, r := range c.Revisions.Under("") {
		for _, path := range r.History().Suspects {
			if f, ok := r.Find(path); ok && !c.HasFailed(f) {
				c.suspects.countFailure(f.ID, placeOf(f))
			}
		}
	}
	return c
}

// Start begins the checks and the scrub. events is the cache's Watch.
func (c *Checker) Start(events <-chan struct{}) {
	c.Background.Go(func() {
		c.Enqueue(c.Revisions.Under("")...) // The last daemon may have left any of them unchecked.
		for {
			select {
			case <-events:
				c.HandleEvents()
			case <-c.Background.Context().Done():
				return
			}
		}
	})
	c.Background.Every(time.Second, c.checkDue)
	if c.Scrub.Every > 0 {
		c.Background.Every(c.Scrub.pause(), c.scrubRound)
	}
}

// Counts gives the bytes that have been scrubbed, and the copies that have failed their checksum.
func (c *Checker) Counts() (scrubbedBytes, checksumFailures int64) {
	return c.scrubbedBytes.Load(), c.checksumFailures.Load()
}

// OnCondemned names the function that is told of each revision whose weights were found
// wrong, after they may have been read. It must drop their copies, and not call HandleEvents.
func (c *Checker) OnCondemned(drop func(name, revision string)) {
	c.announcing.Lock()
	defer c.announcing.Unlock()
	c.condemned = drop
}

// HandleEvents returns once every event so far has been handled, here or by another
// caller. So what has been condemned by then is given to no later attach.
func (c *Checker) HandleEvents() {
	c.announcing.Lock()
	defer c.announcing.Unlock()
	for _, id := range c.Cache.TakeEvents(cache.Completed) {
		if users := c.Space.Users(id); len(users) > 0 {
			c.Enqueue(slices.MaxFunc(users, byLastUse))
		}
		c.Changed()
	}
	for _, id := range c.Cache.TakeEvents(cache.Invalidated) {
		for _, r := range c.Space.Users(id) {
			if hasWeightsIn(r, id) {
				c.condemned(r.Name, r.Revision)
			}
		}
		c.Changed()
	}
}

func byLastUse(a, b *revision.Revision) int {
	return a.History().LastUsed.Compare(b.History().LastUsed)
}

func hasWeightsIn(r *revision.Revision, id cache.ID) bool {
	for f := range r.All() {
		if f.ID == id && model.IsWeights(f.File) {
			return true
		}
	}
	return false
}

// Forget drops what is kept of a revision that has been forgotten.
func (c *Checker) Forget(r *revision.Revision) {
	c.queue.remove(r)
	for _, id := range r.IDs() {
		if c.Cache.Info(id).CachedBytes == 0 {
			c.suspects.copyGone(id)
		}
	}
}

// Pardon allows another try at a file that has failed, which a user has had evicted.
func (c *Checker) Pardon(f revision.File) {
	c.suspects.pardon(f)
	f.SetSuspect(false)
}

// HasFailed reports whether a copy of the file has failed its checksum.
func (c *Checker) HasFailed(f revision.File) bool {
	return c.suspects.anyFailed.Load() && c.suspects.failures(f.ID, placeOf(f)) > 0
}
