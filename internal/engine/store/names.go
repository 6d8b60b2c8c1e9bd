package store

// The names under the mount. A load under way keeps the revision that it began with, whatever
// the catalog has learnt since.

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/integrity"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/origin"
)

// An Attr is a name's entry, and the state of its bytes.
type Attr struct {
	origin.Entry
	Whole bool // File.Seal would succeed.
	Epoch int  // Changes when copies of its bytes should be dropped.
}

// Lookup describes p, or gives fs.ErrNotExist. It reads no object bytes.
func (s *Store) Lookup(ctx context.Context, p string) (Attr, error) {
	if place, ok := s.resolver.Exact(ctx, p); ok {
		return s.lookupIn(place, path.Base(p))
	}
	if f, ok := s.loads.HeldFile(p); ok {
		return s.attr(p, entryOf(f.File), f.ID), nil
	}
	if place, isChosen, err := s.resolver.Chosen(ctx, p); isChosen {
		if err != nil {
			return Attr{}, err
		}
		return s.lookupIn(place, path.Base(p))
	}
	found, err := s.catalog.Lookup(ctx, p)
	if errors.Is(err, fs.ErrNotExist) && len(s.revisions.ChosenInside(p)) > 0 {
		return Attr{Entry: origin.Entry{Name: path.Base(p), Dir: true}}, nil
	}
	if err != nil || found.Dir {
		return Attr{Entry: found}, err
	}
	if s.catalog.HasMoved(p) {
		if place, ok := s.revisions.RecordedVersion(p, found.Version); ok {
			return s.lookupIn(place, path.Base(p))
		}
	}
	src, key := s.catalog.Locate(p)
	return s.attr(p, found, revision.BlobID(src.ID(), key, found.Version, found.Size, model.Digest(found.Digest))), nil
}

func (s *Store) lookupIn(place revision.Place, name string) (Attr, error) {
	if f, ok := place.Revision.Find(place.Rel); ok {
		return s.attr(f.MountPath(), entryOf(f.File), f.ID), nil
	}
	if !place.Revision.Has(place.Rel) {
		return Attr{}, fs.ErrNotExist
	}
	return Attr{Entry: origin.Entry{Name: name, Dir: true}}, nil
}

func (s *Store) attr(p string, e origin.Entry, id cache.ID) Attr {
	info := s.cache.Info(id)
	version := integrity.Version{Path: p, Version: e.Version, Size: e.Size, ID: id, HasDigest: e.Digest.Hex != ""}
	awaitsCheck := !info.Vetted && s.checker.IsCheckedFirst(version)
	return Attr{Entry: e, Whole: info.Sealable && !awaitsCheck, Epoch: info.Epoch}
}

// List gives a folder's children, sorted. The caller must not change them.
func (s *Store) List(ctx context.Context, dir string) ([]origin.Entry, error) {
	if place, ok := s.resolver.Exact(ctx, dir); ok {
		return children(place), nil
	}
	entries, err := s.listCurrent(ctx, dir)
	if err != nil {
		return nil, err
	}
	if place, ok := s.loads.Held(dir); ok {
		return withHeld(entries, children(place)), nil
	}
	return entries, nil
}

// listCurrent gives a folder as its source has it, but for what `stoke use` has chosen.
func (s *Store) listCurrent(ctx context.Context, dir string) ([]origin.Entry, error) {
	if place, isChosen, err := s.resolver.Chosen(ctx, dir); isChosen {
		if err != nil {
			return nil, err
		}
		return children(place), nil
	}
	chosen := s.revisions.ChosenInside(dir)
	var entries []origin.Entry
	listing, err := s.catalog.List(ctx, dir)
	if err == nil {
		entries = listing.Entries
	} else if len(chosen) == 0 || !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, name := range chosen {
		child, _, _ := strings.Cut(strings.TrimPrefix(name[len(dir):], "/"), "/")
		at, isListed := slices.BinarySearchFunc(entries, child, func(e origin.Entry, name string) int { return strings.Compare(e.Name, name) })
		if src, _ := s.catalog.Locate(name); !isListed && src != nil {
			r := s.revisions.Current(path.Join(dir, child))
			entries = slices.Insert(slices.Clone(entries), at, origin.Entry{Name: child, Dir: r == nil || !r.IsOneFile()})
		}
	}
	return entries, nil
}

// withHeld gives the entries of a load under way, and those folders of the listing that are no part of its model.
func withHeld(listed, held []origin.Entry) []origin.Entry {
	if len(held) == 0 {
		return listed
	}
	isHeld := map[string]bool{}
	for _, e := range held {
		isHeld[e.Name] = true
	}
	for _, e := range listed {
		if e.Dir && !isHeld[e.Name] {
			held = append(held, e)
		}
	}
	slices.SortFunc(held, func(a, b origin.Entry) int { return strings.Compare(a.Name, b.Name) })
	return held
}

func entryOf(f model.File) origin.Entry {
	return origin.Entry{Name: path.Base(f.Path), Size: f.Size, Version: f.Version, ModTime: f.ModTime, Digest: origin.Checksum(f.Digest)}
}

// children lists one folder of a revision.
func children(dir revision.Place) []origin.Entry {
	var list []origin.Entry
	for _, f := range model.Under(dir.Revision.Files, dir.Rel) {
		name, _, deeper := strings.Cut(strings.TrimPrefix(f.Path[len(dir.Rel):], "/"), "/")
		switch {
		case !deeper:
			list = append(list, entryOf(f))
		case len(list) == 0 || list[len(list)-1].Name != name:
			list = append(list, origin.Entry{Name: name, Dir: true})
		}
	}
	return list
}
