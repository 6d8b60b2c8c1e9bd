package model

import (
	"path"
	"slices"
)

// Facts are what reading has revealed beyond names. The zero value is valid.
type Facts struct {
	Indexes map[string][]string `json:"indexes,omitempty"` // An index's path, and the files that it names.
	Unsplit map[string]bool     `json:"unsplit,omitempty"` // Whether a GGUF file that is named as a part says that it is whole.
	Refs    map[string]string   `json:"refs,omitempty"`    // The text of a file that names the current version.
}

// Unread gives the small files and headers that must be read, and added to the facts,
// before the answer to a choice can be trusted. Once it gives none, no other fact
// changes which checkpoint that is.
func (t *Tree) Unread(choice Choice) (unread []File) {
	ref, hasRef := Find(t.files, t.layout.current)
	if hasRef && !t.facts.Knows(ref.Path) {
		return []File{ref}
	}
	selection := t.Select(Choice{File: choice.File, Load: choice.Load})
	if choice.Include != "" {
		selection = t.Select(choice)
	} else if choice.All && t.IsCollection() {
		return nil
	}
	c := selection.Checkpoint
	indexes := slices.Clone(selection.Files)
	if c.isFirstChoice() && choice.Load {
		indexes = c.Indexes
	}
	for _, left := range selection.Omitted {
		if c.IsZero() || c.pipeline || c.isFirstChoice() || !IsIndex(left.Path) {
			continue
		}
		// Such an index may make other files a checkpoint that is preferred.
		format := formats[path.Ext(indexedSet(left.Path))]
		if homeOf(Parent(left.Path), format) == c.home && formatRank(format) <= formatRank(c.Format) {
			indexes = append(indexes, left.File)
		}
	}
	for _, f := range indexes {
		if IsIndex(f.Path) && !t.facts.Knows(f.Path) {
			unread = append(unread, f)
		}
	}
	// A merged GGUF file often keeps the name of its first part.
	for _, f := range selection.Files {
		s := t.setOf[f.Path]
		leadsGGUFSet := s != nil && s.format == gguf && f == s.weights[0]
		if !leadsGGUFSet || shardCount(f.Path) == "" || t.facts.Knows(f.Path) {
			continue
		}
		if c.Has(f.Path) || len(s.missing) > 0 {
			unread = append(unread, f)
		}
	}
	return unread
}

// Carry gives the facts about one revision's files that hold for another's too.
func (facts Facts) Carry(from, to []File) Facts {
	unchanged := func(p string) bool {
		before, _ := Find(from, p)
		after, ok := Find(to, p)
		return ok && after.Version == before.Version
	}
	return Facts{Indexes: only(facts.Indexes, unchanged), Unsplit: only(facts.Unsplit, unchanged), Refs: only(facts.Refs, unchanged)}
}

// Clone gives a copy that can be added to.
func (facts Facts) Clone() Facts {
	all := func(string) bool { return true }
	return Facts{Indexes: only(facts.Indexes, all), Unsplit: only(facts.Unsplit, all), Refs: only(facts.Refs, all)}
}

func only[V any](byPath map[string]V, keep func(string) bool) map[string]V {
	kept := map[string]V{}
	for p, value := range byPath {
		if keep(p) {
			kept[p] = value
		}
	}
	return kept
}

// Knows reports whether the file has been read.
func (facts Facts) Knows(p string) bool {
	_, isIndex := facts.Indexes[p]
	_, isHeader := facts.Unsplit[p]
	_, isRef := facts.Refs[p]
	return isIndex || isHeader || isRef
}
