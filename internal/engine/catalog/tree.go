package catalog

// A tree is kept as the listings of its folders, which lookups share. When any of those
// is missing or due, one call to the source refreshes them all.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

const (
	maxTreeFolders = 10_000
	maxTreeEntries = 1_000_000
	// largeTree is the number of entries past which a tree is slow to list: two pages of S3's.
	largeTree = 2000
	// tooLargeFor is how long a tree that is past the limits is not listed again.
	tooLargeFor   = 10 * time.Minute
	foldersAtOnce = 32
)

// A tree is the listings of a folder and of those under it, each after its parent.
type tree struct {
	folders  []string
	listings []*Listing
	whole    bool      // No folder is missing.
	due      bool      // Some subfolder's listing is past its TTL.
	expired  time.Time // A refresh begun before this does not count.
}

// A treeState is what is known of the refreshes of one folder's tree.
type treeState struct {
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
func (c *Catalog) tree(ctx context.Context, root string, purpose Purpose) (tree, error) {
	top, err := c.listing(ctx, root, fresh)
	if err != nil {
		return tree{}, err
	}
	files, subfolders := top.split()
	reading := purpose == ToRead || purpose == ToReadAsNamed
	mayStopHere := reading || purpose == ToDescribe && len(files) == 0
	if len(subfolders) == 0 || mayStopHere && !model.LooksLikeModel(files, subfolders) {
		return tree{folders: []string{root}, listings: []*Listing{top}, whole: len(subfolders) == 0}, nil
	}
	marked := model.IsMarked(files, subfolders)

	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.knownTree(root, top)
	for try := 0; try < 3 && (t.due || !t.whole); try++ {
		fl := c.refreshTree(root)
		if fl == nil {
			break
		}
		answered := c.awaitTree(ctx, root, fl, t.whole, reading, marked)
		if ctx.Err() != nil {
			return tree{}, context.Cause(ctx)
		}
		if newer := c.folder(root).listing; newer != nil {
			top = newer
		}
		t = c.knownTree(root, top)
		if !answered || t.whole && !fl.began.Before(t.expired) {
			break
		}
	}
	if t.whole || reading {
		return t, nil
	}
	if err := c.folder(root).tree.err; err != nil {
		return tree{}, err
	}
	return tree{}, fmt.Errorf("the folders under %s keep changing; try again when the upload has ended", root)
}

// knownTree puts together the listings that are here. c.mu is held.
func (c *Catalog) knownTree(root string, top *Listing) tree {
	t := tree{folders: []string{root}, listings: []*Listing{top}, whole: true}
	now := time.Now()
	for i := 0; i < len(t.folders); i++ {
		for _, e := range t.listings[i].Entries {
			if !e.Dir || e.Loop {
				continue
			}
			dir := t.folders[i] + "/" + e.Name
			f := c.folders[dir]
			if f == nil || f.listing == nil {
				t.whole = false
				continue
			}
			f.used = now
			t.folders = append(t.folders, dir)
			t.listings = append(t.listings, f.listing)
			t.due = t.due || !now.Before(f.due)
			if f.expired.After(t.expired) {
				t.expired = f.expired
			}
		}
	}
	return t
}

// refreshTree gives the refresh that is under way, and starts one if there is none. It
// gives nil soon after a failure. c.mu is held.
func (c *Catalog) refreshTree(root string) *treeFlight {
	state := &c.folder(root).tree
	if state.flight == nil && !time.Now().Before(state.retryAt) && c.ctx.Err() == nil {
		fl := &treeFlight{newFlight(), make(chan struct{})}
		state.flight = fl
		c.running.Go(func() { c.flyTree(root, state, fl) })
	}
	return state.flight
}

// awaitTree waits for a refresh for as long as the caller should, and reports whether it
// has ended. known says that there is an old tree to fall back on. c.mu is held, and is
// released meanwhile.
func (c *Catalog) awaitTree(ctx context.Context, root string, fl *treeFlight, known, reading, marked bool) bool {
	src, _ := c.Locate(root)
	sourceIsUp := !c.hung[src] && c.folder(root).err == nil
	mayGoWithout := known || reading && !sourceIsUp
	if mayGoWithout && c.hung[src] {
		return false
	}
	var failed, large <-chan struct{}
	var late <-chan time.Time
	if mayGoWithout {
		failed = fl.stumbled
		late = time.After(time.Until(fl.began.Add(staleWait)))
	}
	if reading && (known || !marked) {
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
			if !reading && isClosed(fl.large) { // It is slow, but not silent.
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
func (c *Catalog) flyTree(root string, state *treeState, fl *treeFlight) {
	src, key := c.Locate(root)
	stumble := sync.OnceFunc(func() { close(fl.stumbled) })
	grown := sync.OnceFunc(func() { close(fl.large) })
	var found *gathering
	err := c.retry(c.ctx, c.opts.Patience, fl.failed(stumble), func(ctx context.Context, alive func()) error {
		found = &gathering{children: map[string][]origin.Entry{"": nil}}
		return c.listTree(ctx, src, key, func(e origin.Entry) error {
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

	c.mu.Lock()
	defer c.mu.Unlock()
	defer stumble()
	defer close(fl.done)
	state.flight = nil
	if err == nil {
		state.err = nil
		c.acceptTree(root, found, fl.began)
		return
	}
	if state.err == nil && c.ctx.Err() == nil {
		c.opts.Log.Warn("cannot list the folders under a model; the last listings stand, and its files are served", "folder", "/"+root, "cause", err)
	}
	state.err = fmt.Errorf("%w under %s: %w", ErrTreeUnlisted, root, err)
	state.retryAt = time.Now().Add(coolDown)
	if errors.Is(err, errTreeTooLarge) {
		state.retryAt = time.Now().Add(tooLargeFor)
	}
}

// acceptTree records the subfolders that root's own listing has. One that was not found
// is empty: some servers keep folders that hold no object. c.mu is held.
func (c *Catalog) acceptTree(root string, found *gathering, began time.Time) {
	for queue := []string{root}; len(queue) > 0; queue = queue[1:] {
		parent := c.folder(queue[0]).listing
		if parent == nil {
			continue
		}
		for _, e := range parent.Entries {
			if e.Dir && !e.Loop {
				dir := queue[0] + "/" + e.Name
				l, odd := newListing(found.children[dir[len(root):]])
				c.accept(dir, l, odd, began)
				c.folder(dir).used = time.Now()
				queue = append(queue, dir)
			}
		}
	}
	c.shrink()
}

// ErrTreeUnlisted marks the failure to list a model's subfolders.
var ErrTreeUnlisted = errors.New("cannot list the folders")

var errTreeTooLarge = &origin.Error{Final: true, Cause: fmt.Sprintf(
	"there are over %d folders or %d files; name one of the models inside it, or move the rest elsewhere", maxTreeFolders, maxTreeEntries)}

// A gathering sorts the entries of a tree into folders.
type gathering struct {
	children map[string][]origin.Entry // By the folder's path in the tree, after a slash.
	entries  int
}

func (g *gathering) add(e origin.Entry) error {
	g.entries++
	names := strings.Split(e.Name, "/")
	if !e.Dir {
		e.Name = names[len(names)-1]
		names = names[:len(names)-1]
	}
	dir := ""
	for _, name := range names {
		parent := dir
		dir += "/" + name
		if _, seen := g.children[dir]; !seen {
			g.children[dir] = nil
			g.children[parent] = append(g.children[parent], origin.Entry{Name: name, Dir: true, Loop: e.Loop})
		}
	}
	if !e.Dir {
		g.children[dir] = append(g.children[dir], e)
	}
	if len(g.children) > maxTreeFolders || g.entries > maxTreeEntries {
		return errTreeTooLarge
	}
	return nil
}

// listTree calls add, one call at a time, for all that lies under dir, named by its path from there.
func (c *Catalog) listTree(ctx context.Context, src origin.Source, dir string, add func(origin.Entry) error) error {
	if lister, ok := src.(origin.TreeLister); ok {
		for e, err := range c.raced(ctx, lister.ListTree, dir) {
			if err == nil {
				err = add(e)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	for level := []string{""}; len(level) > 0; {
		var err error
		if level, err = listLevel(ctx, src, dir, level, add); err != nil {
			return err
		}
	}
	return nil
}

// listLevel lists some folders under dir side by side, and gives their subfolders. Each
// is named by its path from dir and a slash.
func listLevel(ctx context.Context, src origin.Source, dir string, level []string, add func(origin.Entry) error) (next []string, err error) {
	var mu sync.Mutex // Guards next, and calls of add.
	found := func(e origin.Entry) error {
		mu.Lock()
		defer mu.Unlock()
		if e.Dir && !e.Loop {
			next = append(next, e.Name+"/")
		}
		return add(e)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(foldersAtOnce)
	for _, prefix := range level {
		group.Go(func() error {
			for e, err := range src.List(ctx, strings.TrimSuffix(dir+"/"+prefix, "/")) {
				if errors.Is(err, fs.ErrNotExist) { // It was deleted since its parent was listed.
					return nil
				}
				if origin.IsPermanent(err) && path.Base(prefix) == "lost+found" { // Only root may look there.
					return nil
				}
				if err == nil {
					e.Name = prefix + e.Name
					err = found(e)
				}
				if err != nil {
					return err
				}
			}
			return context.Cause(ctx)
		})
	}
	err = group.Wait()
	return next, err
}
