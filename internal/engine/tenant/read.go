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

// Read takes a map from names to tenants. It looks their users up, and reads their tokens.
func Read(root config.Node) (*Table, error) {
	t := &Table{users: map[uint32][]Grant{}, tokens: map[[sha256.Size]byte][]Grant{}, namespaces: map[string][]Grant{}}
	if root.Empty() {
		return t, nil
	}
	return t, root.Each(nil, func(name string, body config.Node) error {
		if name == "" || name == Default.Name || len(name) > 128 || strings.ContainsFunc(name, unicode.IsControl) {
			return body.Errorf("%q cannot name a tenant; use 1 to 128 plain characters, and not %q", name, Default.Name)
		}
		next := &Tenant{Name: name}
		keys := []string{"prefixes", "reads", "cache-quota", "gpu-quota", "priority", "namespaces", "readers", "operators"}
		err := body.Each(keys, func(key string, value config.Node) error { return t.set(next, key, value) })
		if t.Tenants = append(t.Tenants, next); err == nil && len(next.Prefixes)+len(next.Reads) == 0 {
			return body.Errorf("the tenant %s has no models; give it `prefixes: [a/folder]`", name)
		}
		return err
	})
}

func (t *Table) set(to *Tenant, key string, value config.Node) error {
	if value.Empty() {
		return nil
	}
	switch key {
	case "readers":
		return t.grant(Grant{to, Reader}, value)
	case "operators":
		return t.grant(Grant{to, Operator}, value)
	case "prefixes", "reads", "namespaces":
		return value.EachText(key, func(text string) error { return t.add(to, key, text) })
	}
	text, err := value.Text()
	if err != nil {
		return err
	}
	bytes := units.MiB
	switch key {
	case "cache-quota":
		if to.CacheQuota, err = units.ParseShare(text); to.CacheQuota.Percent == 0 {
			bytes = to.CacheQuota.Bytes
		}
	case "gpu-quota":
		to.GPUQuota, err = units.ParseSize(text)
		bytes = to.GPUQuota
	case "priority":
		to.Priority, err = config.Count(-1e6, 1e6)(text)
	}
	if err == nil && bytes < units.MiB {
		err = fmt.Errorf("%q is less than 1MiB; write it like 500GiB, or leave it out for no quota", text)
	}
	if err != nil {
		return value.Errorf("%s: %w", key, err)
	}
	return nil
}

func (t *Table) add(to *Tenant, key, text string) error {
	if key == "namespaces" {
		if text == "" || strings.Trim(text, "abcdefghijklmnopqrstuvwxyz0123456789-") != "" {
			return fmt.Errorf("%q cannot be a namespace; list each by its exact name", text)
		}
		t.namespaces[text] = append(t.namespaces[text], Grant{to, Reader})
		return nil
	}
	prefix := path.Clean(strings.TrimSuffix(strings.TrimSuffix(text, "*"), "/*"))
	if strings.HasSuffix(text, "*") && !strings.HasSuffix(text, "/*") && !strings.HasSuffix(text, "/**") ||
		prefix == "." || path.IsAbs(prefix) || strings.ContainsAny(prefix, "*,") || strings.Contains(text, "://") || slices.Contains(strings.Split(text, "/"), "..") {
		return fmt.Errorf("%q is not a prefix; list whole folders by their paths under the mount, like [team-a, shared/llama]", text)
	}
	if key == "reads" {
		to.Reads = append(to.Reads, prefix)
		return nil
	}
	for _, other := range t.Tenants {
		if slices.ContainsFunc(other.Prefixes, func(theirs string) bool { return under(prefix, theirs) || under(theirs, prefix) }) {
			return fmt.Errorf("%s overlaps a prefix of %s, and a model has one owner; to share it, list it under `reads`", prefix, other.Name)
		}
	}
	to.Prefixes = append(to.Prefixes, prefix)
	return nil
}

func (t *Table) grant(g Grant, who config.Node) error {
	return who.Each([]string{"users", "token-files"}, func(key string, list config.Node) error {
		return list.EachText(key, func(text string) error {
			if key == "users" {
				uid, err := lookUp(text)
				t.users[uid] = append(t.users[uid], g)
				return err
			}
			token, err := secure.ReadToken(list.Path(text))
			hash := sha256.Sum256([]byte(token))
			t.tokens[hash] = append(t.tokens[hash], g)
			return err
		})
	})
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
