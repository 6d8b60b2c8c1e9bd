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
	"strings"
	"sync"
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
	sources map[string]*source // By the name of the root.
	top     *Listing           // The named roots, or nil.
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
	c := &Catalog{opts: opts, saved: saved, sources: map[string]*source{}, shrinkAt: maxWeight}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	var names []origin.Entry
	for _, root := range opts.Roots {
		c.addSource(root)
		c.restore(root, records)
		names = append(names, origin.Entry{Name: root.Name, Dir: true})
	}
	if opts.Roots[0].Name != "" {
		c.top, _ = newListing(names)
	}
	return c, nil
}

func (c *Catalog) addSource(root Root) {
	src := &source{Root: root}
	src.top = &folder{src: src, dir: root.Name}
	if hub, ok := root.Source.(origin.Hub); ok {
		src.names = resolvedSource{c, src, hub}
	} else {
		src.names = listedSource{c, src}
	}
	c.sources[root.Name] = src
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

// Check asks each source for its first entry, so that a wrong setting fails at
// start. A source that has worked before only gets a warning: it may be down,
// and its cached models must still be served.
func (c *Catalog) Check(ctx context.Context) error {
	for _, root := range c.opts.Roots {
		if err := c.sources[root.Name].names.check(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Locate gives the source of a path, and its key there. The source is nil if no
// root has the path.
func (c *Catalog) Locate(p string) (origin.Source, string) {
	src, key := c.locate(p)
	if src == nil {
		return nil, ""
	}
	return src.Source, key
}

func (c *Catalog) locate(p string) (src *source, key string) {
	if whole := c.sources[""]; whole != nil {
		return whole, p
	}
	name, key, _ := strings.Cut(p, "/")
	return c.sources[name], key
}

// List gives a folder's children.
func (c *Catalog) List(ctx context.Context, dir string) (*Listing, error) {
	if c.top != nil && dir == "" {
		return c.top, nil
	}
	src, _ := c.locate(dir)
	if src == nil {
		return nil, notFound(dir)
	}
	return src.names.list(ctx, dir)
}

// Lookup gives the entry at p, or fs.ErrNotExist.
func (c *Catalog) Lookup(ctx context.Context, p string) (origin.Entry, error) {
	src, key := c.locate(p)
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
