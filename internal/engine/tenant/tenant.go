// Package tenant says whose a model is, what share of a node that tenant has, and
// what a caller may do. Only Read does I/O.
package tenant

import (
	"crypto/sha256"
	"slices"
	"strings"
	"sync"

	"stoke.dev/stoke/internal/util/units"
)

// A Tenant owns the models under its prefixes.
type Tenant struct {
	Name       string
	Prefixes   []string
	Reads      []string    // Others' prefixes that it may also read.
	CacheQuota units.Share // The most that it may use, and what no other may evict. Zero is neither.
	GPUQuota   int64       // The same, over all of a node's GPUs.
	Priority   int         // Higher is evicted later.
}

// Default owns the models that no tenant does.
var Default = &Tenant{Name: "default"}

// A Table is a node's tenants. It never changes, and the zero Table has none.
type Table struct {
	Tenants    []*Tenant
	users      map[uint32][]Grant
	tokens     map[[sha256.Size]byte][]Grant
	namespaces map[string][]Grant

	indexOnce sync.Once
	owners    map[string]*Tenant // By prefix.
}

// under reports whether name is prefix, a revision of it, or inside it.
func under(name, prefix string) bool {
	rest, ok := strings.CutPrefix(name, prefix)
	return ok && (rest == "" || rest[0] == '/' || rest[0] == '@')
}

func underAny(name string, prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return under(name, prefix) })
}

// Owner gives a model's tenant. No two have prefixes that overlap.
func (t *Table) Owner(model string) *Tenant {
	t.indexOnce.Do(t.indexOwners)
	for end := 1; end <= len(model); end++ {
		endsAFolder := end == len(model) || model[end] == '/' || model[end] == '@'
		if !endsAFolder {
			continue
		}
		if owner := t.owners[model[:end]]; owner != nil {
			return owner
		}
	}
	return Default
}

// Named gives a tenant by its name, or Default if there is none.
func (t *Table) Named(name string) *Tenant {
	for _, each := range t.Tenants {
		if each.Name == name {
			return each
		}
	}
	return Default
}

func (t *Table) indexOwners() {
	t.owners = map[string]*Tenant{}
	for _, each := range t.Tenants {
		for _, prefix := range each.Prefixes {
			t.owners[prefix] = each
		}
	}
}

// Reserved is the sum of the cache quotas.
func (t *Table) Reserved(cacheBytes int64) (sum int64) {
	for _, each := range t.Tenants {
		sum += min(each.CacheQuota.Of(cacheBytes), cacheBytes+1)
	}
	return sum
}

// A Role says what may be done. Each includes those before it.
type Role int

// The roles.
const (
	Reader Role = iota + 1
	Operator
)

// A Grant is a role in one tenant or, if that is nil, on the whole node.
type Grant struct {
	Tenant *Tenant
	Role   Role
}

// A Caller is all that someone has been granted.
type Caller []Grant

// User gives the caller with a user id. It is nil for a stranger, as are Token and Namespace.
func (t *Table) User(uid uint32) Caller { return t.users[uid] }

// Token gives the caller with a bearer token.
func (t *Table) Token(token string) Caller { return t.tokens[sha256.Sum256([]byte(token))] }

// Namespace gives the caller that a pod is.
func (t *Table) Namespace(name string) Caller { return t.namespaces[name] }

// Has reports whether the caller has the role anywhere.
func (c Caller) Has(role Role) bool {
	return slices.ContainsFunc(c, func(g Grant) bool { return g.Role >= role })
}

// Everywhere reports whether the caller has the role on the whole node.
func (c Caller) Everywhere(role Role) bool {
	return slices.ContainsFunc(c, func(g Grant) bool { return g.Role >= role && g.Tenant == nil })
}

// In reports whether the caller has the role in the named tenant.
func (c Caller) In(role Role, name string) bool {
	return slices.ContainsFunc(c, func(g Grant) bool { return g.Role >= role && (g.Tenant == nil || g.Tenant.Name == name) })
}

// May reports whether the caller has the role on a model.
func (c Caller) May(role Role, model string) bool {
	return slices.ContainsFunc(c, func(g Grant) bool { return g.allows(role, model) })
}

func (g Grant) allows(role Role, model string) bool {
	if g.Role < role {
		return false
	}
	if g.Tenant == nil || underAny(model, g.Tenant.Prefixes) {
		return true
	}
	return role == Reader && underAny(model, g.Tenant.Reads)
}

// Acting gives the tenant on whose behalf the caller reads a model: its owner if it can.
func (t *Table) Acting(c Caller, model string) *Tenant {
	owner := t.Owner(model)
	if c.In(Reader, owner.Name) {
		return owner
	}
	for _, g := range c {
		if g.Tenant != nil && underAny(model, g.Tenant.Reads) {
			return g.Tenant
		}
	}
	return owner
}
