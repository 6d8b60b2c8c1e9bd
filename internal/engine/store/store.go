// Package store joins the catalog to the cache, and is the one owner of "wait
// for these bytes".
//
// Open gives a File of one object version. File.Await holds a span, has the
// queue fetch what is missing, and returns when it has landed. On the way the
// store learns what is being loaded and fetches ahead (plan.go), and makes room
// by evicting idle models (room.go). Pull, Pin, Evict and Verify do the same by
// model, for an operator.
package store

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/kvfile"
	"stoke.dev/stoke/prefetch"
)

// Options configure a Store. It does not close what it is given.
type Options struct {
	Dir      string // The cache folder, where models and pins are recorded too.
	Cache    *cache.Cache
	Catalog  *catalog.Catalog
	Queue    *prefetch.Queue
	Prefetch bool          // Fetch the rest of a checkpoint once it is being loaded.
	Patience time.Duration // How long a source is waited for outside the queue. Default: 30 s.
	Peers    PeerReader    // May be nil.
	// KeepLoads says that readers outlive the daemon, so their loads must too.
	KeepLoads bool
	Tenants   func() *tenant.Table
	Observer  Observer
	Scrub     Scrub
	Log       *slog.Logger
}

// A Store is safe for concurrent use. Its paths are the catalog's.
type Store struct {
	cache       *cache.Cache
	catalog     *catalog.Catalog
	queue       *prefetch.Queue
	prefetch    bool
	patience    time.Duration
	peers       PeerReader
	tenants     func() *tenant.Table
	observer    Observer
	hashing     chan struct{} // Bounds the files being held against their checksums.
	changed     chan struct{}
	diskSpeed   atomic.Int64
	originBytes atomic.Int64
	log         *slog.Logger
	saved       *kvfile.Lazy
	pinsFile    string
	fetched     fetchLog
	ledger      *space.Ledger[*entry]
	loads       *loadJournal
	parsing     chan struct{} // Bounds the headers being parsed, and so their memory.
	ctx         context.Context
	cancel      context.CancelFunc
	running     sync.WaitGroup

	handling  sync.Mutex // Held to handle the cache's events, and before mu. It guards condemned.
	condemned func(name, revision string)

	// room is held to evict and to promise space, and before mu.
	room sync.Mutex

	// mu guards the fields below and every entry and object. The catalog is never
	// called with it held.
	mu            sync.Mutex
	entries       map[string]*entry // By name@revision.
	current       map[string]*entry // By name: the revision last seen at the source.
	unchecked     map[*entry]bool   // Those that may have a whole file that has not met its checksum.
	objects       map[cache.ID]*object
	pins          []pin
	pinsByModel   map[string][]pin
	doubtful      map[*entry]bool // Those that nothing may need any more.
	ledgerTenants *tenant.Table   // Whom the ledger has as owners. Changing it also takes handling.

	holders   map[string]*entry   // By name: the revision that a load may be keeping it at.
	lostLoads map[string]lostLoad // By name.
	suspects  map[string]*suspect // By path and version.
	mirrors   map[string]context.CancelFunc
	activity  Activity
}

// Open loads the record of models and pins, and brings the cache within its limit.
func Open(opts Options) (*Store, error) {
	s := &Store{
		cache: opts.Cache, catalog: opts.Catalog, queue: opts.Queue, prefetch: opts.Prefetch, peers: opts.Peers, log: opts.Log,
		patience: cmp.Or(opts.Patience, 30*time.Second),
		tenants:  opts.Tenants, observer: opts.Observer, hashing: make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/2)), changed: make(chan struct{}, 1),
		holders: map[string]*entry{}, lostLoads: map[string]lostLoad{}, suspects: map[string]*suspect{}, mirrors: map[string]context.CancelFunc{},
		pinsFile: filepath.Join(opts.Dir, "pins.json"), parsing: make(chan struct{}, 2),
		entries: map[string]*entry{}, current: map[string]*entry{}, objects: map[cache.ID]*object{},
		ledger: space.NewLedger[*entry](), ledgerTenants: opts.Tenants(), doubtful: map[*entry]bool{},
		unchecked: map[*entry]bool{}, condemned: func(string, string) {},
	}
	if err := s.loadPins(); err != nil {
		return nil, err
	}
	var records map[string][]byte
	var err error
	if s.saved, records, err = kvfile.OpenLazy(filepath.Join(opts.Dir, "models.db"), s.log); err != nil {
		return nil, err
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.loadEntries(records)
	s.resumeLoads(opts)
	events := s.cache.Watch()
	for _, id := range s.cache.IDs() {
		s.ledger.Resize(id, s.cache.Info(id).DiskBytes)
	}
	s.running.Go(func() { s.followEvents(events) })
	s.catalog.Protect(s.manifests)
	s.findPinned()
	s.tidy()
	s.every(time.Second, s.endLoads)
	s.every(tidyEvery, s.tidy)
	s.every(time.Second, s.vetCompleted)
	if opts.Scrub.Every > 0 {
		s.every(min(opts.Scrub.Every, time.Minute), func() { s.scrubDue(opts.Scrub) })
	}
	return s, nil
}

func (s *Store) every(interval time.Duration, work func()) {
	s.running.Go(func() {
		for sleep(s.ctx, interval) {
			work()
		}
	})
}

// sleep reports whether ctx has lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Close stops all background work and saves the record.
func (s *Store) Close() error {
	s.mu.Lock()
	s.cancel()
	s.mu.Unlock()
	s.running.Wait()
	return s.saved.Close()
}

// background runs f unless the store is closing, and reports whether it does.
// s.mu is held, or the store is not shared yet.
func (s *Store) background(f func()) bool {
	if s.ctx.Err() == nil {
		s.running.Go(f)
	}
	return s.ctx.Err() == nil
}

// Changed has a value when what Models gives may have changed, progress aside. It
// is for one receiver.
func (s *Store) Changed() <-chan struct{} { return s.changed }

// Notify gives Changed a value.
func (s *Store) Notify() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

// DiskSpeed is the bytes a second of the last read-ahead from the disk, or 0.
func (s *Store) DiskSpeed() float64 { return float64(s.diskSpeed.Load()) }

// flush makes all that has been fetched survive a crash.
func (s *Store) flush() error {
	return errors.Join(s.cache.Commit(), s.catalog.Flush(), s.saved.Flush())
}

// A Kind says how a request was at fault.
type Kind int

// The kinds.
const (
	NotFound Kind = iota + 1
	Invalid
	Ambiguous
	Conflict
	NoSpace
	Unsettled
	Incomplete
)

// A Refusal is an error that the one who asked can put right.
type Refusal struct {
	Kind Kind
	Text string
}

func (r *Refusal) Error() string { return r.Text }

func isRefusal(err error, kind Kind) bool {
	refusal, ok := errors.AsType[*Refusal](err)
	return ok && refusal.Kind == kind
}
