package catalog

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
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

	// StartCache is set if it is one, and no model. No source has it, and no listing.
	StartCache *api.StartCache `json:"start_cache,omitempty"`

	// Partial says that the folder's tree has more than Files. It is the state of
	// this node's listings, and no part of the revision.
	Partial bool `json:"-"`

	commit   string
	listings []*Listing // Of Folders.
}

// A Purpose says why a path's model is wanted, and so how much may be listed to find it.
type Purpose int

// The purposes.
const (
	// ToRead finds the model that is being loaded. A read never fails, and waits as
	// little as it can, for folders other than its own: its manifest may be partial, and
	// what it has of the models nested in it may be past the TTL.
	ToRead Purpose = iota
	// ToReadAsNamed is ToRead, but stops at the model that the path's folder names, and
	// refreshes the nested models too.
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
	for {
		src, key := c.locateShown(p)
		if src == nil || key == "" {
			return nil, "", notFound(p)
		}
		m, rel, err := src.names.model(ctx, p, purpose)
		if now, _ := c.locate(p); now == src { // Or else it may have listings of two sources.
			return m, rel, err
		}
	}
}

// manifestOf gives the model of a tree. Unchanged listings give the same Manifest.
func (c *Catalog) manifestOf(src *source, t *tree) *Manifest {
	root := t.folders[0]
	c.mu.Lock()
	m := c.folderLocked(root).manifest
	seen := m != nil && m == t.manifest
	c.mu.Unlock()
	if seen {
		return m
	}
	if m == nil || !slices.Equal(m.listings, t.listings) || m.Partial == t.whole {
		m = newManifest(src, t)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.folderLocked(root); f.src == src { // SetRoots may have replaced it.
		f.manifest = m
		t.manifest = m
	}
	return m
}

func newManifest(src *source, t *tree) *Manifest {
	root := t.folders[0]
	m := &Manifest{Name: root, Source: src.Source.ID(), Dir: root, Folders: t.folders, Partial: !t.whole, listings: t.listings}
	for i, l := range t.listings {
		m.add(strings.TrimPrefix(t.folders[i][len(root):], "/"), l.Entries)
	}
	slices.SortFunc(m.Files, func(a, b model.File) int { return cmp.Compare(a.Path, b.Path) })
	m.Revision = model.Revision(m.Files)
	m.findCommit(src.Source)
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
	return model.File{Path: path.Join(dir, e.Name), Size: e.Size, Version: e.Version, ModTime: e.ModTime, Digest: model.Digest(e.Digest)}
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
func (m *Manifest) Commit() string { return m.commit }

func (m *Manifest) findCommit(src origin.Source) {
	if len(m.Files) > 0 {
		_, m.commit = describe(src, m.Files[0].Version)
	}
}

// Listed gives when the source was last asked for the folder of a manifest that
// Model has just returned. It is zero for a listing saved before the start.
func (c *Catalog) Listed(m *Manifest) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.findLocked(m.Dir); f != nil && (m.listings == nil || f.listing == m.listings[0]) {
		return f.listed
	}
	return time.Time{}
}
