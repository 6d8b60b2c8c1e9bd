// Package catalog is the name tree under the mount: folder listings, kept for a
// TTL and saved across restarts, and the manifests of models made from them.
//
// A listing is dropped only when its source says that the folder is gone. While
// the source cannot be reached, the last listing stands.
package catalog

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"log/slog"
	"path"
	"strings"
	"sync"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/util/kvfile"
)

// A Root is a source and the folder that shows it. One Root named "" is the
// whole mount.
type Root struct {
	Name   string
	Source origin.Source
}

// Options configure a Catalog.
type Options struct {
	Roots    []Root
	TTL      time.Duration // How long a listing is trusted.
	Patience time.Duration // How long a silent source is waited for.
	File     string        // Where listings are saved.
	Log      *slog.Logger
}

// A Catalog is safe for concurrent use. Its paths are clean, relative to the
// mount, and "" at the top.
type Catalog struct {
	opts    Options
	top     *Listing // The named roots, or nil.
	saved   *kvfile.Lazy
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex // Guards the fields below, and every folder.
	folders map[string]*folder
	entries int                    // In all listings.
	hung    map[origin.Source]bool // Sources not worth waiting for while there is an old listing.
	needed  func() []*Manifest
}

// Open returns the catalog with its saved listings, all due for a refresh.
func Open(opts Options) (*Catalog, error) {
	saved, records, err := kvfile.OpenLazy(opts.File, opts.Log)
	if err != nil {
		return nil, err
	}
	c := &Catalog{opts: opts, saved: saved, folders: map[string]*folder{}, hung: map[origin.Source]bool{}}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	var names []origin.Entry
	for _, root := range opts.Roots {
		names = append(names, origin.Entry{Name: root.Name, Dir: true})
		for key, record := range records {
			l := &Listing{}
			if dir, ok := strings.CutPrefix(key, savedKey(root.Source, "")); ok && json.Unmarshal(record, l) == nil {
				c.folder(path.Join(root.Name, dir)).listing = l
				c.entries += l.weight()
			}
		}
	}
	if opts.Roots[0].Name != "" {
		c.top, _ = newListing(names)
	}
	return c, nil
}

func savedKey(src origin.Source, dir string) string { return src.ID() + "\x00" + dir }

// Close ends the refreshes under way and saves the listings.
func (c *Catalog) Close() error {
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	c.running.Wait()
	return c.saved.Close()
}

// Flush saves the listings now.
func (c *Catalog) Flush() error { return c.saved.Flush() }

// Locate gives the source of a path, and its key there. The source is nil if no
// root has the path.
func (c *Catalog) Locate(p string) (origin.Source, string) {
	if c.top == nil {
		return c.opts.Roots[0].Source, p
	}
	name, key, _ := strings.Cut(p, "/")
	for _, root := range c.opts.Roots {
		if root.Name == name {
			return root.Source, key
		}
	}
	return nil, ""
}

// List gives a folder's children.
func (c *Catalog) List(ctx context.Context, dir string) (*Listing, error) {
	if root, onHub := c.repo(dir); onHub {
		return c.hubListing(ctx, root, dir)
	}
	return c.listing(ctx, dir, fresh)
}

// Lookup gives the entry at p, or fs.ErrNotExist.
func (c *Catalog) Lookup(ctx context.Context, p string) (origin.Entry, error) {
	dir, name := model.Parent(p), path.Base(p)
	folder := origin.Entry{Name: name, Dir: true}
	if p == "" {
		return folder, nil
	}
	if !validName(name) {
		return origin.Entry{}, fs.ErrNotExist
	}
	if root, onHub := c.repo(p); onHub {
		return c.hubLookup(ctx, root, p)
	}
	if c.isFolder(ctx, dir, p) {
		return folder, nil
	}
	l, err := c.listing(ctx, dir, fresh)
	if err != nil {
		return origin.Entry{}, err
	}
	e, ok := l.Find(name)
	if !ok {
		return e, fs.ErrNotExist
	}
	return e, nil
}

// isFolder answers without waiting for dir's listing where it can. If there is
// none yet, it lists p at the same time: that saves a round trip on the way to a
// model, and all of them where dir holds 100,000 objects.
func (c *Catalog) isFolder(ctx context.Context, dir, p string) bool {
	if src, _ := c.Locate(p); src == nil || c.top != nil && dir == "" {
		return src != nil
	}
	c.mu.Lock()
	outer := c.refresh(dir)
	if l := outer.listing; l != nil {
		defer c.mu.Unlock()
		e, _ := l.Find(path.Base(p))
		return e.Dir
	}
	inner := c.refresh(p)
	known, outerFlight, innerFlight := inner.listing != nil, outer.flight, inner.flight
	c.mu.Unlock()
	if known || outerFlight == nil || innerFlight == nil {
		return known
	}
	select {
	case <-innerFlight.done:
	case <-outerFlight.done:
	case <-ctx.Done():
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return inner.listing != nil
}

// Changed says that the source no longer has this version of the file at p, so
// that the next lookup asks again. With force, the answer need not settle.
func (c *Catalog) Changed(p, version string, force bool) {
	root, _ := c.repo(p)
	dir := cmp.Or(root, model.Parent(p))
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.folders[dir]; f != nil && f.listing != nil {
		if e, _ := cmp.Or(f.listing.below(model.Parent(p)[len(dir):]), &Listing{}).Find(path.Base(p)); e.Version == version {
			f.expire(force)
			src, _ := c.Locate(p)
			delete(c.hung, src)
		}
	}
}

// Expire makes the next use of p, and of all that is above and below it, ask the
// source. With force, the answer need not settle.
func (c *Catalog) Expire(p string, force bool) {
	root, _ := c.repo(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	for dir, f := range c.folders {
		if dir == p || dir == cmp.Or(root, model.Parent(p)) || strings.HasPrefix(dir, p+"/") {
			f.expire(force)
		}
	}
}

func notFound(p string) error { return fmt.Errorf("%s: %w", p, fs.ErrNotExist) }
