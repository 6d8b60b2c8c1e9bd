package store

// A tenant's cache quota is both a cap and a guarantee. Past it, the tenant makes
// room from its own models. Within it, no other tenant's model evicts them.

import (
	"fmt"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/tenant"
	"stoke.dev/stoke/internal/units"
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
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.tenantBytes(nil)
}

// tenantBytes counts only one tenant, unless that is nil. s.mu is held.
func (s *Store) tenantBytes(only *tenant.Tenant) map[string]int64 {
	table, bytes, counted := s.tenants(), map[string]int64{}, map[[2]string]bool{}
	for _, e := range s.entries {
		if name := table.Owner(e.Name).Name; only == nil || name == only.Name {
			for _, id := range e.ids {
				if key := [2]string{name, string(id)}; !counted[key] {
					counted[key], bytes[name] = true, bytes[name]+s.cache.Info(id).DiskBytes
				}
			}
		}
	}
	return bytes
}

// spared gives the test of whose models c must leave alone. s.mu is held.
func (s *Store) spared(c claimant) func(owner *tenant.Tenant) bool {
	if c.Tenant == nil || len(s.tenants().Tenants) == 0 {
		return func(*tenant.Tenant) bool { return false }
	}
	bytes := s.tenantBytes(nil)
	return func(owner *tenant.Tenant) bool {
		return owner.Name != c.Name && (c.ownOnly || s.quota(owner) > 0 && bytes[owner.Name] <= s.quota(owner)+cache.Overdraft)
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
	s.mu.Lock()
	kept := s.kept(func(other *entry) bool {
		theirs := table.Owner(other.Name)
		return theirs == owner || s.quota(theirs)+s.quota(owner) == 0
	})
	s.mu.Unlock()
	var need, taken int64
	for id, size := range wanted {
		need += size
		delete(kept, id)
	}
	for _, size := range kept {
		taken += size
	}
	if need+taken <= share {
		return nil
	}
	return &Refusal{NoSpace, fmt.Sprintf("%s needs %s, and %s is %s, of which %s is pinned or in use; unpin a model, or change the quota",
		e.Name, units.Size(need), name, units.Size(share), units.Size(taken))}
}

// keepToQuota makes room for n more bytes of a blob within a tenant's quota. s.room is held.
func (s *Store) keepToQuota(owner *tenant.Tenant, n int64, blob cache.ID, class prefetch.Class) error {
	for s.quota(owner) > 0 {
		s.mu.Lock()
		short := s.tenantBytes(owner)[owner.Name] + n - s.quota(owner)
		s.mu.Unlock()
		if short > 0 && s.makeRoom(short, blob, class != prefetch.Ahead, claimant{owner, true}) {
			continue
		} else if short > 0 && (class != prefetch.Blocked || short > cache.Overdraft) {
			return fmt.Errorf("within the quota of %s, %w", owner.Name, &cache.FullError{Short: short})
		}
		break
	}
	return nil
}
