package catalog

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// A Listing is a folder's children, sorted by name. It never changes, and an
// unchanged folder keeps the same one.
type Listing struct {
	Entries []origin.Entry `json:"entries"`

	weight int  // Its memory, in entries.
	gated  bool // A Hub hides the hash of some file in it.

	shapeOnce sync.Once
	shape     shape
}

// A shape is what a folder's own children say of it.
type shape struct {
	hasFiles, hasFolders bool
	looksLikeModel       bool
	marked               bool
}

// listingOf is for entries that are sorted and valid.
func listingOf(entries []origin.Entry) *Listing {
	l := &Listing{Entries: entries}
	l.measure(entries)
	return l
}

func (l *Listing) measure(entries []origin.Entry) {
	l.weight += len(entries)
	for _, e := range entries {
		l.gated = l.gated || e.Gated
		l.measure(e.Inside)
	}
}

// oddities are the objects that a listing cannot show.
type oddities struct{ invalid, hidden []string }

// newListing sorts entries and makes each name a valid, single child. Where a
// file and a folder share one, the folder wins, since it may hold many files.
func newListing(entries []origin.Entry) (*Listing, oddities) {
	slices.SortStableFunc(entries, func(a, b origin.Entry) int {
		if a.Name != b.Name || a.Dir == b.Dir {
			return cmp.Compare(a.Name, b.Name)
		}
		if a.Dir {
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
				e.Inside = inside.Entries
				odd.invalid = append(odd.invalid, more.invalid...)
			}
			kept = append(kept, e)
		case kept[n-1].Dir && !e.Dir:
			odd.hidden = append(odd.hidden, e.Name)
		}
	}
	return listingOf(slices.Clip(kept)), odd
}

func validName(name string) bool {
	if name == "" || name == "." || name == ".." {
		return false
	}
	return len(name) <= 255 && !strings.ContainsAny(name, "/\x00") && utf8.ValidString(name)
}

// Find looks a child up.
func (l *Listing) Find(name string) (origin.Entry, bool) { return find(l.Entries, name) }

func find(entries []origin.Entry, name string) (origin.Entry, bool) {
	i, ok := slices.BinarySearchFunc(entries, name, func(e origin.Entry, name string) int { return cmp.Compare(e.Name, name) })
	if !ok {
		return origin.Entry{}, false
	}
	return entries[i], true
}

// at looks up a path from the folder, which may lead through the folders inside a repo.
func (l *Listing) at(p string) (e origin.Entry, ok bool) {
	entries := l.Entries
	for name := range strings.SplitSeq(strings.TrimPrefix(p, "/"), "/") {
		e, ok = find(entries, name)
		entries = e.Inside
	}
	return e, ok
}

func (l *Listing) equal(other *Listing) bool {
	if other == nil || l.gated != other.gated {
		return false
	}
	return slices.EqualFunc(l.Entries, other.Entries, func(a, b origin.Entry) bool {
		sameKind := a.Dir == b.Dir && a.Loop == b.Loop
		sameContent := a.Size == b.Size && a.Version == b.Version && a.ModTime == b.ModTime
		return a.Name == b.Name && sameKind && sameContent
	})
}

// has is a model.Has for this folder.
func (l *Listing) has(name string) bool {
	name, isFolder := strings.CutSuffix(name, "/")
	e, ok := l.Find(name)
	return ok && e.Dir == isFolder
}

// shaped is worked out once, since every open asks.
func (l *Listing) shaped() shape {
	l.shapeOnce.Do(func() {
		var files []model.File
		var folders []string
		for _, e := range l.Entries {
			if e.Dir {
				folders = append(folders, e.Name)
			} else {
				files = append(files, fileOf("", e))
			}
		}
		l.shape = shape{
			hasFiles: len(files) > 0, hasFolders: len(folders) > 0,
			looksLikeModel: model.LooksLikeModel(files, folders), marked: model.IsMarked(files, folders),
		}
	})
	return l.shape
}
