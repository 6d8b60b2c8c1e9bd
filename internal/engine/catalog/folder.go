package catalog

import (
	"strings"
	"time"
)

// A folder is what is known of one path as a folder. The folders of a source form a tree,
// so that what is above or below a path is found without a search.
type folder struct {
	src      *source
	dir      string
	name     string // The end of dir.
	parent   *folder
	children map[string]*folder
	listings int // How many there are here and below.

	listing *Listing // Use listingLocked.
	record  []byte   // The listing as it was saved, until it is first needed.
	weight  int      // Of either.

	err      error     // Why the last refresh gave no listing.
	listed   time.Time // When the listing was asked for.
	due      time.Time // No refresh is needed before this.
	expired  time.Time // A refresh begun before this does not count,
	forced   time.Time // and one begun after this need not settle.
	pending  *Listing  // One that has not settled,
	changed  time.Time // and when it last changed.
	used     time.Time
	flight   *flight
	manifest *Manifest
	tree     treeState
}

// folderWeight is a folder's own memory, in entries.
const folderWeight = 4

// findLocked gives the folder at dir, or nil if nothing is known of it.
func (c *Catalog) findLocked(dir string) *folder {
	src, key := c.locate(dir)
	if src == nil {
		return nil
	}
	f := src.top
	for key != "" && f != nil {
		var name string
		name, key, _ = strings.Cut(key, "/")
		f = f.children[name]
	}
	return f
}

// folderLocked gives the folder at dir, which lies in a source, and makes it if need be.
func (c *Catalog) folderLocked(dir string) *folder {
	src, key := c.locate(dir)
	f := src.top
	for key != "" {
		var name string
		name, key, _ = strings.Cut(key, "/")
		f = c.childLocked(f, name)
	}
	return f
}

func (c *Catalog) childLocked(f *folder, name string) *folder {
	if child := f.children[name]; child != nil {
		return child
	}
	if f.children == nil {
		f.children = map[string]*folder{}
	}
	dir := strings.TrimPrefix(f.dir+"/"+name, "/")
	name = dir[len(dir)-len(name):] // The caller's may be part of a much longer string.
	child := &folder{src: f.src, dir: dir, name: name, parent: f}
	f.children[name] = child
	c.weight += folderWeight
	return child
}

// walkLocked visits f and every folder below it.
func (f *folder) walkLocked(visit func(*folder)) {
	visit(f)
	for _, child := range f.children {
		child.walkLocked(visit)
	}
}

// key is the folder's path at its source.
func (f *folder) key() string { return strings.TrimPrefix(f.dir[len(f.src.Name):], "/") }

// isListed is false for a nil folder too.
func (f *folder) isListed() bool { return f != nil && (f.listing != nil || f.record != nil) }

// listingLocked gives the folder's listing, or nil.
func (f *folder) listingLocked() *Listing {
	if f.record != nil {
		f.listing = decodeListing(f.src.Source, f.record)
		f.record = nil
	}
	return f.listing
}

// setListingLocked replaces f's listing with l, with a saved record, or with neither.
func (c *Catalog) setListingLocked(f *folder, l *Listing, record []byte) {
	if f.isListed() {
		f.countListingsLocked(-1)
	}
	c.weight -= f.weight
	f.listing = l
	f.record = record
	f.weight = recordWeight(record)
	if l != nil {
		f.weight = l.weight
	}
	c.weight += f.weight
	if f.isListed() {
		f.countListingsLocked(+1)
	}
	f.outdateTreesLocked()
}

func (f *folder) countListingsLocked(change int) {
	for ; f != nil; f = f.parent {
		f.listings += change
	}
}

// outdateTreesLocked drops what has been put together of the trees that f is a part of.
func (f *folder) outdateTreesLocked() {
	for ; f != nil; f = f.parent {
		f.tree.known = nil
	}
}

// setDueLocked is the one way to change due, which those trees depend on.
func (f *folder) setDueLocked(due time.Time) {
	f.due = due
	f.outdateTreesLocked()
}

func (f *folder) expireLocked(force bool) {
	f.setDueLocked(time.Time{})
	f.expired = time.Now()
	if force {
		f.forced = f.expired
	}
	f.tree.retryAt = time.Time{}
}

func (f *folder) isRefreshing() bool { return f.flight != nil || f.tree.flight != nil }

// forgetLocked drops f's listing. f goes too if nothing is below it, as do the folders
// above that only led to it.
func (c *Catalog) forgetLocked(f *folder) {
	if f.isListed() {
		c.saved.Set(savedKey(f.src.Source, f.key()), nil)
	}
	c.setListingLocked(f, nil, nil)
	f.setDueLocked(time.Time{})
	f.pending = nil
	f.manifest = nil
	for ; f.isSpare(); f = f.parent {
		delete(f.parent.children, f.name)
		c.weight -= folderWeight
	}
}

// isSpare reports whether f is in the tree, and the tree loses nothing without it.
func (f *folder) isSpare() bool {
	inTree := f.parent != nil && f.parent.children[f.name] == f
	return inTree && len(f.children) == 0 && !f.isListed() && !f.isRefreshing()
}
