package catalog

// A tree is kept as the listings of its folders, which lookups share. When any of those
// is missing or due, one call to the source refreshes them all. But a read of a model
// with others nested in it, such as a thousand adapters, refreshes only its own folders.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

const (
	// largeTree is the number of entries past which a tree is slow to list: two pages of S3's.
	largeTree = 2000
	// tooLargeFor is how long a tree that is past the limits is not listed again.
	tooLargeFor = 10 * time.Minute
	// treeTries bounds the refreshes that one caller waits for, while an upload keeps adding folders.
	treeTries = 3
)

// A tree is the listings of a folder and of those under it, each after its parent.
// Only its manifest ever changes.
type tree struct {
	folders  []string
	listings []*Listing
	whole    bool      // No folder is missing.
	missing  []string  // The topmost of those that are.
	due      time.Time // When the first subfolder's listing passes its TTL.
	expired  time.Time // A refresh begun before this does not count.

	own    []*folder // The subfolders that are parts of the model, and of no model nested in it.
	ownDue time.Time

	manifest *Manifest // Guarded by c.mu.
}

// never is later than any time that a listing is due.
var never = time.Unix(1<<40, 0)

func treeOfOne(dir string, l *Listing, whole bool) *tree {
	return &tree{folders: []string{dir}, listings: []*Listing{l}, whole: whole, due: never, ownDue: never}
}

func (t *tree) hasNestedModels() bool { return len(t.own) < len(t.folders)-1 }

// A treeState is what is known of one folder's tree, and of its refreshes.
type treeState struct {
	known   *tree // Nil when a folder of it has changed, so that it must be put together again.
	flight  *treeFlight
	err     error     // Why the last one failed,
	retryAt time.Time // and when the next may begin.
}

// A treeFlight is one refresh of a tree, shared by all who need it.
type treeFlight struct {
	*flight
	large chan struct{} // Closed once it has passed largeTree.
}

// tree gives the tree under root. Only for a read, or for a folder that is no model, may
// it lack folders.
func (c *Catalog) tree(ctx context.Context, root string, purpose Purpose) (*tree, error) {
	top, err := c.listing(ctx, root, fresh)
	if err != nil {
		return nil, err
	}
	shape := top.shaped()
	reading := purpose == ToRead || purpose == ToReadAsNamed
	mayStopHere := reading || purpose == ToDescribe && !shape.hasFiles
	if !shape.hasFolders || mayStopHere && !shape.looksLikeModel {
		return treeOfOne(root, top, !shape.hasFolders), nil
	}
	freshEnough := purpose == ToRead && c.refreshOwnFolders(ctx, root, top)

	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.knownTreeLocked(root, top)
	if t.whole && (freshEnough || time.Now().Before(t.due)) {
		return t, nil
	}
	for range treeTries {
		f := c.folderLocked(root)
		fl := c.refreshTreeLocked(f)
		if fl == nil {
			break
		}
		answered := c.awaitTreeLocked(ctx, f, fl, treeWait{known: t.whole, reading: reading, marked: shape.marked})
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		t = c.knownTreeLocked(root, top)
		counts := !fl.began.Before(t.expired) || time.Now().Before(t.due)
		if !answered || t.whole && counts {
			break
		}
	}
	if t.whole || reading {
		return t, nil
	}
	if err := c.folderLocked(root).tree.err; err != nil {
		return nil, err
	}
	return nil, fmt.Errorf("the folders under %s keep changing; try again when the upload has ended", root)
}

// refreshOwnFolders lists the model's own folders that are due, and any that are new, one by
// one. It reports false if there are so many, or so few others, that the whole tree should be listed.
func (c *Catalog) refreshOwnFolders(ctx context.Context, root string, top *Listing) bool {
	for try := range treeTries {
		dirs, worthIt := c.startOwnFolders(root, top, try == 0)
		if !worthIt || len(dirs) == 0 {
			return worthIt
		}
		for _, dir := range dirs {
			if _, err := c.listing(ctx, dir, fresh); err != nil {
				return false
			}
		}
	}
	return true
}

// startOwnFolders starts the refreshes for refreshOwnFolders, and gives their folders.
func (c *Catalog) startOwnFolders(root string, top *Listing, withDue bool) (dirs []string, worthIt bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.knownTreeLocked(root, top)
	if !t.hasNestedModels() || len(t.missing) > foldersAtOnce {
		return nil, false
	}
	if c.folderLocked(root).isSourceUp() { // A folder with no old listing is waited for to the end.
		dirs = slices.Clone(t.missing)
	}
	if now := time.Now(); withDue && !now.Before(t.ownDue) {
		for _, f := range t.own {
			if !now.Before(f.due) {
				dirs = append(dirs, f.dir)
			}
		}
	}
	if len(dirs) > foldersAtOnce {
		return nil, false
	}
	for _, dir := range dirs {
		c.refreshLocked(dir)
	}
	return dirs, true
}

func (f *folder) isSourceUp() bool { return !f.src.hung && f.err == nil }

// knownTreeLocked gives the listings that are here. top stands in for root's own, if that has gone.
func (c *Catalog) knownTreeLocked(root string, top *Listing) *tree {
	f := c.folderLocked(root)
	if !f.isListed() {
		return assembleLocked(f, top)
	}
	if f.tree.known == nil {
		f.tree.known = assembleLocked(f, f.listingLocked())
	}
	return f.tree.known
}

// assembleLocked puts together the tree under root, whose listing is top.
func assembleLocked(root *folder, top *Listing) *tree {
	t := treeOfOne(root.dir, top, true)
	byDir := map[string]*Listing{root.dir: top}
	has := func(dir, name string) bool { return byDir[dir] != nil && byDir[dir].has(name) }
	now := time.Now()
	for queue := []*folder{root}; len(queue) > 0; queue = queue[1:] {
		parent := queue[0]
		for _, e := range byDir[parent.dir].Entries {
			if !e.Dir || e.Loop {
				continue
			}
			f := parent.children[e.Name]
			if !f.isListed() {
				t.whole = false
				t.missing = append(t.missing, parent.dir+"/"+e.Name)
				continue
			}
			f.used = now
			byDir[f.dir] = f.listingLocked()
			t.addLocked(f, model.Loaded(f.dir, has) == root.dir)
			queue = append(queue, f)
		}
	}
	return t
}

func (t *tree) addLocked(f *folder, own bool) {
	t.folders = append(t.folders, f.dir)
	t.listings = append(t.listings, f.listingLocked())
	if f.due.Before(t.due) {
		t.due = f.due
	}
	if f.expired.After(t.expired) {
		t.expired = f.expired
	}
	if own {
		t.own = append(t.own, f)
	}
	if own && f.due.Before(t.ownDue) {
		t.ownDue = f.due
	}
}

// refreshTreeLocked gives the refresh that is under way, and starts one if there is none. It
// gives nil soon after a failure.
func (c *Catalog) refreshTreeLocked(root *folder) *treeFlight {
	mayBegin := !time.Now().Before(root.tree.retryAt) && c.ctx.Err() == nil
	if root.tree.flight == nil && mayBegin {
		fl := &treeFlight{newFlight(), make(chan struct{})}
		root.tree.flight = fl
		c.running.Go(func() { c.flyTree(root, fl) })
	}
	return root.tree.flight
}

// A treeWait is what decides how long a caller waits for a tree.
type treeWait struct {
	known   bool // There is an old tree to fall back on.
	reading bool
	marked  bool // The root has a layout's markers.
}

// awaitTreeLocked waits for a refresh for as long as the caller should, and reports whether it
// has ended. It releases c.mu meanwhile.
func (c *Catalog) awaitTreeLocked(ctx context.Context, root *folder, fl *treeFlight, wait treeWait) bool {
	mayGoWithout := wait.known || wait.reading && !root.isSourceUp()
	if mayGoWithout && root.src.hung {
		return false
	}
	var failed, large <-chan struct{}
	var late <-chan time.Time
	if mayGoWithout {
		failed = fl.stumbled
		late = time.After(time.Until(fl.began.Add(staleWait)))
	}
	if wait.reading && (wait.known || !wait.marked) {
		large = fl.large
	}

	c.mu.Unlock()
	defer c.mu.Lock()
	for {
		select {
		case <-fl.done:
		case <-failed:
		case <-large:
		case <-ctx.Done():
		case <-late:
			if !wait.reading && isClosed(fl.large) { // It is slow, but not silent.
				continue
			}
		}
		return isClosed(fl.done)
	}
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// flyTree lists the tree under root, and records each subfolder.
func (c *Catalog) flyTree(root *folder, fl *treeFlight) {
	stumble := sync.OnceFunc(func() { close(fl.stumbled) })
	defer stumble()
	defer close(fl.done)
	grown := sync.OnceFunc(func() { close(fl.large) })
	var found *gathering
	err := c.retry(c.ctx, c.opts.Patience, fl.failed(stumble), func(ctx context.Context, alive func()) error {
		found = &gathering{children: map[string][]origin.Entry{"": nil}}
		return c.listTree(ctx, root.src.Source, root.key(), func(e origin.Entry) error {
			alive()
			if found.entries > largeTree {
				grown()
			}
			return found.add(e)
		})
	})
	if errors.Is(err, fs.ErrNotExist) { // The root's own listing will say so.
		err = nil
	}

	var outcomes map[string]outcome
	if err == nil {
		outcomes = found.outcomes(fl.began)
	}

	c.mu.Lock()
	defer c.unlockAndWarn()
	state := &root.tree
	state.flight = nil
	if err == nil {
		state.err = nil
		c.acceptTreeLocked(root, outcomes, fl.began)
		return
	}
	if state.err == nil && c.ctx.Err() == nil {
		const text = "cannot list the folders under a model; the last listings stand, and its files are served"
		c.warnLocked(text, "folder", "/"+root.dir, "cause", err)
	}
	state.err = fmt.Errorf("%w under %s: %w", ErrTreeUnlisted, root.dir, err)
	state.retryAt = time.Now().Add(coolDown)
	if errors.Is(err, errTreeTooLarge) {
		state.retryAt = time.Now().Add(tooLargeFor)
	}
}

// acceptTreeLocked records the subfolders that root's own listing has. One that was not found
// is empty: some servers keep folders that hold no object.
func (c *Catalog) acceptTreeLocked(root *folder, found map[string]outcome, began time.Time) {
	for queue := []*folder{root}; len(queue) > 0; queue = queue[1:] {
		parent := queue[0]
		if !parent.isListed() {
			continue
		}
		for _, e := range parent.listingLocked().Entries {
			if !e.Dir || e.Loop {
				continue
			}
			f := c.childLocked(parent, e.Name)
			got, ok := found[f.dir[len(root.dir):]]
			if !ok {
				got = outcome{began: began, listing: listingOf(nil)}
			}
			c.acceptLocked(f, got)
			f.used = time.Now()
			queue = append(queue, f)
		}
	}
	c.shrinkIfHeavyLocked()
}
