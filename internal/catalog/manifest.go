package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/model"
	"stoke.dev/stoke/internal/origin"
)

// maxModelFolders bounds the walk of one model, which a loop of links would not end.
const maxModelFolders = 10_000

// A Manifest is one revision of one model. It never changes.
type Manifest struct {
	Name     string       `json:"name"`
	Revision string       `json:"revision"`
	Source   string       `json:"source"` // Its ID.
	Dir      string       `json:"dir"`    // What the files' paths are relative to: Name, or its folder if it is one file.
	Files    []model.File `json:"files"`
	Folders  []string     `json:"folders"` // Those that were listed to make it.

	listings []*Listing // Of Folders.
}

// Model gives the model that p belongs to, and p relative to its Dir.
func (c *Catalog) Model(ctx context.Context, p string) (*Manifest, string, error) {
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

	root := base + model.Root(dir, func(d, name string) bool {
		l, listErr := c.listing(ctx, base+d, freshness(d == dir))
		err = cmp.Or(err, listErr)
		return listErr == nil && l.hasFile(name)
	})
	if err != nil {
		return nil, "", err
	}
	folders, listings, err := c.walk(ctx, root)
	if err != nil {
		return nil, "", err
	}
	return c.manifestOf(src, folders, listings), strings.TrimPrefix(strings.TrimPrefix(p, root), "/"), nil
}

func fileOf(dir string, e origin.Entry) model.File {
	return model.File{Path: path.Join(dir, e.Name), Size: e.Size, Version: e.Version, ModTime: e.ModTime}
}

// manifestOf gives the model at folders[0]. Unchanged listings give the same Manifest.
func (c *Catalog) manifestOf(src origin.Source, folders []string, listings []*Listing) *Manifest {
	root := folders[0]
	c.mu.Lock()
	m := c.folder(root).manifest
	c.mu.Unlock()
	if m != nil && slices.Equal(m.listings, listings) {
		return m
	}
	m = &Manifest{Name: root, Source: src.ID(), Dir: root, Folders: folders, listings: listings}
	for i, l := range listings {
		m.add(strings.TrimPrefix(folders[i][len(root):], "/"), l.Entries)
	}
	slices.SortFunc(m.Files, func(a, b model.File) int { return cmp.Compare(a.Path, b.Path) })
	m.Revision = model.Revision(m.Files)
	c.mu.Lock()
	c.folder(root).manifest = m
	c.mu.Unlock()
	return m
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

// walk lists the folders whose files belong to the model at root, level by level.
func (c *Catalog) walk(ctx context.Context, root string) (folders []string, listings []*Listing, err error) {
	top, err := c.listing(ctx, root, fresh)
	if err != nil {
		return nil, nil, err
	}
	folders, listings = []string{root}, []*Listing{top}
	pipeline := top.hasFile(model.PipelineMarker)
	for done := 0; done < len(folders) && (pipeline || top.hasFile(model.ConfigMarker)); {
		var level []string
		for ; done < len(folders); done++ {
			for _, e := range listings[done].Entries {
				if e.Dir {
					level = append(level, folders[done]+"/"+e.Name)
				}
			}
		}
		if len(folders)+len(level) > maxModelFolders {
			return nil, nil, fmt.Errorf("the model %s has over %d folders; move its %s next to its weights", root, maxModelFolders, model.ConfigMarker)
		}
		found := make([]*Listing, len(level))
		var group errgroup.Group
		group.SetLimit(32)
		for i, dir := range level {
			group.Go(func() (err error) {
				if found[i], err = c.listing(ctx, dir, fresh); errors.Is(err, fs.ErrNotExist) {
					return nil
				}
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return nil, nil, err
		}
		for i, l := range found {
			if l != nil && (pipeline || !l.hasFile(model.ConfigMarker) && !l.hasFile(model.PipelineMarker)) {
				folders, listings = append(folders, level[i]), append(listings, l)
			}
		}
	}
	return folders, listings, nil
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
