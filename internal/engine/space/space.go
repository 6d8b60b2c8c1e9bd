// Package space decides whether a model fits in the cache, and what must go for it.
//
// A blob counts for every revision that has it, and once for each of their tenants. A blob
// is *kept* while a pin or a promise has reserved room for all of it, and *loose* otherwise.
// Only loose bytes can be evicted. An *orphan* is a blob that no revision has. A revision is
// *busy* while it is open or being fetched, and *idle* otherwise.
//
// Use.Promise and AddPin refuse what cannot fit, and evict nothing. Fill evicts, as the bytes
// arrive. All of them read running totals, and look at a revision only when its turn comes.
package space

import (
	"log/slog"
	"sync"
	"sync/atomic"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/evict"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/background"
	"stoke.dev/stoke/internal/util/kvfile"
)

// Options configure a Manager. Its functions must not block, or call the manager.
type Options struct {
	Cache      *cache.Cache // The manager takes its Resized events.
	Revisions  *revision.Registry
	PinsFile   string
	Tenants    func() *tenant.Table
	Loading    func(*revision.Revision) bool      // A loader is at work on it, even if it has no file open.
	Changed    func()                             // A pin, a promise or the set of cached files has changed.
	Evicted    func(r, needer *revision.Revision) // It may be nil, as may needer.
	Background *background.Group
	Log        *slog.Logger
}

// A Manager is safe for concurrent use. Its locks are taken in the order below.
type Manager struct {
	Options
	savePins func(path string, value any) error

	evictions, evictedBytes atomic.Int64

	// writingPins is held to change the pins, for as long as the disk takes. No read needs it.
	writingPins sync.Mutex
	// evicting is held to choose and remove one batch of victims. Only those who are short of room take it.
	evicting sync.Mutex

	// mu guards the fields below and every account. It is never held across a system call.
	mu       sync.Mutex
	ledger   *ledger[*account]
	accounts map[*revision.Revision]*account
	models   map[string]*modelState
	inUse    map[*account]bool // Those with a Use of any kind.
	idle     *evict.Queue[*account]
	stale    map[*account]bool // Those whose place in idle must be found again.
	doubtful map[string]bool   // Models with a revision that nothing may need any more.
	owners   *tenant.Table     // Whom the accounts have as owners.
	pins     []Pin             // Replaced, never changed in place.
	version  uint64

	removing map[cache.ID]int // Blobs that are about to be removed or trimmed.
	removed  sync.Cond        // Signalled when some leave removing.

	leftovers     map[*account]bool // See sweep.go.
	smallRemovals int
}

// An account is what the manager knows of one revision.
type account struct {
	*revision.Revision
	owner *tenant.Tenant
	opens int
	tasks map[*Use]bool

	evictingAhead bool

	// To change promised takes both locks, so that a read can look at it without the manager's.
	promising sync.RWMutex
	promised  map[cache.ID]promise
}

// A modelState is what the manager knows of one name.
type modelState struct {
	accounts []*account
	pins     []Pin
	kept     footprints // By its pins.
}

// Open reads the pins, and counts what the cache holds. The cache must be recording events.
func Open(opts Options) (*Manager, error) {
	pins, err := readPins(opts.PinsFile)
	if err != nil {
		return nil, err
	}
	m := &Manager{
		Options: opts, savePins: kvfile.ReplaceJSON, owners: opts.Tenants(), idle: evict.NewQueue[*account](),
		accounts: map[*revision.Revision]*account{}, models: map[string]*modelState{}, inUse: map[*account]bool{},
		stale: map[*account]bool{}, doubtful: map[string]bool{}, removing: map[cache.ID]int{}, leftovers: map[*account]bool{},
	}
	m.removed.L = &m.mu
	ids := m.Cache.IDs()
	m.ledger = newLedger(len(ids), func(a *account) { m.stale[a] = true })

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.Revisions.Under("") {
		m.openAccountLocked(r)
		m.doubtful[r.Name] = true
	}
	for _, id := range ids {
		m.ledger.resize(id, m.Cache.Info(id).DiskBytes)
	}
	m.usePinsLocked(pins, byModel(pins))
	return m, nil
}

// Follow brings the manager up to date with a model: its revisions, which of them is
// current, and what its pins mean. It reads the registry, so calls may come in any order.
func (m *Manager) Follow(name string) {
	m.selectPinned(name)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.followLocked(name)
}

func (m *Manager) followLocked(name string) {
	for _, r := range m.Revisions.Family(name).Revisions {
		if m.accounts[r] == nil {
			m.openAccountLocked(r)
		}
		m.stale[m.accounts[r]] = true
	}
	m.keepPinnedLocked(name)
	m.doubtful[name] = true
}

func (m *Manager) modelLocked(name string) *modelState {
	if m.models[name] == nil {
		m.models[name] = &modelState{}
	}
	return m.models[name]
}

func (m *Manager) openAccountLocked(r *revision.Revision) {
	a := &account{Revision: r, owner: r.Owner(m.owners)}
	m.accounts[r] = a
	state := m.modelLocked(r.Name)
	state.accounts = append(state.accounts, a)
	m.ledger.add(a, a.owner.Name, r.IDs())
}

// catchUpLocked takes in what has changed in the cache, and in the table of tenants.
func (m *Manager) catchUpLocked() {
	if table := m.Tenants(); table != m.owners {
		m.changeOwnersLocked(table)
	}
	for _, id := range m.Cache.TakeEvents(cache.Resized) {
		disk := m.Cache.Info(id).DiskBytes
		m.ledger.resize(id, disk)
		m.version++
		if disk > 0 {
			continue
		}
		for _, a := range m.ledger.usersOf(id) {
			m.doubtful[a.Name] = true
			m.stale[a] = true
		}
	}
}

func (m *Manager) changeOwnersLocked(table *tenant.Table) {
	m.owners = table
	m.version++
	for _, a := range m.accounts {
		before := a.owner
		a.owner = a.Owner(table)
		m.stale[a] = true
		if a.owner.Name != before.Name {
			m.ledger.add(a, a.owner.Name, a.IDs())
		}
	}
}

// requeueLocked gives the accounts that have changed their place in the order of eviction.
func (m *Manager) requeueLocked() {
	if len(m.stale) == 0 {
		return
	}
	for a := range m.stale {
		h := a.History()
		// What an outdated revision shares with its successor goes with that.
		hasOwnLoose := m.ledger.hasLoose(a) && (!h.Outdated || m.holdsBytesLocked(a.Revision))
		if a.isBusy() || m.leftovers[a] || !hasOwnLoose {
			m.idle.Delete(a)
			continue
		}
		m.idle.Put(a, a.owner.Name, evict.Candidate{
			Name: a.Key(), Priority: a.owner.Priority, Starts: h.Starts, LastUsed: h.LastUsed, Outdated: h.Outdated,
		})
	}
	m.stale = map[*account]bool{}
}

func (m *Manager) footprints(r *revision.Revision, files []model.File) footprints {
	sizes := make(footprints, len(files))
	for _, f := range files {
		sizes[r.ID(f)] = m.Cache.Footprint(f.Size)
	}
	return sizes
}

// Version changes whenever a blob's disk, a use or an owner does.
func (m *Manager) Version() uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	return m.version
}

// Room is what a new model could take: the capacity less what is pinned or promised.
func (m *Manager) Room() int64 {
	capacity := m.Cache.Usage().Capacity
	m.mu.Lock()
	defer m.mu.Unlock()
	return max(0, capacity-m.ledger.all.Reserved)
}

// TenantBytes gives the disk that each tenant's models take. A file that two tenants share counts for both.
func (m *Manager) TenantBytes() map[string]int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	bytes := map[string]int64{}
	for name, totals := range m.ledger.tenants {
		bytes[name] = totals.Disk
	}
	return bytes
}

// Evictions counts the revisions that have been evicted to make room, and their bytes.
func (m *Manager) Evictions() (revisions, bytes int64) {
	return m.evictions.Load(), m.evictedBytes.Load()
}

// Users gives the revisions that have a blob.
func (m *Manager) Users(id cache.ID) (users []*revision.Revision) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, a := range m.ledger.usersOf(id) {
		users = append(users, a.Revision)
	}
	return users
}

// HoldsBytes reports whether a revision has anything cached that its successor lacks.
func (m *Manager) HoldsBytes(r *revision.Revision) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	return m.holdsBytesLocked(r)
}

func (m *Manager) holdsBytesLocked(r *revision.Revision) bool {
	if m.ledger.disk(m.accounts[r]) == 0 {
		return false
	}
	successor := m.Revisions.Current(r.Name)
	if successor == nil || successor == r {
		return true
	}
	for f := range r.All() {
		if next, _ := successor.Find(f.Path); next.ID != f.ID && m.ledger.diskOf(f.ID) > 0 {
			return true
		}
	}
	return false
}
