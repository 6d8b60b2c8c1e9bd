// Package catalog is the name tree under the mount: folder listings, kept for a
// TTL and saved across restarts, and the manifests of models made from them.
//
// A listing is dropped only when its source says that the folder is gone. While
// the source cannot be reached, the last listing stands.
package catalog

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"path"
	"sync"
	"sync/atomic"
	"time"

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
	roots   atomic.Pointer[rootSet] // Replaced only with mu held.
	saved   *kvfile.Lazy
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	// mu guards the fields below, and every source and folder. It is never held across a
	// system call, a line of the log, or a call of a source or of the store.
	mu        sync.Mutex
	weight    int // Of all folders and listings.
	shrinkAt  int // The weight that starts the next shrink.
	shrinking bool
	needed    func() []*Manifest
	warnings  []warning // For the log, once mu is released.
}

// A source is a Root, and what is known of it.
type source struct {
	Root
	names namespace
	top   *folder
	moved bool // Its name has shown another place.
	hung  bool // It is not worth waiting for while there is an old listing.
}

// A namespace is how one kind of source turns paths into listings and models. A bucket or
// a share is a listedSource, and a Hub is a resolvedSource.
type namespace interface {
	check(ctx context.Context) error
	list(ctx context.Context, dir string) (*Listing, error)
	lookup(ctx context.Context, p string) (origin.Entry, error)
	model(ctx context.Context, p string, purpose Purpose) (*Manifest, string, error)

	// listedIn gives the folder whose listing has p.
	listedIn(p string) string

	// recordLocked takes the outcome of a refresh of f.
	recordLocked(f *folder, got outcome)
}

// Open returns the catalog with its saved listings, all due for a refresh.
func Open(opts Options) (*Catalog, error) {
	saved, records, err := kvfile.OpenLazy(opts.File, opts.Log)
	if err != nil {
		return nil, err
	}
	c := &Catalog{opts: opts, saved: saved, shrinkAt: maxWeight}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.roots.Store(&rootSet{byName: map[string]*source{}})
	c.replaceRoots(opts.Roots)
	for _, root := range opts.Roots {
		c.restore(root, records)
	}
	return c, nil
}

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
// root has had the path.
func (c *Catalog) Locate(p string) (origin.Source, string) {
	src, key := c.locate(p)
	if src == nil {
		return nil, ""
	}
	return src.Source, key
}

// List gives a folder's children.
func (c *Catalog) List(ctx context.Context, dir string) (*Listing, error) {
	if top := c.roots.Load().top; top != nil && dir == "" {
		return top, nil
	}
	src, _ := c.locateShown(dir)
	if src == nil {
		return nil, notFound(dir)
	}
	return src.names.list(ctx, dir)
}

// Lookup gives the entry at p, or fs.ErrNotExist.
func (c *Catalog) Lookup(ctx context.Context, p string) (origin.Entry, error) {
	src, key := c.locateShown(p)
	if p == "" || src != nil && key == "" {
		return folderEntry(p), nil
	}
	if src == nil || !validName(path.Base(p)) {
		return origin.Entry{}, fs.ErrNotExist
	}
	return src.names.lookup(ctx, p)
}

func folderEntry(p string) origin.Entry { return origin.Entry{Name: path.Base(p), Dir: true} }

// Changed says that the source no longer has this version of the file at p, so
// that the next lookup asks again. With force, the answer need not settle.
func (c *Catalog) Changed(p, version string, force bool) {
	src, key := c.locate(p)
	if src == nil || key == "" {
		return
	}
	dir := src.names.listedIn(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	f := c.findLocked(dir)
	if !f.isListed() {
		return
	}
	if e, _ := f.listingLocked().at(p[len(dir):]); e.Version == version {
		f.expireLocked(force)
		src.hung = false
	}
}

// Expire makes the next use of p, of the listing that has p, and of all that is below p
// ask the source. With force, the answer need not settle.
func (c *Catalog) Expire(p string, force bool) {
	src, _ := c.locate(p)
	if src == nil {
		return
	}
	above := src.names.listedIn(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.findLocked(above); f != nil {
		f.expireLocked(force)
	}
	if f := c.findLocked(p); f != nil && p != "" {
		f.walkLocked(func(below *folder) { below.expireLocked(force) })
	}
}

type warning struct {
	text string
	args []any
}

// warnLocked keeps a line for unlockAndWarn. A log's pipe may be full, and lookups must not wait for it.
func (c *Catalog) warnLocked(text string, args ...any) {
	c.warnings = append(c.warnings, warning{text, args})
}

func (c *Catalog) unlockAndWarn() {
	warnings := c.warnings
	c.warnings = nil
	c.mu.Unlock()
	for _, w := range warnings {
		c.opts.Log.Warn(w.text, w.args...)
	}
}

func notFound(p string) error { return fmt.Errorf("%s: %w", p, fs.ErrNotExist) }
