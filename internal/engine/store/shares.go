package store

// A tenant's cache quota is both a cap and a guarantee. Past it, the tenant makes
// room from its own models. Within it, no other tenant's model evicts them.

import (
	"fmt"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/units"
	"stoke.dev/stoke/prefetch"
)

// A claimant is whom room is made for.
type claimant struct {
	*tenant.Tenant      // Nil for the disk itself, which spares nobody.
	ownOnly        bool // It is at its quota.
}

// quota is 0 for a tenant that has none.
func (s *Store) quota(t *tenant.Tenant) int64 {
	if t == nil {
		return 0
	}
	return t.CacheQuota.Of(s.cache.Limit())
}

// TenantBytes gives the disk that each tenant's models take. A file that two tenants
// share counts for both.
func (s *Store) TenantBytes() map[string]int64 {
	s.handleEvents()
	bytes := map[string]int64{}
	for name, totals := range s.ledger.Tenants() {
		bytes[name] = totals.Disk
	}
	return bytes
}

// spared gives the test of whose models c must leave alone.
func (s *Store) spared(c claimant) func(owner *tenant.Tenant) bool {
	if c.Tenant == nil || len(s.tenants().Tenants) == 0 {
		return func(*tenant.Tenant) bool { return false }
	}
	totals := s.ledger.Tenants()
	return func(owner *tenant.Tenant) bool {
		withinQuota := s.quota(owner) > 0 && totals[owner.Name].Disk <= s.quota(owner)+cache.Overdraft
		return owner.Name != c.Name && (c.ownOnly || withinQuota)
	}
}

// fitsShare refuses files that cannot be whole within their tenant's quota. Those of a
// tenant with none cannot be pinned in what the others' quotas reserve. s.room is held.
func (s *Store) fitsShare(e *entry, wanted map[cache.ID]int64, pinning bool) error {
	table := s.tenants()
	owner, reserved := table.Owner(e.Name), table.Reserved(s.cache.Limit())
	share, name := s.quota(owner), "the cache quota of "+owner.Name
	if share == 0 {
		if !pinning || reserved == 0 {
			return nil
		}
		share, name = max(0, s.cache.Limit()-reserved), "what the tenants' quotas leave"
	}
	// The tenants with no quota share one.
	sharers := map[string]bool{owner.Name: true}
	for _, other := range append([]*tenant.Tenant{tenant.Default}, table.Tenants...) {
		sharers[other.Name] = sharers[other.Name] || s.quota(other)+s.quota(owner) == 0
	}
	var need, taken int64
	for name, totals := range s.ledger.Tenants() {
		if sharers[name] {
			taken += totals.Reserved
		}
	}
	for id, size := range wanted {
		need += size
		if s.ledger.Blob(id).Kept {
			taken -= size
		}
	}
	taken = max(0, taken)
	if need+taken <= share {
		return nil
	}
	return &Refusal{NoSpace, fmt.Sprintf("%s needs %s, and %s is %s, of which %s is pinned or in use; unpin a model, or change the quota",
		e.Name, units.Size(need), name, units.Size(share), units.Size(taken))}
}

// keepToQuota makes room for n more bytes of an object, which may be nil, within a
// tenant's quota. s.room is held.
func (s *Store) keepToQuota(owner *tenant.Tenant, n int64, o *object, class prefetch.Class) error {
	for s.quota(owner) > 0 {
		s.handleEvents()
		short := s.ledger.Tenants()[owner.Name].Disk + n - s.quota(owner)
		if short <= 0 {
			return nil
		}
		if s.makeRoom(short, o, class != prefetch.Ahead, claimant{owner, true}) {
			continue
		}
		if class == prefetch.Blocked && short <= cache.Overdraft {
			return nil
		}
		return fmt.Errorf("within the quota of %s, %w", owner.Name, &cache.FullError{Short: short})
	}
	return nil
}
