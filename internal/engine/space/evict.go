package space

// How room is made. m.evicting is held throughout.

import (
	"cmp"
	"errors"
	"math"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/units"
	"stoke.dev/stoke/prefetch"
)

const (
	maxWindow      = 1 << 30
	maxAhead       = 256 << 20 // How much room is made before a load needs it,
	aheadBatch     = 16 << 20  // and how much at a time, since whoever is short waits for a batch.
	removalsAtOnce = 16
)

// WindowBytes is how much the models that do not fit may take from those that do, for a reader of r.
func (m *Manager) WindowBytes(r *revision.Revision) int64 {
	return m.windowBytes(r.Owner(m.Tenants()))
}

func (m *Manager) windowBytes(owner *tenant.Tenant) int64 {
	return min(cmp.Or(m.quota(owner), m.Cache.Limit())/4, maxWindow)
}

// makeRoom tries to end a shortage by the least harmful means, and reports whether it freed
// anything. r is the range that needs the room, or nil.
func (m *Manager) makeRoom(short shortage, r *Range) bool {
	s := m.survey(short.claimant)
	if r != nil {
		s.needer = r.File.Revision
	}
	if short.oneDisk {
		s.onlyDisk = new(r.Blob.Info().Disk)
	}
	windowBytes := m.windowBytes(short.Tenant)
	batch := max(short.bytes, windowBytes/4)
	if r != nil && s.isWindowed(r.File) && m.slideWindow(s.thatHelp(s.window()), windowBytes, batch) {
		return true
	}
	if m.evictIdle(s, short.bytes, r != nil) {
		if r != nil {
			m.startEvictingAhead(r.File.Revision, short.claimant)
		}
		return true
	}
	if m.trim(s.thatHelp(s.window()), batch, false) > 0 {
		return true
	}

	// All that is left belongs to models in use. Their other files go first, then what has been read.
	active := s.thatHelp(s.active())
	if m.removeLoose(active, short.bytes, nil) > 0 || m.trim(active, batch, false) > 0 {
		return true
	}
	// Last goes read-ahead that has not been read yet, but not for more of the same.
	isUrgent := r != nil && r.Class != prefetch.Ahead
	return isUrgent && m.trim(active, short.bytes, true) > 0
}

// slideWindow has the models that cannot fit push out only themselves, once they have
// their window. Such a model is a scan.
func (m *Manager) slideWindow(window []cache.ID, windowBytes, batch int64) bool {
	var taken int64
	for _, id := range window {
		taken += m.Cache.Info(id).DiskBytes
	}
	if taken >= windowBytes && m.trim(window, batch, false) > 0 {
		return true
	}
	return taken >= 2*windowBytes && m.trim(window, batch, true) > 0 // Read-ahead that nobody came for.
}

// evictIdle removes whole idle revisions that make up enough bytes, and reports whether it
// freed any. It removes them side by side, since each file costs a wait for the disk.
func (m *Manager) evictIdle(s *survey, enough int64, forFetch bool) bool {
	var removals errgroup.Group
	removals.SetLimit(removalsAtOnce)
	var freedAny atomic.Bool
	for v := range s.victims() {
		if s.onlyDisk != nil && s.gainFrom(v) == 0 {
			continue
		}
		if forFetch && s.onlyDisk == nil {
			v = m.leaveSmallFiles(v)
		}
		enough -= s.gainFrom(v)
		removals.Go(func() error {
			if m.evictVictim(v, s.needer) > 0 {
				freedAny.Store(true)
			}
			return nil
		})
		if enough > 0 {
			continue
		}
		_ = removals.Wait() // None of them fails.
		if freedAny.Load() {
			break
		}
	}
	_ = removals.Wait()
	return freedAny.Load()
}

func (m *Manager) evictVictim(v victim, needer *revision.Revision) (freed int64) {
	freed = m.removeLoose(idsOf(v.blobs), math.MaxInt64, v.account)
	if freed == 0 || v.account == nil {
		return freed
	}
	m.evictedBytes.Add(freed)
	if !v.isLeftover {
		m.evictions.Add(1)
		if m.Evicted != nil {
			m.Evicted(v.account.Revision, needer)
		}
		m.Log.Info("evicted a model to make room", "model", v.account.Key(), "freed", units.Size(freed))
	}
	return freed
}

// startEvictingAhead makes the room that a revision was promised while its next bytes are on
// the wire, so that only its first range waits for the disk.
func (m *Manager) startEvictingAhead(r *revision.Revision, c claimant) {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.accounts[r]
	if a == nil || a.evictingAhead || len(a.promised) == 0 {
		return
	}
	a.evictingAhead = m.Background.Go(func() {
		for m.Background.Context().Err() == nil && m.evictBatchAhead(a, c) {
			continue
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		a.evictingAhead = false
	})
}

func (m *Manager) evictBatchAhead(a *account, c claimant) (freed bool) {
	m.evicting.Lock()
	defer m.evicting.Unlock()
	short := m.shortOfPromise(a, c)
	return short > 0 && m.evictIdle(m.survey(c).neededBy(a.Revision), min(short, aheadBatch), true)
}

// shortOfPromise gives how much more room a revision's next bytes will need.
func (m *Manager) shortOfPromise(a *account, c claimant) int64 {
	capacity := m.Cache.Usage().Capacity
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	var missing int64
	for id, p := range a.promised {
		missing += p.size - m.ledger.diskOf(id)
		if missing >= maxAhead {
			break
		}
	}
	if missing == 0 {
		return 0
	}
	free := capacity - m.ledger.all.Disk
	if c.ownOnly {
		free = m.quota(c.Tenant) - m.ledger.tenant(c.Name).Disk
	}
	return min(missing, maxAhead) - free
}

// removeLoose deletes blobs that are neither kept nor in use, until it has freed enough.
// If they go with a revision, it stops when that becomes busy.
func (m *Manager) removeLoose(ids []cache.ID, enough int64, whileIdle *account) (freed int64) {
	for _, id := range ids {
		if freed >= enough {
			break
		}
		marked := m.markLoose([]cache.ID{id}, whileIdle)
		freed += m.remove(marked)
		m.unmark(marked)
	}
	return freed
}

// remove deletes those of the blobs that are not in use.
func (m *Manager) remove(ids []cache.ID) (freed int64) {
	for _, id := range ids {
		size := m.Cache.Info(id).DiskBytes
		err := m.Cache.Remove(id)
		if err == nil {
			freed += size
			m.Changed()
		} else if !errors.Is(err, cache.ErrInUse) {
			m.Log.Error("cannot delete a cache file; check the disk under --cache-dir or --cache-disk", "cause", err)
		}
	}
	return freed
}

// trim is cache.Trim of those blobs that are still loose.
func (m *Manager) trim(ids []cache.ID, n int64, unread bool) (freed int64) {
	marked := m.markLoose(ids, nil)
	defer m.unmark(marked)
	return m.Cache.Trim(marked, n, unread)
}

// markLoose marks those blobs for removal that are still loose, and gives them. Without the mark:
//
//	evictor: choose a loose blob
//	pin:     reserve the blob, find it whole, and say so
//	evictor: remove it
func (m *Manager) markLoose(ids []cache.ID, whileIdle *account) (marked []cache.ID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if whileIdle != nil && whileIdle.isBusy() {
		return nil
	}
	for _, id := range ids {
		if !m.ledger.isKept(id) {
			m.removing[id]++
			marked = append(marked, id)
		}
	}
	return marked
}

func (m *Manager) unmark(ids []cache.ID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, id := range ids {
		m.removing[id]--
		if m.removing[id] == 0 {
			delete(m.removing, id)
		}
	}
	m.removed.Broadcast()
}

// awaitRemovals returns once none of the blobs is marked for removal.
func (m *Manager) awaitRemovals(blobs footprints) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for id := range blobs {
		for m.removing[id] > 0 {
			m.removed.Wait()
		}
	}
}
