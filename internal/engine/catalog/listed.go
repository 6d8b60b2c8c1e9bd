package catalog

// A bucket or a share is listed a folder at a time, and its models are found by their layouts.

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"strings"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// A listedSource is the namespace of a source whose every folder can be listed.
type listedSource struct {
	c   *Catalog
	src *source
}

func (s listedSource) check(ctx context.Context) error {
	c := s.c
	c.mu.Lock()
	hasWorked := s.src.top.listings > 0
	c.refreshLocked(s.src.Name)
	c.mu.Unlock()
	if hasWorked {
		return nil // The refresh warns if it fails.
	}
	err := c.retry(ctx, c.opts.Patience, func(error) {}, func(ctx context.Context, _ func()) error {
		for _, err := range c.raced(ctx, s.src.Source.List, "") {
			return err
		}
		return nil
	})
	if errors.Is(err, fs.ErrNotExist) {
		c.opts.Log.Warn("the source holds nothing yet; if it should, check the prefix in --source", "source", s.src.Source.ID())
		return nil
	}
	return err
}

func (s listedSource) listedIn(p string) string { return model.Parent(p) }

func (s listedSource) recordLocked(f *folder, got outcome) {
	switch {
	case got.isGone():
		s.c.forgetLocked(f)
		f.err = notFound(f.dir)
	case got.err != nil:
		s.c.failLocked(f, got.err)
	default:
		s.c.acceptLocked(f, got)
	}
}

func (s listedSource) list(ctx context.Context, dir string) (*Listing, error) {
	return s.c.listing(ctx, dir, fresh)
}

func (s listedSource) lookup(ctx context.Context, p string) (origin.Entry, error) {
	if s.isFolder(ctx, p) {
		return folderEntry(p), nil
	}
	l, err := s.list(ctx, model.Parent(p))
	if err != nil {
		return origin.Entry{}, err
	}
	e, ok := l.Find(path.Base(p))
	if !ok {
		return e, fs.ErrNotExist
	}
	return e, nil
}

// isFolder answers without waiting for the listing of p's parent where it can. If there is
// none yet, it lists p at the same time: that saves a round trip on the way to a
// model, and all of them where the parent holds 100,000 objects.
func (s listedSource) isFolder(ctx context.Context, p string) bool {
	c := s.c
	c.mu.Lock()
	defer c.mu.Unlock()
	outer := c.refreshLocked(model.Parent(p))
	if outer.isListed() {
		e, _ := outer.listingLocked().Find(path.Base(p))
		return e.Dir
	}
	inner := c.refreshLocked(p)
	outerFlight, innerFlight := outer.flight, inner.flight
	if inner.isListed() || outerFlight == nil || innerFlight == nil {
		return inner.isListed()
	}
	c.mu.Unlock()
	select {
	case <-innerFlight.done:
	case <-outerFlight.done:
	case <-ctx.Done():
	}
	c.mu.Lock()
	return inner.isListed()
}

func (s listedSource) model(ctx context.Context, p string, purpose Purpose) (*Manifest, string, error) {
	c := s.c
	_, key := c.locate(p)
	base := strings.TrimSuffix(p, key) // The root's name and a slash, or nothing.
	c.mu.Lock()
	for d := model.Parent(key); d != ""; d = model.Parent(d) {
		c.refreshLocked(base + d) // All at once, not a round trip each.
	}
	c.mu.Unlock()
	e, err := c.Lookup(ctx, p)
	if err != nil {
		return nil, "", err
	}
	dir := key
	if !e.Dir {
		dir = model.Parent(key)
	}
	if dir == "" {
		return s.fileAsModel(p, e), key, nil
	}

	if purpose != ToRead {
		s.reveal(ctx, p)
	}
	root := p
	if purpose != ToTakeFolder || !e.Dir {
		root, err = s.rootOf(ctx, base, dir, purpose)
		if err != nil {
			return nil, "", err
		}
	}
	found, err := c.tree(ctx, root, purpose)
	if err != nil {
		return nil, "", err
	}
	return c.manifestOf(s.src, found), strings.TrimPrefix(strings.TrimPrefix(p, root), "/"), nil
}

// fileAsModel gives the model of a file at the top of the source.
func (s listedSource) fileAsModel(p string, e origin.Entry) *Manifest {
	files := []model.File{fileOf("", e)}
	top := s.src.Name
	return &Manifest{Name: p, Revision: model.Revision(files), Source: s.src.Source.ID(), Dir: top, Files: files, Folders: []string{top}}
}

// reveal refreshes the listings above p, which exists, that do not lead to it yet. What
// has just been uploaded and pulled must be reachable in the mount, with its source or without.
func (s listedSource) reveal(ctx context.Context, p string) {
	for child := model.Parent(p); child != ""; child = model.Parent(child) {
		dir := model.Parent(child)
		s.c.mu.Lock()
		f := s.c.findLocked(dir)
		hides := f.isListed() && !f.listingLocked().has(path.Base(child)+"/")
		if hides {
			f.expireLocked(false)
		}
		s.c.mu.Unlock()
		if hides {
			_, _ = s.c.listing(ctx, dir, fresh) // If it fails, the old one stands until its next refresh.
		}
	}
}

// rootOf gives the folder of the model that the files in dir, a key under base, belong to.
func (s listedSource) rootOf(ctx context.Context, base, dir string, purpose Purpose) (string, error) {
	listings := map[string]*Listing{}
	for d := dir; d != ""; d = model.Parent(d) {
		l, err := s.c.listing(ctx, base+d, freshness(d == dir))
		if err != nil {
			return "", err
		}
		listings[d] = l
	}
	has := func(d, name string) bool { return listings[d].has(name) }
	if purpose == ToRead {
		return base + model.Loaded(dir, has), nil
	}
	return base + model.Named(dir, has), nil
}
