package space

// Housekeeping. It looks only at what has changed since its last turn.

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/tenant"
)

const (
	// keptRevisions is how many of a model's revisions are remembered although the current
	// one has all of their bytes, as it does after a file was added.
	keptRevisions = 16
	// keptEmptyFor is how long a new revision is remembered although it holds nothing.
	keptEmptyFor = time.Minute
)

// Shrink brings the cache back within its limit and the quotas, which may have been lowered,
// or within a disk that others have filled. What is pinned or in use stays.
func (m *Manager) Shrink() {
	for _, t := range m.Tenants().Tenants {
		m.shrinkBy(claimant{t, true}, func() int64 { return m.overQuota(t, 0) })
	}
	overLimit := func() int64 { return -m.Cache.Usage().Free }
	m.shrinkBy(claimant{Tenant: tenant.Default}, overLimit)
	// An overdraft is its reader's own, and no reason to take from a tenant's share.
	m.shrinkBy(claimant{}, func() int64 {
		if short := overLimit(); short > cache.Overdraft {
			return short
		}
		return 0
	})
	for disk, short := range m.Cache.Overfull() {
		m.shrinkDisk(disk, short)
	}
}

// shrinkDisk evicts idle models from one of several disks.
func (m *Manager) shrinkDisk(disk int, short int64) {
	m.evicting.Lock()
	defer m.evicting.Unlock()
	s := m.survey(claimant{})
	s.onlyDisk = &disk
	m.evictIdle(s, short, false)
}

// shrinkBy makes room for as long as short says that some is lacking, and some can be made.
func (m *Manager) shrinkBy(c claimant, short func() int64) {
	for freed := true; freed && short() > 0; {
		m.evicting.Lock()
		lacking := short()
		freed = lacking > 0 && m.makeRoom(shortage{claimant: c, bytes: lacking}, nil)
		m.evicting.Unlock()
	}
}

// Tidy sweeps up after evictions, and forgets the revisions that nothing needs, which it gives.
func (m *Manager) Tidy() (forgotten []*revision.Revision) {
	m.sweep()
	for _, name := range m.takeDoubtful() {
		forgotten = append(forgotten, m.forgetNeedless(name)...)
	}
	for _, r := range forgotten {
		for _, id := range r.IDs() {
			if m.Cache.Info(id).DiskBytes == 0 {
				_ = m.Cache.Remove(id) // If it is open, it has another user.
			}
		}
	}
	return forgotten
}

func (m *Manager) takeDoubtful() []string {
	m.mu.Lock()
	m.catchUpLocked()
	m.requeueLocked()
	names := m.doubtful
	m.doubtful = map[string]bool{}
	m.mu.Unlock()
	return slices.Collect(maps.Keys(names))
}

func (m *Manager) forgetNeedless(name string) (forgotten []*revision.Revision) {
	// Telling a collection may take long, so it comes before the lock. Its answer is remembered.
	for _, r := range m.Revisions.Family(name).Revisions {
		r.IsUnusedCollection()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	state := m.models[name]
	if state == nil {
		return nil
	}
	defer m.dropIdleTreesLocked(state)
	for _, a := range m.needlessLocked(state) {
		m.Revisions.Forget(a.Revision)
		m.ledger.remove(a)
		m.idle.Delete(a)
		delete(m.stale, a)
		delete(m.accounts, a.Revision)
		delete(m.leftovers, a)
		state.accounts = slices.DeleteFunc(state.accounts, func(other *account) bool { return other == a })
		forgotten = append(forgotten, a.Revision)
	}
	for _, a := range state.accounts {
		if len(forgotten) > 0 { // One of those may have been its successor.
			m.stale[a] = true
		}
	}
	if len(state.accounts) == 0 && len(state.pins) == 0 {
		delete(m.models, name)
	}
	return forgotten
}

func (m *Manager) dropIdleTreesLocked(state *modelState) {
	for _, a := range state.accounts {
		if !m.inUse[a] {
			a.DropTree()
		}
	}
}

// needlessLocked gives those of a model's revisions that nothing needs.
func (m *Manager) needlessLocked(state *modelState) (needless []*account) {
	var superseded []*account
	for _, a := range state.accounts {
		isCollection := a.IsUnusedCollection()
		switch {
		case m.inUse[a] || len(m.pinsOfLocked(a.Revision)) > 0:
		case !isCollection && m.holdsBytesLocked(a.Revision):
		case m.Loading(a.Revision) || time.Since(a.Made()) <= keptEmptyFor:
			m.doubtful[a.Name] = true
		case !isCollection && m.isSupersededLocked(a):
			superseded = append(superseded, a)
		default:
			needless = append(needless, a)
		}
	}
	slices.SortFunc(superseded, func(a, b *account) int {
		return cmp.Or(b.History().LastUsed.Compare(a.History().LastUsed), b.Made().Compare(a.Made()))
	})
	return append(needless, superseded[min(len(superseded), keptRevisions):]...)
}

// isSupersededLocked reports whether a revision has a successor with bytes in the cache.
func (m *Manager) isSupersededLocked(a *account) bool {
	current := m.Revisions.Current(a.Name)
	return current != nil && current != a.Revision && m.holdsBytesLocked(current)
}
