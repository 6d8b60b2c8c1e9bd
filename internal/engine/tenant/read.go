package tenant

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os/user"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/secure"
	"stoke.dev/stoke/internal/util/units"
)

// The limits of a file. With YAML's aliases, a short one can stand for millions of entries.
const (
	maxTenants     = 1000
	maxEntries     = 10_000 // In the lists of all tenants.
	maxNameBytes   = 128
	maxPrefixBytes = 1024
	maxNamespace   = 63 // As Kubernetes has.
)

var keys = []string{"prefixes", "reads", "cache-quota", "gpu-quota", "priority", "namespaces", "readers", "operators"}

// A reader fills a table.
type reader struct {
	*Table
	entries int
}

// Read takes a map from names to tenants. It looks their users up, and reads their tokens.
func Read(root config.Node) (*Table, error) {
	t := &Table{users: map[uint32][]Grant{}, tokens: map[[sha256.Size]byte][]Grant{}, namespaces: map[string][]Grant{}}
	if root.Empty() {
		return t, nil
	}
	r := &reader{Table: t}
	return t, root.Each(nil, r.tenant)
}

func (r *reader) tenant(name string, body config.Node) error {
	plain := name != "" && len(name) <= maxNameBytes && !strings.ContainsFunc(name, unicode.IsControl)
	if !plain || name == Default.Name {
		return body.Errorf("%.140q cannot name a tenant; use 1 to %d plain characters, and not %q", name, maxNameBytes, Default.Name)
	}
	if len(r.Tenants) == maxTenants {
		return body.Errorf("%s is past the limit of %d tenants; merge some", name, maxTenants)
	}
	next := &Tenant{Name: name}
	if err := body.Each(keys, func(key string, value config.Node) error { return r.set(next, key, value) }); err != nil {
		return err
	}
	if len(next.Prefixes)+len(next.Reads) == 0 {
		return body.Errorf("the tenant %s has no models; give it `prefixes: [a/folder]`", name)
	}
	r.Tenants = append(r.Tenants, next)
	return nil
}

func (r *reader) set(to *Tenant, key string, value config.Node) error {
	if value.Empty() {
		return nil
	}
	switch key {
	case "readers":
		return r.grant(Grant{to, Reader}, value)
	case "operators":
		return r.grant(Grant{to, Operator}, value)
	case "namespaces":
		return r.each(key, value, func(text string) error { return r.addNamespace(to, text) })
	case "prefixes":
		return r.each(key, value, func(text string) error { return r.addPrefix(to, text) })
	case "reads":
		return r.each(key, value, func(text string) error {
			prefix, err := parsePrefix(text)
			to.Reads = append(to.Reads, prefix)
			return err
		})
	}
	text, err := value.Text()
	if err != nil {
		return err
	}
	if err := setNumber(to, key, text); err != nil {
		return value.Errorf("%s: %w", key, err)
	}
	return nil
}

// each counts a list's entries, and then calls add with each.
func (r *reader) each(key string, list config.Node, add func(text string) error) error {
	r.entries += max(1, len(list.Content))
	if r.entries > maxEntries {
		return list.Errorf("%s: the tenants' lists are past the limit of %d entries in all; list folders, not each model", key, maxEntries)
	}
	return list.EachText(key, add)
}

func setNumber(to *Tenant, key, text string) (err error) {
	tooSmall := false
	switch key {
	case "cache-quota":
		to.CacheQuota, err = units.ParseShare(text)
		tooSmall = to.CacheQuota.Percent == 0 && to.CacheQuota.Bytes < units.MiB
	case "gpu-quota":
		to.GPUQuota, err = units.ParseSize(text)
		tooSmall = to.GPUQuota < units.MiB
	case "priority":
		to.Priority, err = config.Count(-1e6, 1e6)(text)
	}
	if err == nil && tooSmall {
		return fmt.Errorf("%q is less than 1MiB; write it like 500GiB, or leave it out for no quota", text)
	}
	return err
}

func (r *reader) addNamespace(to *Tenant, name string) error {
	if name == "" || len(name) > maxNamespace || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789-") != "" {
		return fmt.Errorf("%.80q cannot be a namespace; list each by its exact name, of at most %d characters", name, maxNamespace)
	}
	r.namespaces[name] = withGrant(r.namespaces[name], Grant{to, Reader})
	return nil
}

func (r *reader) addPrefix(to *Tenant, text string) error {
	prefix, err := parsePrefix(text)
	if err != nil {
		return err
	}
	overlaps := func(theirs string) bool { return under(prefix, theirs) || under(theirs, prefix) }
	for _, other := range r.Tenants {
		if slices.ContainsFunc(other.Prefixes, overlaps) {
			return fmt.Errorf("%s overlaps a prefix of %s, and a model has one owner; to share it, list it under `reads`", prefix, other.Name)
		}
	}
	to.Prefixes = append(to.Prefixes, prefix)
	return nil
}

// parsePrefix takes a folder, with or without a /* or a /** after it.
func parsePrefix(text string) (string, error) {
	if len(text) > maxPrefixBytes {
		return "", fmt.Errorf("%.40q is past the limit of %d bytes; list a folder above it", text, maxPrefixBytes)
	}
	prefix := path.Clean(strings.TrimSuffix(strings.TrimSuffix(text, "*"), "/*"))
	endsInAFolder := !strings.HasSuffix(text, "*") || strings.HasSuffix(text, "/*") || strings.HasSuffix(text, "/**")
	isOneName := !strings.ContainsAny(prefix, "*,") && !strings.Contains(text, "://")
	isUnderTheMount := prefix != "." && !path.IsAbs(prefix) && !slices.Contains(strings.Split(text, "/"), "..")
	if !endsInAFolder || !isOneName || !isUnderTheMount {
		return "", fmt.Errorf("%q is not a prefix; list whole folders by their paths under the mount, like [team-a, shared/llama]", text)
	}
	return prefix, nil
}

func (r *reader) grant(g Grant, who config.Node) error {
	return who.Each([]string{"users", "token-files"}, func(key string, list config.Node) error {
		return r.each(key, list, func(text string) error {
			if key == "users" {
				uid, err := lookUp(text)
				r.users[uid] = withGrant(r.users[uid], g)
				return err
			}
			token, err := secure.ReadToken(list.Path(text))
			hash := sha256.Sum256([]byte(token))
			r.tokens[hash] = withGrant(r.tokens[hash], g)
			return err
		})
	})
}

// withGrant adds g once, since each grant is tried on each model that its caller lists.
func withGrant(grants []Grant, g Grant) []Grant {
	if slices.Contains(grants, g) {
		return grants
	}
	return append(grants, g)
}

func lookUp(name string) (uint32, error) {
	if found, err := user.Lookup(name); err == nil {
		name = found.Uid
	}
	uid, err := strconv.ParseUint(name, 10, 32)
	if err != nil {
		return 0, errors.New("this machine has no user " + strconv.Quote(name) + "; give a name that it has, or a number")
	}
	return uint32(uid), nil
}
