package catalog

import (
	"cmp"
	"slices"
	"strings"
	"unicode/utf8"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// A Listing is a folder's children, sorted by name. It never changes, and an
// unchanged folder keeps the same one.
type Listing struct {
	Entries []origin.Entry `json:"entries"`
}

// oddities are the objects that a listing cannot show.
type oddities struct{ invalid, hidden []string }

// newListing sorts entries and makes each name a valid, single child. Where a
// file and a folder share one, the folder wins, since it may hold many files.
func newListing(entries []origin.Entry) (*Listing, oddities) {
	slices.SortStableFunc(entries, func(a, b origin.Entry) int {
		if order := cmp.Compare(a.Name, b.Name); order != 0 || a.Dir == b.Dir {
			return order
		} else if a.Dir {
			return -1
		}
		return 1
	})
	var odd oddities
	kept := entries[:0]
	for _, e := range entries {
		switch n := len(kept); {
		case !validName(e.Name):
			odd.invalid = append(odd.invalid, e.Name)
		case n == 0 || kept[n-1].Name != e.Name:
			if e.Inside != nil {
				inside, more := newListing(e.Inside)
				e.Inside, odd.invalid = inside.Entries, append(odd.invalid, more.invalid...)
			}
			kept = append(kept, e)
		case kept[n-1].Dir && !e.Dir:
			odd.hidden = append(odd.hidden, e.Name)
		}
	}
	return &Listing{slices.Clip(kept)}, odd
}

func validName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= 255 && !strings.ContainsAny(name, "/\x00") && utf8.ValidString(name)
}

// Find looks a child up.
func (l *Listing) Find(name string) (origin.Entry, bool) {
	i, ok := slices.BinarySearchFunc(l.Entries, name, func(e origin.Entry, name string) int { return cmp.Compare(e.Name, name) })
	if !ok {
		return origin.Entry{}, false
	}
	return l.Entries[i], true
}

func (l *Listing) equal(other *Listing) bool {
	return other != nil && slices.EqualFunc(l.Entries, other.Entries, func(a, b origin.Entry) bool {
		return a.Name == b.Name && a.Dir == b.Dir && a.Loop == b.Loop && a.Size == b.Size && a.Version == b.Version && a.ModTime == b.ModTime
	})
}

// has is a model.Has for this folder.
func (l *Listing) has(name string) bool {
	name, isFolder := strings.CutSuffix(name, "/")
	e, ok := l.Find(name)
	return ok && e.Dir == isFolder
}

// split gives the folder's files, and the names of its subfolders.
func (l *Listing) split() (files []model.File, folders []string) {
	for _, e := range l.Entries {
		if e.Dir {
			folders = append(folders, e.Name)
		} else {
			files = append(files, fileOf("", e))
		}
	}
	return files, folders
}

// weight is the listing's memory, in entries.
func (l *Listing) weight() int {
	if l == nil {
		return 0
	}
	n := 4 + len(l.Entries)
	for _, e := range l.Entries {
		if e.Inside != nil {
			n += (&Listing{e.Inside}).weight()
		}
	}
	return n
}
