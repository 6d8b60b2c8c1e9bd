package store

import (
	"context"
	"io/fs"
	"path"
	"strings"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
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
	if e, rel := s.resolveRevision(ctx, p); e != nil {
		if f, ok := model.Find(e.Files, rel); ok {
			return s.attr(e.pathOf(f), entryOf(f), e.ids[rel]), nil
		}
		if len(model.Under(e.Files, rel)) == 0 {
			return Attr{}, fs.ErrNotExist
		}
		return Attr{Entry: origin.Entry{Name: path.Base(p), Dir: true}}, nil
	}
	if e, f := s.heldFile(p); e != nil {
		return s.attr(p, entryOf(f), e.ids[f.Path]), nil
	}
	found, err := s.catalog.Lookup(ctx, p)
	if err != nil || found.Dir {
		return Attr{Entry: found}, err
	}
	src, key := s.catalog.Locate(p)
	return s.attr(p, found, blobID(src.ID(), key, found.Version, found.Size)), nil
}

func (s *Store) attr(p string, e origin.Entry, id cache.ID) Attr {
	info := s.cache.Info(id)
	return Attr{e, info.Sealable && (info.Vetted || !s.checkedFirst(p, e.Version, e.Size, e.Size)), info.Epoch}
}

// List gives a folder's children, sorted. The caller must not change them.
func (s *Store) List(ctx context.Context, dir string) ([]origin.Entry, error) {
	if e, rel := s.resolveRevision(ctx, dir); e != nil {
		return children(e.Files, rel), nil
	}
	l, err := s.catalog.List(ctx, dir)
	if err != nil {
		return nil, err
	}
	return s.heldListing(dir, l.Entries), nil
}

func entryOf(f model.File) origin.Entry {
	return origin.Entry{Name: path.Base(f.Path), Size: f.Size, Version: f.Version, ModTime: f.ModTime}
}

// children lists one folder of a manifest.
func children(files []model.File, dir string) []origin.Entry {
	var list []origin.Entry
	for _, f := range model.Under(files, dir) {
		name, _, deeper := strings.Cut(strings.TrimPrefix(f.Path[len(dir):], "/"), "/")
		switch {
		case !deeper:
			list = append(list, entryOf(f))
		case len(list) == 0 || list[len(list)-1].Name != name:
			list = append(list, origin.Entry{Name: name, Dir: true})
		}
	}
	return list
}
