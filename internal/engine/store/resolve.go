package store

// How a path becomes a revision.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// resolve gives the entry that p belongs to, and p relative to its folder. A path
// that names a revision is exact, and gives that one or fs.ErrNotExist.
func (s *Store) resolve(ctx context.Context, p string, purpose catalog.Purpose) (e *entry, rel string, exact bool, err error) {
	if e, rel := s.resolveRevision(ctx, p); e != nil {
		return e, rel, true, nil
	}
	m, rel, err := s.catalog.Model(ctx, p, purpose)
	if err == nil && purpose == catalog.ToRead && s.knowsOnlyInner(m.Name, p) {
		m, rel, err = s.catalog.Model(ctx, p, catalog.ToReadAsNamed)
	}
	if err != nil {
		return nil, "", false, err
	}
	return s.confirm(m), rel, false, nil
}

// knowsOnlyInner reports whether the model at root is unknown here, while a folder of it
// that holds p is known as a model. Its user has named it so, and its pins follow its reads.
func (s *Store) knowsOnlyInner(root, p string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current[root] != nil {
		return false
	}
	for dir := model.Parent(p); len(dir) > len(root); dir = model.Parent(dir) {
		if s.current[dir] != nil {
			return true
		}
	}
	return false
}

// confirm is entryFor, and notes when the source showed the manifest.
func (s *Store) confirm(m *catalog.Manifest) *entry {
	listed := s.catalog.Listed(m)
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entryFor(m)
	if listed.After(e.Confirmed) && !e.Outdated {
		e.Confirmed = listed
		s.save(e)
	}
	return e
}

// resolveRevision gives nil unless p is in a MODEL@REVISION that is known here,
// or current at the source. On a Hub, the commit names a revision too.
func (s *Store) resolveRevision(ctx context.Context, p string) (e *entry, rel string) {
	parts := strings.Split(p, "/")
	at := slices.IndexFunc(parts, func(part string) bool { _, revision := model.CutRevision(part); return revision != "" })
	if at < 0 {
		return nil, ""
	}
	key := path.Join(parts[:at+1]...)
	name, revision := model.CutRevision(key)
	e, ownModel := s.recordedRevision(name, revision)
	if e == nil && !ownModel {
		e = s.currentRevision(ctx, name, revision)
	}
	if e == nil {
		return nil, ""
	}
	rel = path.Join(parts[at+1:]...)
	if e.Dir != e.Name { // The model is one file.
		rel = path.Join(e.Files[0].Path, rel)
	}
	return e, rel
}

// recordedRevision gives a revision that is known here, or nil. ownModel says that it is
// a commit which was asked of the Hub by its id, and so a model of that whole name.
func (s *Store) recordedRevision(name, revision string) (e *entry, ownModel bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	key := name + "@" + revision
	if e := s.entries[key]; e != nil {
		return e, false
	}
	for _, other := range s.entries {
		// A gated repo's commit has a second revision, from before its hashes were shown.
		if other.Name == name && other.Commit() == revision && (e == nil || other.Confirmed.After(e.Confirmed)) {
			e = other
		}
	}
	return e, e == nil && s.current[key] != nil
}

// currentRevision gives the revision if that is what the source has now, or else nil.
// It may be one that the first release gave to a part of the tree.
func (s *Store) currentRevision(ctx context.Context, name, revision string) *entry {
	// The first way lists little, and needs no source for folders that have been listed.
	for _, purpose := range []catalog.Purpose{catalog.ToReadAsNamed, catalog.ToTakeFolder} {
		m, _, err := s.catalog.Model(ctx, name, purpose)
		if err != nil {
			return nil
		}
		if m.Name != name {
			continue
		}
		if m.Revision == revision || m.Commit() == revision {
			return s.confirm(m)
		}
		if released := m.AsFormatOne(); released.Revision == revision {
			s.mu.Lock()
			defer s.mu.Unlock()
			return s.fragmentFor(released)
		}
		if !m.Partial {
			break
		}
	}
	return nil
}

// find resolves a name that a user gave, at the source. rel is the part of it
// inside the model, and exact says that it named a revision.
func (s *Store) find(ctx context.Context, name string, purpose catalog.Purpose) (e *entry, rel string, exact bool, err error) {
	e, rel, exact, err = s.resolve(ctx, name, purpose)
	_, explained := errors.AsType[*origin.Error](err)
	switch {
	case errors.Is(err, fs.ErrNotExist) && !explained:
		return nil, "", false, &Refusal{NotFound, fmt.Sprintf(
			"the source has no model %q; a model is named by its path under the mount, and a revision by 40 hex digits after an @", name)}
	case err != nil:
		return nil, "", false, err
	case len(e.Files) == 0:
		return nil, "", false, &Refusal{Invalid, fmt.Sprintf("%s holds no files of its own; name one of the models inside it", name)}
	case !e.has(rel):
		return nil, "", false, &Refusal{NotFound, fmt.Sprintf("the model %s has no file %q; list its folder to see what it has", e.Name, rel)}
	}
	if e.Dir != e.Name {
		rel = ""
	}
	return e, rel, exact, nil
}

// has reports whether rel is the revision's root, or a file or folder in it.
func (e *entry) has(rel string) bool {
	_, isFile := model.Find(e.Files, rel)
	return isFile || len(model.Under(e.Files, rel)) > 0
}

// recorded is find for a model that is known here, whatever the source says now.
func (s *Store) recorded(name string) (e *entry, rel string, exact, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for root := name; root != ""; root = model.Parent(root) {
		e = cmp.Or(s.entries[root], s.current[root])
		rel = strings.TrimPrefix(name[len(root):], "/")
		if e != nil && e.has(rel) {
			return e, rel, root != e.Name, true
		}
	}
	return nil, "", false, false
}

// known prefers the record, so that what has left the source can still be
// unpinned, verified and evicted.
func (s *Store) known(ctx context.Context, name string) (e *entry, rel string, exact bool, err error) {
	if e, rel, exact, ok := s.recorded(name); ok {
		return e, rel, exact, nil
	}
	return s.find(ctx, name, catalog.ToReadAsNamed)
}

// ModelOf gives the model that a name is part of, or the name itself if there is none.
func (s *Store) ModelOf(ctx context.Context, name string) string {
	if e, _, _, err := s.find(ctx, name, catalog.ToReadAsNamed); err == nil {
		return e.Name
	}
	if e, _, _, ok := s.recorded(name); ok {
		return e.Name
	}
	return name
}
