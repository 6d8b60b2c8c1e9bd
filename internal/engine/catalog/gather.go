package catalog

// How all that lies under a folder is asked of a source.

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

	"stoke.dev/stoke/internal/origin"
)

const (
	maxTreeFolders = 10_000
	maxTreeEntries = 1_000_000
	foldersAtOnce  = 32
)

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

// outcomes gives the listing of each folder that was found.
func (g *gathering) outcomes(began time.Time) map[string]outcome {
	found := make(map[string]outcome, len(g.children))
	for dir, entries := range g.children {
		l, odd := newListing(entries)
		found[dir] = outcome{began: began, listing: l, odd: odd}
	}
	return found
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
		level, err = listLevel(ctx, src, dir, level, add)
		if err != nil {
			return err
		}
	}
	return nil
}

// listLevel lists some folders under dir side by side, and gives their subfolders. Each
// is named by its path from dir and a slash.
func listLevel(ctx context.Context, src origin.Source, dir string, level []string, add func(origin.Entry) error) ([]string, error) {
	var next []string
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
	err := group.Wait()
	return next, err
}
