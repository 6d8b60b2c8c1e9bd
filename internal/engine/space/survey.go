package space

// A survey finds what can go to make room. It looks at a revision's files only when its
// turn comes, so its cost follows what is needed, and not what is cached.

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/evict"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
)

// A survey is for one claimant at one moment. m.evicting is held throughout.
type survey struct {
	m         *Manager
	claimant  claimant
	spared    map[string]bool // The tenants whose models the claimant must leave alone.
	standings map[*account]*standing

	onlyDisk *int               // If set, room on the cache's other disks does not help.
	needer   *revision.Revision // Whom the room is for, if anyone.
}

func (s *survey) neededBy(r *revision.Revision) *survey {
	s.needer = r
	return s
}

// A standing is a revision's state when the survey first looked at it.
type standing struct {
	spared, busy, windowed, outdated bool
	lastUsed                         time.Time
}

// A victim is an idle revision, or with no account the orphans, and the blobs that go with it.
type victim struct {
	account    *account
	blobs      []looseBlob[*account]
	isLeftover bool // Its large files have gone already.
}

func (v victim) disk() (bytes int64) {
	for _, b := range v.blobs {
		bytes += b.disk
	}
	return bytes
}

func idsOf(blobs []looseBlob[*account]) []cache.ID {
	ids := make([]cache.ID, len(blobs))
	for i, b := range blobs {
		ids[i] = b.id
	}
	return ids
}

func (m *Manager) survey(c claimant) *survey {
	s := &survey{m: m, claimant: c, spared: map[string]bool{}, standings: map[*account]*standing{}}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	m.requeueLocked()
	if c.Tenant == nil {
		return s
	}
	for name := range m.ledger.tenants {
		s.spared[name] = c.ownOnly
	}
	for _, t := range m.owners.Tenants {
		quota := m.quota(t)
		if totals := m.ledger.tenants[t.Name]; quota > 0 && totals != nil && totals.Disk <= quota+cache.Overdraft {
			s.spared[t.Name] = true
		}
	}
	delete(s.spared, c.Name)
	return s
}

func (s *survey) standingOf(a *account) *standing {
	if known := s.standings[a]; known != nil {
		return known
	}
	h := a.History()
	s.m.mu.Lock()
	now := &standing{spared: s.spared[a.owner.Name], busy: a.isBusy(), windowed: h.Windowed, outdated: h.Outdated, lastUsed: h.LastUsed}
	s.m.mu.Unlock()
	if !now.busy && !now.spared {
		now.busy = s.m.hasFileInUse(a)
	}
	s.standings[a] = now
	return now
}

// hasFileInUse reports whether the daemon has one of a revision's files open, or another
// process has one mapped. Finding a mapping takes four system calls, and no loader keeps
// only a config mapped, so small files that hold no weights are not asked about.
func (m *Manager) hasFileInUse(a *account) bool {
	for f := range a.All() {
		mayBeMapped := f.Size > smallFile || model.IsWeights(f.File)
		inUse := m.Cache.Info(f.ID).Open || mayBeMapped && m.Cache.InUse(f.ID)
		if inUse && !m.isUsedByAnother(f.ID, a) {
			return true
		}
	}
	return false
}

// isUsedByAnother reports whether the use of a shared blob is better put down to another
// revision: one that is busy, or one that is current while this one is not.
func (m *Manager) isUsedByAnother(id cache.ID, a *account) bool {
	isOutdated := a.History().Outdated
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.ContainsFunc(m.ledger.usersOf(id), func(other *account) bool {
		return other != a && (other.isBusy() || isOutdated && !other.History().Outdated)
	})
}

// blobsOf gives the loose blobs that go with a revision. Revisions share unchanged
// files, and such a file goes with the one that stays longest.
func (s *survey) blobsOf(a *account) []looseBlob[*account] {
	s.m.mu.Lock()
	blobs := s.m.ledger.looseBlobs(a)
	s.m.mu.Unlock()
	return slices.DeleteFunc(blobs, func(b looseBlob[*account]) bool {
		return slices.ContainsFunc(b.sharers, func(other *account) bool { return s.outlasts(other, a) })
	})
}

// outlasts reports whether x stays in the cache longer than y.
func (s *survey) outlasts(x, y *account) bool {
	a, b := s.standingOf(x), s.standingOf(y)
	switch {
	case a.spared != b.spared:
		return a.spared
	case a.busy != b.busy:
		return a.busy
	case a.outdated != b.outdated:
		return b.outdated
	}
	return cmp.Or(a.lastUsed.Compare(b.lastUsed), cmp.Compare(y.Key(), x.Key())) > 0
}

// victims yields what may be evicted whole: the orphans, the idle revisions from the
// coldest on, and then what earlier evictions have left over.
func (s *survey) victims() iter.Seq[victim] {
	return func(yield func(victim) bool) {
		if orphans := s.orphans(); len(orphans) > 0 && !yield(victim{blobs: orphans}) {
			return
		}
		for a := range s.idleAccounts() {
			if v, ok := s.victimOf(a); ok && !yield(v) {
				return
			}
		}
		for _, a := range s.m.keysOf(s.m.leftovers) {
			v, ok := s.victimOf(a)
			v.isLeftover = true
			if ok && !yield(v) {
				return
			}
		}
	}
}

func (s *survey) orphans() []looseBlob[*account] {
	if s.claimant.ownOnly {
		return nil
	}
	s.m.mu.Lock()
	defer s.m.mu.Unlock()
	return s.m.ledger.looseOrphans()
}

func (s *survey) idleAccounts() iter.Seq[*account] {
	cursor := evict.Cursor[*account]{
		Now:     time.Now(),
		Spares:  func(tenant string) bool { return s.spared[tenant] },
		Loading: func(a *account) bool { return s.m.Loading(a.Revision) },
	}
	return func(yield func(*account) bool) {
		for {
			s.m.mu.Lock()
			a, ok := cursor.Next(s.m.idle)
			s.m.mu.Unlock()
			if !ok || !yield(a) {
				return
			}
		}
	}
}

func (s *survey) victimOf(a *account) (victim, bool) {
	if standing := s.standingOf(a); standing.busy || standing.spared {
		return victim{}, false
	}
	blobs := s.blobsOf(a)
	return victim{account: a, blobs: blobs}, len(blobs) > 0
}

// keysOf copies one of the manager's sets.
func (m *Manager) keysOf(set map[*account]bool) []*account {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Keys(set))
}

// active gives the loose blobs of the revisions in use, which go only piece by piece, and
// last. It is for when there is no victim left, and so has seen those that are only mapped.
func (s *survey) active() (ids []cache.ID) {
	for _, a := range s.m.keysOf(s.m.inUse) {
		s.standingOf(a)
	}
	for _, a := range slices.Collect(maps.Keys(s.standings)) {
		if standing := s.standings[a]; standing.busy && !standing.spared {
			ids = append(ids, idsOf(s.blobsOf(a))...)
		}
	}
	return ids
}

// isWindowed reports whether a file is being read through the window.
func (s *survey) isWindowed(f revision.File) bool {
	s.m.mu.Lock()
	defer s.m.mu.Unlock()
	return f.Revision.History().Windowed && !s.m.ledger.isKept(f.ID)
}

// window gives the loose blobs of the revisions that are being read through the window.
func (s *survey) window() (ids []cache.ID) {
	for _, a := range s.m.keysOf(s.m.inUse) {
		if !a.History().Windowed {
			continue
		}
		if standing := s.standingOf(a); standing.busy && !standing.spared {
			ids = append(ids, idsOf(s.blobsOf(a))...)
		}
	}
	return ids
}

// freeable yields the blobs that could be freed, in the order that they would be. It frees nothing.
func (s *survey) freeable() iter.Seq[looseBlob[*account]] {
	return func(yield func(looseBlob[*account]) bool) {
		for v := range s.victims() {
			for _, b := range v.blobs {
				if !yield(b) {
					return
				}
			}
		}
		for _, id := range s.active() {
			info := s.m.Cache.Info(id)
			canBeTrimmed := !info.Sealed && !info.Sealable
			if canBeTrimmed && !yield(looseBlob[*account]{id: id, disk: info.DiskBytes}) {
				return
			}
		}
	}
}

// thatHelp keeps those of the blobs that take the room which is short.
func (s *survey) thatHelp(ids []cache.ID) []cache.ID {
	if s.onlyDisk == nil {
		return ids
	}
	return slices.DeleteFunc(slices.Clone(ids), func(id cache.ID) bool { return s.m.Cache.Info(id).Disk != *s.onlyDisk })
}

// gainFrom gives how much of that room a victim takes.
func (s *survey) gainFrom(v victim) (bytes int64) {
	if s.onlyDisk == nil {
		return v.disk()
	}
	for _, id := range s.thatHelp(idsOf(v.blobs)) {
		bytes += s.m.Cache.Info(id).DiskBytes
	}
	return bytes
}
