package space

// Whether a model fits. Nothing here evicts, so a refusal costs nobody their cache.

import (
	"fmt"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/internal/util/units"
)

// A demand is room for some of a model's files to be whole.
type demand struct {
	revision *revision.Revision
	wanted   footprints
	forPin   bool
	granted  func() // Called with m.mu held, in the same breath as the last check.
}

func (d demand) name() string {
	if c := d.revision.StartCache; c != nil {
		return "the start cache of " + c.Model
	}
	return d.revision.Name
}

// Fits refuses files unless they can be whole beside all that is pinned, promised or mapped.
func (m *Manager) Fits(r *revision.Revision, files []model.File, forPin bool) error {
	return m.admit(demand{revision: r, wanted: m.footprints(r, files), forPin: forPin, granted: func() {}})
}

// A Term says how long a promise lasts.
type Term int

// The terms.
const (
	UntilEnd  Term = iota + 1 // Of its use, as for a pull.
	UntilIdle                 // Of its revision, as for a load, whose readers outlast its fetch.
)

// A promise is the room that a revision has been given for one blob.
type promise struct {
	size      int64
	uses      int // Those that have it until their end.
	untilIdle bool
}

// Promise is Fits, and keeps that room. The space itself is freed as the bytes arrive. A use makes one promise.
func (u *Use) Promise(files []model.File, term Term) error {
	m := u.m
	wanted := m.footprints(u.Revision, files)
	err := m.admit(demand{revision: u.Revision, wanted: wanted, granted: func() {
		m.promiseLocked(u.account, wanted, term)
		u.files = files
		if term == UntilEnd {
			u.promised = wanted
		}
	}})
	if err == nil {
		m.awaitRemovals(wanted)
		m.Changed()
	}
	return err
}

// Keep is Promise until idle, for files that are whole and so have their room already.
func (u *Use) Keep(files []model.File) {
	m := u.m
	wanted := m.footprints(u.Revision, files)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.promiseLocked(u.account, wanted, UntilIdle)
}

func (m *Manager) promiseLocked(a *account, wanted footprints, term Term) {
	for id, size := range wanted {
		m.changePromiseLocked(a, id, func(p *promise) {
			p.size = size
			if term == UntilIdle {
				p.untilIdle = true
			} else {
				p.uses++
			}
		})
	}
}

// changePromiseLocked is the one place where a promise changes, and its reservation with it.
func (m *Manager) changePromiseLocked(a *account, id cache.ID, change func(*promise)) {
	a.promising.Lock()
	defer a.promising.Unlock()
	p, had := a.promised[id]
	change(&p)
	if p.uses > 0 || p.untilIdle {
		if a.promised == nil {
			a.promised = map[cache.ID]promise{}
		}
		a.promised[id] = p
		if !had {
			m.ledger.reserve(footprints{id: p.size})
		}
		return
	}
	if had {
		delete(a.promised, id)
		m.ledger.release(footprints{id: p.size})
	}
	if len(a.promised) == 0 {
		a.promised = nil
	}
}

// admit grants or refuses a demand. Before it refuses, it has the daemon's own checks let go of what could be evicted.
func (m *Manager) admit(d demand) error {
	largest := m.Cache.LargestFile()
	for _, size := range d.wanted {
		if size > largest {
			return refusal.New(refusal.NoSpace, "%s has a file of %s, and no cache disk has room for more than %s; add a larger --cache-disk",
				d.name(), units.Size(size), units.Size(largest))
		}
	}
	for retries := 0; ; retries++ {
		err := m.admitNow(d)
		if err == nil || retries == maxRetries || !m.StopQuietWork(nil, errRoomNeeded) {
			return err
		}
		if !backoff.Sleep(m.Background.Context(), retryPause) {
			return err
		}
	}
}

// evictable is blobs that could be freed: any, and those of the demand's own tenant.
type evictable struct{ all, own map[cache.ID]bool }

// admitNow waits for no eviction if the free space covers the demand.
func (m *Manager) admitNow(d demand) error {
	short, err := m.tryAdmit(d, m.Cache.Usage(), evictable{})
	if short.bytes <= 0 {
		return err
	}

	m.evicting.Lock() // What is counted as evictable must not be freed meanwhile, or it would count twice.
	defer m.evicting.Unlock()
	usage := m.Cache.Usage()
	counted := evictable{map[cache.ID]bool{}, map[cache.ID]bool{}}
	exhausted := map[bool]bool{} // By whether the search was among the tenant's own.
	for {
		short, err = m.tryAdmit(d, usage, counted) // Others may have been granted room, or some of what was counted.
		switch {
		case short.bytes <= 0:
			return err
		case exhausted[short.ownOnly] && short.ownOnly:
			return errOverShare(d, m.quotaOf(short.Tenant), short.bytes)
		case exhausted[short.ownOnly]:
			return errNoRoom(d, short.bytes, usage)
		}
		exhausted[short.ownOnly] = !m.countMore(counted, short, d.wanted)
	}
}

// countMore adds blobs that would end a shortage, and reports whether it found enough.
func (m *Manager) countMore(counted evictable, short shortage, wanted footprints) (enough bool) {
	found := counted.all
	if short.ownOnly {
		found = counted.own
	}
	for b := range m.survey(short.claimant).freeable() {
		if _, isWanted := wanted[b.id]; isWanted || found[b.id] {
			continue
		}
		found[b.id] = true
		counted.all[b.id] = true
		short.bytes -= b.disk
		if short.bytes <= 0 {
			return true
		}
	}
	return false
}

// tryAdmit grants a demand, or refuses it for good, or says what would have to be evicted for it.
func (m *Manager) tryAdmit(d demand, usage cache.Usage, counted evictable) (shortage, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	if err := m.fitsShareLocked(d); err != nil {
		return shortage{}, err
	}
	var missing int64
	for id, size := range d.wanted {
		if !m.ledger.isKept(id) {
			missing += size - m.ledger.diskOf(id)
		}
	}
	owner := d.revision.Owner(m.owners)
	if quota := m.quota(owner); quota > 0 {
		short := m.ledger.tenant(owner.Name).committed() + missing - m.stillLooseLocked(counted.own) - quota
		if short > 0 {
			return shortage{claimant: claimant{owner, true}, bytes: short}, nil
		}
	}
	// The capacity does not change as bytes are fetched, which the free space does.
	short := m.ledger.all.committed() + missing - m.stillLooseLocked(counted.all) - usage.Capacity
	if short <= 0 {
		d.granted()
	}
	return shortage{claimant: claimant{owner, false}, bytes: short}, nil
}

// committed is the disk that will be taken once the kept blobs are whole.
func (t Totals) committed() int64 { return t.Disk + t.Reserved - t.KeptDisk }

func (m *Manager) stillLooseLocked(blobs map[cache.ID]bool) (bytes int64) {
	for id := range blobs {
		if !m.ledger.isKept(id) {
			bytes += m.ledger.diskOf(id)
		}
	}
	return bytes
}

func (f footprints) sum() (bytes int64) {
	for _, size := range f {
		bytes += size
	}
	return bytes
}

func errNoRoom(d demand, short int64, usage cache.Usage) error {
	need := d.wanted.sum()
	room := need - short
	text := fmt.Sprintf("%s needs %s, and the cache has room for %s: its limit is %s",
		d.name(), units.Size(need), units.Size(max(0, room)), units.Size(usage.Limit))
	if taken := usage.Capacity - room; taken > 0 {
		text += fmt.Sprintf(", of which %s is pinned, in use or other tenants'; unpin a model or", units.Size(taken))
	} else {
		text += ";"
	}
	if usage.DiskFull {
		return refusal.New(refusal.NoSpace, "%s free some of its disk, which has less room than that", text)
	}
	return refusal.New(refusal.NoSpace, "%s raise --cache-size", text)
}

// quota is 0 for a tenant that has none.
func (m *Manager) quota(t *tenant.Tenant) int64 {
	if t == nil {
		return 0
	}
	return t.CacheQuota.Of(m.Cache.Limit())
}

// A share is the part of the cache that a model may be kept in.
type share struct {
	name            string
	bytes, reserved int64
}

func (m *Manager) quotaOf(t *tenant.Tenant) share {
	return share{name: "the cache quota of " + t.Name, bytes: m.quota(t)}
}

// shareLocked gives a tenant's quota. The tenants with none share what the quotas leave,
// which bounds only their pins.
func (m *Manager) shareLocked(d demand) (s share, limited bool) {
	owner := d.revision.Owner(m.owners)
	if m.quota(owner) > 0 {
		s = m.quotaOf(owner)
		s.reserved = m.ledger.tenant(owner.Name).Reserved
		return s, true
	}
	quotas := m.owners.Reserved(m.Cache.Limit())
	if !d.forPin || quotas == 0 {
		return share{}, false
	}
	s = share{name: "what the tenants' quotas leave", bytes: max(0, m.Cache.Limit()-quotas)}
	for _, other := range append([]*tenant.Tenant{tenant.Default}, m.owners.Tenants...) {
		if totals := m.ledger.tenants[other.Name]; totals != nil && m.quota(other) == 0 {
			s.reserved += totals.Reserved
		}
	}
	return s, true
}

func (m *Manager) fitsShareLocked(d demand) error {
	s, limited := m.shareLocked(d)
	if !limited {
		return nil
	}
	taken := s.reserved
	for id, size := range d.wanted {
		if m.ledger.isKept(id) {
			taken -= size
		}
	}
	if short := d.wanted.sum() + max(0, taken) - s.bytes; short > 0 {
		return errOverShare(d, s, short)
	}
	return nil
}

func errOverShare(d demand, s share, short int64) error {
	need := d.wanted.sum()
	return refusal.New(refusal.NoSpace, "%s needs %s, and %s is %s, of which %s is pinned or in use; unpin a model, or change the quota",
		d.name(), units.Size(need), s.name, units.Size(s.bytes), units.Size(s.bytes+short-need))
}
