package catalog

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// A Manifest is one revision of one model. It never changes.
type Manifest struct {
	Name     string       `json:"name"`
	Revision string       `json:"revision"`
	Source   string       `json:"source"` // Its ID.
	Dir      string       `json:"dir"`    // What the files' paths are relative to: Name, or its folder if it is one file.
	Files    []model.File `json:"files"`
	Folders  []string     `json:"folders"` // Those that were listed to make it.

	// Partial says that the folder's tree has more than Files. It is the state of
	// this node's listings, and no part of the revision.
	Partial bool `json:"-"`

	listings []*Listing // Of Folders.
}

// A Purpose says why a path's model is wanted, and so how much may be listed to find it.
type Purpose int

// The purposes.
const (
	// ToRead finds the model that is being loaded. A read never fails, and waits as
	// little as it can, for folders other than its own: its manifest may be partial.
	ToRead Purpose = iota
	// ToReadAsNamed is ToRead, but stops at the model that the path's folder names.
	ToReadAsNamed
	// ToDescribe finds the model that the path names. It is partial, and empty, if
	// its folder has nothing but subfolders that may be other models.
	ToDescribe
	// ToTake is ToDescribe, with the whole tree of any folder.
	ToTake
	// ToTakeFolder is ToTake, but a folder is a model even if it is a part of another.
	ToTakeFolder
)

// Model gives the model that p belongs to, and p relative to its Dir.
func (c *Catalog) Model(ctx context.Context, p string, purpose Purpose) (*Manifest, string, error) {
	src, key := c.Locate(p)
	if src == nil || key == "" {
		return nil, "", notFound(p)
	}
	if root, onHub := c.repo(p); onHub {
		return c.hubModel(ctx, root, p)
	}
	base := strings.TrimSuffix(p, key) // The root's name and a slash, or nothing.
	c.mu.Lock()
	for d := model.Parent(key); d != ""; d = model.Parent(d) {
		c.refresh(base + d) // All at once, not a round trip each.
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
		files := []model.File{fileOf("", e)}
		top := model.Parent(p)
		return &Manifest{Name: p, Revision: model.Revision(files), Source: src.ID(), Dir: top, Files: files, Folders: []string{top}}, key, nil
	}

	if purpose != ToRead {
		c.reveal(ctx, p)
	}
	root := p
	if purpose != ToTakeFolder || !e.Dir {
		if root, err = c.rootOf(ctx, base, dir, purpose); err != nil {
			return nil, "", err
		}
	}
	found, err := c.tree(ctx, root, purpose)
	if err != nil {
		return nil, "", err
	}
	return c.manifestOf(src, found), strings.TrimPrefix(strings.TrimPrefix(p, root), "/"), nil
}

// reveal refreshes the listings above p, which exists, that do not lead to it yet. What
// has just been uploaded and pulled must be reachable in the mount, with its source or without.
func (c *Catalog) reveal(ctx context.Context, p string) {
	for child := model.Parent(p); child != ""; child = model.Parent(child) {
		dir := model.Parent(child)
		c.mu.Lock()
		f := c.folders[dir]
		hides := f != nil && f.listing != nil && !f.listing.has(path.Base(child)+"/")
		if hides {
			f.expire(false)
		}
		c.mu.Unlock()
		if hides {
			_, _ = c.listing(ctx, dir, fresh) // If it fails, the old one stands until its next refresh.
		}
	}
}

// rootOf gives the folder of the model that the files in dir, a key under base, belong to.
func (c *Catalog) rootOf(ctx context.Context, base, dir string, purpose Purpose) (string, error) {
	listings := map[string]*Listing{}
	for d := dir; d != ""; d = model.Parent(d) {
		l, err := c.listing(ctx, base+d, freshness(d == dir))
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

// manifestOf gives the model of a tree. Unchanged listings give the same Manifest.
func (c *Catalog) manifestOf(src origin.Source, t tree) *Manifest {
	root := t.folders[0]
	c.mu.Lock()
	m := c.folder(root).manifest
	c.mu.Unlock()
	if m != nil && slices.Equal(m.listings, t.listings) && m.Partial != t.whole {
		return m
	}
	m = &Manifest{Name: root, Source: src.ID(), Dir: root, Folders: t.folders, Partial: !t.whole, listings: t.listings}
	for i, l := range t.listings {
		m.add(strings.TrimPrefix(t.folders[i][len(root):], "/"), l.Entries)
	}
	slices.SortFunc(m.Files, func(a, b model.File) int { return cmp.Compare(a.Path, b.Path) })
	m.Revision = model.Revision(m.Files)
	c.mu.Lock()
	c.folder(root).manifest = m
	c.mu.Unlock()
	return m
}

// AsFormatOne gives the revision that the first release made of this tree.
func (m *Manifest) AsFormatOne() *Manifest {
	if m.Dir != m.Name || m.Commit() != "" {
		return m
	}
	files := model.FormatOneFiles(m.Files)
	return &Manifest{
		Name: m.Name, Revision: model.Revision(files), Source: m.Source, Dir: m.Dir, Files: files, Folders: m.Folders,
		Partial: m.Partial || len(files) < len(m.Files),
	}
}

func fileOf(dir string, e origin.Entry) model.File {
	return model.File{Path: path.Join(dir, e.Name), Size: e.Size, Version: e.Version, ModTime: e.ModTime}
}

func (m *Manifest) add(dir string, entries []origin.Entry) {
	for _, e := range entries {
		if e.Dir {
			m.add(path.Join(dir, e.Name), e.Inside)
		} else {
			m.Files = append(m.Files, fileOf(dir, e))
		}
	}
}

// Commit is the Hub's name for the revision, or empty.
func (m *Manifest) Commit() (commit string) {
	if len(m.Files) > 0 {
		_, commit = origin.SplitVersion(m.Files[0].Version)
	}
	return commit
}

// Listed gives when the source was last asked for the folder of a manifest that
// Model has just returned. It is zero for a listing saved before the start.
func (c *Catalog) Listed(m *Manifest) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.folders[m.Dir]; f != nil && (m.listings == nil || f.listing == m.listings[0]) {
		return f.listed
	}
	return time.Time{}
}
