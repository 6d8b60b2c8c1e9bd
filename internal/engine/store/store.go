// Package store wires the engine's parts together, and is what the servers call.
//
// Open gives a File of one object version, and File.Await is the miss path. Pull, Pin, Evict
// and Verify work by model, for an operator. The state belongs to the parts: revision, load,
// space, object, integrity, planner and readin. docs/architecture.md says what each owns.
package store

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/integrity"
	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/planner"
	"stoke.dev/stoke/internal/engine/readin"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/engine/starts"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/background"
	"stoke.dev/stoke/internal/util/pagecache"
	"stoke.dev/stoke/prefetch"
)

const tidyEvery = 2 * time.Second

// Options configure a Store. It does not close what it is given.
type Options struct {
	Dir      string // The cache folder, where models and pins are recorded too.
	Cache    *cache.Cache
	Catalog  *catalog.Catalog
	Queue    *prefetch.Queue
	Prefetch bool          // Fetch the rest of a checkpoint once it is being loaded.
	Patience time.Duration // How long a source is waited for outside the queue. Default: 30 s.
	Peers    PeerReader    // May be nil.
	// StartCachePeers is nil if start caches neither come from other nodes nor go to them.
	StartCachePeers StartCacheFinder
	PeersManifest   revision.Recaller // May be nil.
	// KeepLoads says that readers outlive the daemon, so their loads must too.
	KeepLoads bool
	Tenants   func() *tenant.Table
	Observer  Observer
	Scrub     Scrub
	Log       *slog.Logger
}

// Scrub says how cached bytes are read back from the disk.
type Scrub = integrity.Scrub

// A Store is safe for concurrent use. Its paths are the catalog's.
type Store struct {
	opts       Options
	cache      *cache.Cache
	catalog    *catalog.Catalog
	log        *slog.Logger
	background *background.Group

	revisions  *revision.Registry
	resolver   revision.Resolver
	loads      *load.Tracker
	coldStarts *load.ColdStarts
	space      *space.Manager
	objects    *object.Table
	checker    *integrity.Checker
	planner    *planner.Planner
	readIn     *readin.Manager
	mirrors    mirrors
	intakes    intakes
	choices    choices
	starts     *starts.Recorder

	counters      counters
	changed       chan struct{}
	notifications atomic.Uint64
}

// Open loads the record of models and pins, and brings the cache within its limit.
func Open(opts Options) (*Store, error) {
	opts.Patience = cmp.Or(opts.Patience, 30*time.Second)
	s := &Store{
		opts: opts, cache: opts.Cache, catalog: opts.Catalog, log: opts.Log,
		background: background.New(), changed: make(chan struct{}, 1),
	}
	events := s.cache.Watch()
	if err := s.openRecords(); err != nil {
		return nil, err
	}
	s.wire()
	s.catalog.Protect(s.revisions.Manifests)
	if err := s.dropStaleUsePins(""); err != nil { // A daemon may have died between a pin and its choice.
		s.log.Warn("a revision that is no longer chosen stays pinned", "cause", err)
	}
	s.findPinned()
	s.space.Shrink()

	s.checker.Start(events)
	s.background.Go(s.refillAfterLostDisks)
	s.background.Every(time.Second, s.loads.Expire)
	s.background.Go(func() { s.starts.Run(s.background.Context()) })
	s.background.Every(tidyEvery, s.tidy)
	return s, nil
}

// openRecords makes the parts that have something on disk.
func (s *Store) openRecords() (err error) {
	s.revisions, err = revision.Open(revision.Options{
		File: filepath.Join(s.opts.Dir, "models.db"), Sources: s.catalog, Changed: s.Notify, Log: s.log,
	})
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			s.revisions.Close()
		}
	}()
	if err := s.readChoices(filepath.Join(s.opts.Dir, "choices.json")); err != nil {
		return err
	}
	loads := load.Options{Revisions: s.revisions, Started: s.opts.Observer.Started, Log: s.log}
	if s.opts.KeepLoads {
		boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, a record outlasts a boot by one load.
		loads.Boot = string(boot)
		loads.JournalDir = filepath.Join(s.opts.Dir, "loads")
	}
	s.loads = load.NewTracker(loads)
	s.space, err = space.Open(space.Options{
		Cache: s.cache, Revisions: s.revisions, PinsFile: filepath.Join(s.opts.Dir, "pins.json"), Tenants: s.opts.Tenants,
		Loading: s.loads.IsRunning, Changed: s.Notify, Evicted: s.evictedForRoom, Background: s.background, Log: s.log,
	})
	if err != nil {
		return err
	}
	s.starts, err = starts.Open(filepath.Join(s.opts.Dir, "starts.db"), startsView{s}, s.log)
	return err
}

// wire makes the other parts.
func (s *Store) wire() {
	s.resolver = revision.Resolver{
		Catalog: s.catalog, Registry: s.revisions, FamilyChanged: s.familyChanged,
		FromPeers: s.opts.PeersManifest, FromHistory: s.catalog.FindPast,
	}
	s.coldStarts = &load.ColdStarts{Progress: s.progress, Ended: s.opts.Observer.ColdStarted, Background: s.background, Log: s.log}
	s.objects = object.NewTable(object.Options{
		Cache: s.cache, Queue: s.opts.Queue, Sources: s.catalog, FromPeer: s.fromPeer, Fill: s.fill, Arrived: s.arrived,
	})
	s.checker = integrity.New(integrity.Options{
		Cache: s.cache, Objects: s.objects, Revisions: s.revisions, Space: s.space, Loading: s.loads.IsRunning,
		Patience: s.opts.Patience, Prefetch: s.opts.Prefetch, Scrub: s.opts.Scrub, Changed: s.Notify, Background: s.background, Log: s.log,
	})
	s.planner = planner.New(planner.Options{
		Cache: s.cache, Queue: s.opts.Queue, Resolver: s.resolver, Objects: s.objects, Space: s.space, Loads: s.loads,
		ColdStarts: s.coldStarts, Checker: s.checker, Prefetch: s.opts.Prefetch, Background: s.background, Log: s.log,
	})
	s.readIn = readin.New(readin.Options{
		Cache: s.cache, Objects: s.objects, Space: s.space, Spare: pagecache.Spare, Prefetch: s.opts.Prefetch,
		MustCheck: func(h *object.Handle) bool { return s.checker.MustCheck(h, h.File.Size) }, Background: s.background, Log: s.log,
	})
}

func (s *Store) familyChanged(name string) {
	s.space.Follow(name)
	s.checker.Enqueue(s.revisions.Family(name).Revisions...)
}

// fill keeps a pull's bytes out of the page cache, and those that go to the mount's pages instead. An
// attach or a download has no pages of its own, and would have to read them back from the disk.
func (s *Store) fill(f revision.File, blob *cache.Blob, lo, hi int, class prefetch.Class) (*cache.Writer, error) {
	w, err := s.space.Fill(space.Range{File: f, Blob: blob, Lo: lo, Hi: hi, Class: class})
	if err != nil || f.Size < readin.MinSize {
		return w, err
	}
	isMounted := s.readIn.Fetching(f, class != prefetch.Mirror && class != prefetch.Lent)
	w.Direct = (isMounted || w.Background) && f.Revision.PlainReaders.Load() == 0
	return w, nil
}

// fromPeer leaves a file to its source once a copy of it has failed its checksum.
func (s *Store) fromPeer(ctx context.Context, f revision.File, r prefetch.Request) io.ReadCloser {
	peers := s.opts.Peers
	if f.Revision.StartCache != nil {
		peers = s.intakes.peersOf(f.Revision.Name)
	}
	if peers == nil || s.checker.HasFailed(f) {
		return nil
	}
	if f.Revision.History().Outdated || f.Revision.IsChosen() || f.Revision.PeersOnly.Load() > 0 {
		r.Hedge = false // The source may have lost it, or is to be spared.
	}
	return peers(ctx, Ref{f.Revision.Name, f.Revision.Revision, f.Path, f.Size}, r)
}

func (s *Store) arrived(r *revision.Revision, bytes int64, fromPeer bool) {
	s.opts.Observer.Fetched(r.Owner(s.opts.Tenants()).Name, bytes, fromPeer)
}

// findPinned lists pinned models whose record was lost, before any eviction could take their files for orphans.
func (s *Store) findPinned() {
	ctx, cancel := context.WithTimeout(s.background.Context(), s.opts.Patience)
	defer cancel()
	for _, p := range s.space.Pins() {
		if s.space.Pinned(p) != nil {
			continue
		}
		if _, err := s.resolver.Resolve(ctx, p.Path(), catalog.ToTakeFolder); err != nil {
			s.log.Warn("cannot find a pinned model; its pin is kept", "model", p.Path(), "cause", err)
		}
	}
}

func (s *Store) tidy() {
	s.space.Shrink()
	for _, r := range s.space.Tidy() {
		s.loads.Forget(r)
		s.checker.Forget(r)
		s.planner.Forget(r)
	}
}

// Go runs a task in the background. Close ends it, and waits for it.
func (s *Store) Go(task func(context.Context)) {
	s.background.Go(func() { task(s.background.Context()) })
}

// Close stops all background work and saves the record.
func (s *Store) Close() error {
	s.background.Close()
	return errors.Join(s.starts.Close(), s.revisions.Close())
}

// flush makes all that has been fetched survive a crash.
func (s *Store) flush() error {
	return errors.Join(s.cache.Commit(), s.catalog.Flush(), s.revisions.Flush())
}
