package space

// Whether a model fits. Nothing here evicts, so a refusal costs nobody their cache.

import (
	"fmt"
	"maps"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/units"
)

// A demand is room for some of a model's files to be whole.
type demand struct {
	model   string
	wanted  footprints
	forPin  bool
	granted func() // Called with m.mu held, in the same breath as the last check.
}

// Fits refuses files unless they can be whole beside all that is pinned, promised or mapped.
func (m *Manager) Fits(r *revision.Revision, files []model.File, forPin bool) error {
	return m.admit(demand{model: r.Name, wanted: m.footprints(r, files), forPin: forPin, granted: func() {}})
}

// Promise is Fits, and keeps that room for as long as the revision is busy. The space
// itself is freed as the bytes arrive.
func (u *Use) Promise(files []model.File) error {
	m := u.m
	wanted := m.footprints(u.Revision, files)
	err := m.admit(demand{model: u.Revision.Name, wanted: wanted, granted: func() {
		m.promiseLocked(u.account, wanted)
		u.files = files
	}})
	if err == nil {
		m.awaitRemovals(wanted)
		m.Changed()
	}
	return err
}

// Keep is Promise for files that are whole, and so have their room already.
func (u *Use) Keep(files []model.File) {
	m := u.m
	wanted := m.footprints(u.Revision, files)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.promiseLocked(u.account, wanted)
}

func (m *Manager) promiseLocked(a *account, wanted footprints) {
	added := maps.Clone(wanted)
	maps.DeleteFunc(added, func(id cache.ID, _ int64) bool {
		_, had := a.promised[id]
		return had
	})
	m.ledger.reserve(added)
	a.promising.Lock()
	defer a.promising.Unlock()
	if a.promised == nil {
		a.promised = footprints{}
	}
	maps.Copy(a.promised, added)
}

// admit grants or refuses a demand. One that the free space covers waits for no eviction.
func (m *Manager) admit(d demand) error {
	short, err := m.tryAdmit(d, m.Cache.Usage(), 0)
	if short <= 0 {
		return err
	}

	m.evicting.Lock() // What is counted as freeable must not be freed meanwhile, or it would count twice.
	defer m.evicting.Unlock()
	usage := m.Cache.Usage()
	var freeable int64
	for more := range m.survey(claimant{Tenant: m.Tenants().Owner(d.model)}).freeable(d.wanted) {
		freeable += more
		short -= more
		if short > 0 {
			continue
		}
		short, err = m.tryAdmit(d, usage, freeable) // Others may have been granted room since the first try.
		if short <= 0 {
			return err
		}
	}
	short, err = m.tryAdmit(d, usage, freeable)
	if short <= 0 {
		return err
	}
	return errNoRoom(d, short, usage)
}

// tryAdmit grants a demand, or refuses it for its tenant's sake, or says by how much the cache is short.
func (m *Manager) tryAdmit(d demand, usage cache.Usage, freeable int64) (short int64, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUpLocked()
	if err := m.fitsShareLocked(d); err != nil {
		return 0, err
	}
	// The capacity does not change as bytes are fetched, which the free space does.
	totals := m.ledger.all
	taken := totals.Disk + totals.Reserved - totals.KeptDisk
	for id, size := range d.wanted {
		if !m.ledger.isKept(id) {
			taken += size - m.ledger.diskOf(id)
		}
	}
	short = taken - usage.Capacity - freeable
	if short <= 0 {
		d.granted()
	}
	return short, nil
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
		d.model, units.Size(need), units.Size(max(0, room)), units.Size(usage.Limit))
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

// shareLocked gives a tenant's quota. The tenants with none share what the quotas leave,
// which bounds only their pins.
func (m *Manager) shareLocked(d demand) (s share, limited bool) {
	owner := m.owners.Owner(d.model)
	if quota := m.quota(owner); quota > 0 {
		return share{"the cache quota of " + owner.Name, quota, m.ledger.tenant(owner.Name).Reserved}, true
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
	taken = max(0, taken)
	need := d.wanted.sum()
	if need+taken <= s.bytes {
		return nil
	}
	return refusal.New(refusal.NoSpace, "%s needs %s, and %s is %s, of which %s is pinned or in use; unpin a model, or change the quota",
		d.model, units.Size(need), s.name, units.Size(s.bytes), units.Size(taken))
}
