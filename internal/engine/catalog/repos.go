package catalog

// On a Hub a repo is one model and one listing, with its folders inside that. So no
// manifest can mix two commits.

import (
	"cmp"
	"context"
	"io/fs"
	"maps"
	"path"
	"strings"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

const maxMissingRepos = 4096

// repo gives the repo that p lies in, which is "" above the repos of a Hub.
func (c *Catalog) repo(p string) (root string, onHub bool) {
	src, key := c.Locate(p)
	hub, onHub := src.(origin.Hub)
	if onHub && hub.Repo(key) != "" {
		root = strings.TrimSuffix(p, key) + hub.Repo(key)
	}
	return root, onHub
}

// hubListing gives any folder of a Hub. Those above the repos show the ones seen here.
func (c *Catalog) hubListing(ctx context.Context, root, dir string) (*Listing, error) {
	if root != "" {
		l, err := c.listing(ctx, root, fresh)
		if err != nil {
			return nil, err
		} else if l = l.below(dir[len(root):]); l == nil {
			return nil, notFound(dir)
		}
		return l, nil
	}
	src, key := c.Locate(dir)
	for _, err := range src.List(ctx, key) { // It only checks the name.
		return nil, err
	}
	var seen []origin.Entry
	c.mu.Lock()
	defer c.mu.Unlock()
	for p, f := range c.folders {
		if rest, ok := strings.CutPrefix(p, strings.TrimPrefix(dir+"/", "/")); ok && f.listing != nil {
			name, _, _ := strings.Cut(rest, "/")
			seen = append(seen, origin.Entry{Name: name, Dir: true})
		}
	}
	l, _ := newListing(seen)
	return l, nil
}

// below gives a folder inside a repo's listing, or nil.
func (l *Listing) below(dir string) *Listing {
	for name := range strings.FieldsFuncSeq(dir, func(r rune) bool { return r == '/' }) {
		e, _ := l.Find(name)
		if !e.Dir {
			return nil
		}
		l = &Listing{e.Inside}
	}
	return l
}

func (c *Catalog) hubLookup(ctx context.Context, root, p string) (origin.Entry, error) {
	if root == "" || root == p {
		_, err := c.hubListing(ctx, root, p)
		return origin.Entry{Name: path.Base(p), Dir: true}, err
	}
	l, err := c.hubListing(ctx, root, model.Parent(p))
	if err != nil {
		return origin.Entry{}, err
	} else if e, ok := l.Find(path.Base(p)); ok {
		return e, nil
	}
	return origin.Entry{}, fs.ErrNotExist
}

func (c *Catalog) hubModel(ctx context.Context, root, p string) (*Manifest, string, error) {
	src, _ := c.Locate(p)
	if _, err := c.hubLookup(ctx, root, p); err != nil {
		return nil, "", err
	} else if root == "" {
		return &Manifest{Name: p, Revision: model.Revision(nil), Source: src.ID(), Dir: p}, "", nil
	}
	l, err := c.listing(ctx, root, anyAge)
	if err != nil {
		return nil, "", err
	}
	return c.manifestOf(src, tree{folders: []string{root}, listings: []*Listing{l}, whole: true}), strings.TrimPrefix(p[len(root):], "/"), nil
}

// refused keeps a Hub's final answer for a TTL, so that failed lookups cost no requests.
// A repo that was listed before stays: "missing" may only mean that the token has expired.
func (c *Catalog) refused(f *folder) {
	now := time.Now()
	f.due = now.Add(cmp.Or(min(c.opts.TTL, time.Minute), coolDown))
	if len(c.folders) > maxMissingRepos {
		maps.DeleteFunc(c.folders, func(_ string, f *folder) bool { return f.listing == nil && f.flight == nil && now.After(f.due) })
	}
}
