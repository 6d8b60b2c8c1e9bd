package hubserver

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/origin/hf"
)

// An Alias gives a repo, an organisation or, as "*", every id a place under the mount.
type Alias struct{ ID, Path string }

// ParseAlias reads ID=PATH.
func ParseAlias(text string) (Alias, error) {
	id, to, _ := strings.Cut(text, "=")
	a := Alias{strings.TrimSpace(id), path.Clean(strings.TrimSpace(to))}
	if a.ID != "*" && !IsID(a.ID) || !fs.ValidPath(a.Path) || a.Path == "." {
		return a, fmt.Errorf("%q is not an alias; write a repo's id, an organisation or * before a path under the mount, "+
			"like org/name=prod/llama/3.1-8b", text)
	}
	return a, nil
}

// IsID reports whether text could be a repo's id.
func IsID(text string) bool { return validID(strings.Split(text, "/")) }

func validID(parts []string) bool {
	return len(parts) >= 1 && len(parts) <= 2 && !slices.ContainsFunc(parts, func(name string) bool { return !hf.ValidName(name) })
}

// Place gives the path under the mount that a repo's id stands for.
func (r Repos) Place(id string) string {
	org, name, _ := strings.Cut(id, "/")
	for _, try := range []Alias{{id, ""}, {org, name}, {"*", id}} {
		if i := slices.IndexFunc(r.Aliases, func(a Alias) bool { return a.ID == try.ID }); i >= 0 {
			return path.Join(r.Aliases[i].Path, try.Path)
		}
	}
	return id
}
