package catalog

// Which source shows under which name, and how that changes while the catalog is in use.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"

	"stoke.dev/stoke/internal/origin"
)

// A rootSet never changes. A name that has been in one is in all later ones, so that a call
// under way always finds a source for its path, and open files are read to their end.
type rootSet struct {
	byName map[string]*source
	shown  map[string]bool // The names that have not been removed.
	top    *Listing        // The named roots, or nil.
}

func (r *rootSet) locate(p string) (src *source, key string) {
	if whole := r.byName[""]; whole != nil {
		return whole, p
	}
	name, key, _ := strings.Cut(p, "/")
	return r.byName[name], key
}

// locate finds removed sources too.
func (c *Catalog) locate(p string) (src *source, key string) { return c.roots.Load().locate(p) }

func (c *Catalog) locateShown(p string) (src *source, key string) {
	roots := c.roots.Load()
	src, key = roots.locate(p)
	if src == nil || !roots.shown[src.Name] {
		return nil, ""
	}
	return src, key
}

// HasMoved reports whether the root of p has shown another place since the start. A revision
// that both places have then keeps the blobs that it had.
func (c *Catalog) HasMoved(p string) bool {
	src, _ := c.locate(p)
	return src != nil && src.moved
}

// SetRoots replaces the roots, and logs each new one that does not answer. A root whose Source
// has the ID of the last one keeps its listings. Either all roots ever given have names, or none has.
func (c *Catalog) SetRoots(roots []Root) {
	for _, src := range c.replaceRoots(roots) {
		c.running.Go(func() { c.logUnusable(src, src.names.check(c.ctx)) })
	}
}

func (c *Catalog) replaceRoots(roots []Root) (added []*source) {
	c.mu.Lock()
	defer c.mu.Unlock()
	last := c.roots.Load()
	next := &rootSet{byName: maps.Clone(last.byName), shown: map[string]bool{}}
	var names []origin.Entry
	for _, root := range roots {
		old := last.byName[root.Name]
		if old == nil || old.Source != root.Source {
			src := c.newSourceLocked(root, old)
			next.byName[root.Name] = src
			added = append(added, src)
		}
		next.shown[root.Name] = true
		names = append(names, origin.Entry{Name: root.Name, Dir: true})
	}
	if !next.shown[""] {
		next.top, _ = newListing(names)
	}
	c.roots.Store(next)
	return added
}

// newSourceLocked makes the source that follows old, which may be nil.
func (c *Catalog) newSourceLocked(root Root, old *source) *source {
	src := &source{Root: root}
	src.top = &folder{src: src, dir: root.Name}
	if hub, ok := root.Source.(origin.Hub); ok {
		src.names = resolvedSource{c, src, hub}
	} else {
		src.names = listedSource{c, src}
	}
	if old == nil {
		return src
	}
	samePlace := old.Source.ID() == root.Source.ID()
	src.moved = old.moved || !samePlace
	if samePlace {
		c.copyListingsLocked(src.top, old.top)
	}
	// The old folders are left as they are, for those who wait for their refreshes.
	old.top.walkLocked(func(f *folder) { c.weight -= f.weight + folderWeight*len(f.children) })
	return src
}

func (c *Catalog) copyListingsLocked(to, from *folder) {
	c.setListingLocked(to, from.listing, from.record)
	for name, child := range from.children {
		if child.listings > 0 {
			c.copyListingsLocked(c.childLocked(to, name), child)
		}
	}
}

// Check asks each source for its first entry, so that a wrong setting shows at start. It
// returns as soon as one is usable, and logs those that are not. It fails if none is.
// A source that has worked before is usable: it may be down, and its cached models must still be served.
func (c *Catalog) Check(ctx context.Context) error {
	sources := c.roots.Load().byName
	if whole := sources[""]; whole != nil {
		return whole.names.check(ctx)
	}
	results := make(chan checked, len(sources))
	for _, src := range sources {
		c.running.Go(func() { results <- checked{src, src.names.check(c.ctx)} })
	}
	var failed []checked
	for len(failed) < len(sources) {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case got := <-results:
			if got.err == nil {
				c.running.Go(func() { c.logChecks(failed, results, len(sources)-len(failed)-1) })
				return nil
			}
			failed = append(failed, got)
		}
	}
	var all error
	for _, got := range failed {
		all = errors.Join(all, fmt.Errorf("the source %q: %w", got.src.Name, got.err))
	}
	return all
}

type checked struct {
	src *source
	err error
}

// logChecks logs the checks that have failed, and those of the rest that will.
func (c *Catalog) logChecks(failed []checked, rest <-chan checked, count int) {
	for _, got := range failed {
		c.logUnusable(got.src, got.err)
	}
	for range count {
		got := <-rest
		c.logUnusable(got.src, got.err)
	}
}

func (c *Catalog) logUnusable(src *source, err error) {
	if err != nil && c.ctx.Err() == nil {
		c.opts.Log.Error("a source cannot be listed; it is tried again at each use", "source", src.Name, "cause", err)
	}
}
