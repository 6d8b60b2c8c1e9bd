// Package hfcache adds to the mount a hidden folder in the layout of a Hugging Face cache, so
// that a loader which is given a Hub's id reads the mount, and downloads nothing.
//
//	.hf-cache/models--ORG--NAME/
//		refs/main                the commit that the Hub API answers too
//		snapshots/COMMIT/FILE    a hard link to that revision of the file
//		.no_exist/COMMIT/FILE    an empty file, for any name that the revision lacks
//		blobs/                   empty, but some clients make it before they look for a file
//	.hf-cache/.locks/models--ORG--NAME/    empty, for the same reason
//
// The one at the top has every model. Each MODEL@REVISION has one too, with only itself, and
// that is what a volume shows.
//
// The links are hard because a symbolic one could not be both strict and shared. To the plain
// path, it would follow the model to its next revision. To MODEL@REVISION, it would lead to
// other inodes than the plain path's, with pages of their own.
//
// Nothing is kept here: each answer comes from the store.
package hfcache

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/server/hubserver"
)

const cacheFolder = ".hf-cache"

// A Backend is a mount's, or a keeper's.
type Backend interface {
	fusefs.Backend
	Reopen(ctx context.Context, req fusefs.OpenRequest) (fusefs.File, error)
}

// withCaches answers for the paths in a cache, and leaves all others to its Backend.
type withCaches struct {
	Backend
	repos    hubserver.Repos
	log      *slog.Logger
	warnings rate.Sometimes
}

// New adds the caches to a Backend.
func New(models Backend, repos hubserver.Repos, log *slog.Logger) Backend {
	return &withCaches{Backend: models, repos: repos, log: log, warnings: rate.Sometimes{Interval: time.Second}}
}

// A location is a path in a cache.
type location struct {
	only  *store.Snapshot // The revision that the cache is in, or nil for the one at the top.
	parts []string        // Of the path below the cache's folder.
}

// locate gives nil for a path that is in no cache.
func (c *withCaches) locate(ctx context.Context, p string) (*location, error) {
	if !strings.Contains(p, cacheFolder) {
		return nil, nil
	}
	parts := strings.Split(p, "/")
	at := slices.Index(parts, cacheFolder)
	if at < 0 {
		return nil, nil
	}
	if at == 0 {
		return &location{parts: parts[1:]}, nil
	}
	if _, revision := model.CutRevision(parts[at-1]); revision == "" {
		return nil, nil
	}
	only, err := c.repos.Store.Snapshot(ctx, path.Join(parts[:at]...))
	if _, isAbsent := errors.AsType[*refusal.Error](err); isAbsent {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	if has(only, cacheFolder) { // The model's own comes first.
		return nil, nil
	}
	return &location{&only, parts[at+1:]}, nil
}

// Lookup implements fusefs.Backend.
func (c *withCaches) Lookup(ctx context.Context, p string) (fusefs.Attr, error) {
	at, err := c.locate(ctx, p)
	if err != nil {
		return fusefs.Attr{}, err
	}
	if at == nil {
		return c.Backend.Lookup(ctx, p)
	}
	found, err := c.find(ctx, at)
	found.Name = path.Base(p)
	return found.Attr, err
}

// List implements fusefs.Backend.
func (c *withCaches) List(ctx context.Context, dir string) ([]fusefs.Attr, error) {
	at, err := c.locate(ctx, dir)
	if err != nil {
		return nil, err
	}
	if at == nil {
		list, err := c.Backend.List(ctx, dir)
		isHidden := func(a fusefs.Attr) bool { return dir == "" && a.Name == cacheFolder }
		return slices.DeleteFunc(list, isHidden), err
	}
	found, err := c.find(ctx, at)
	if err != nil || found.list == nil {
		return nil, err
	}
	return found.list()
}

// Open implements fusefs.Backend.
func (c *withCaches) Open(ctx context.Context, req fusefs.OpenRequest) (fusefs.File, error) {
	return c.open(ctx, req, c.Backend.Open)
}

// Reopen implements Backend.
func (c *withCaches) Reopen(ctx context.Context, req fusefs.OpenRequest) (fusefs.File, error) {
	return c.open(ctx, req, c.Backend.Reopen)
}

type opener func(context.Context, fusefs.OpenRequest) (fusefs.File, error)

func (c *withCaches) open(ctx context.Context, req fusefs.OpenRequest, next opener) (fusefs.File, error) {
	at, err := c.locate(ctx, req.Path)
	if err != nil {
		return nil, err
	}
	if at == nil {
		return next(ctx, req)
	}
	isInSnapshot := len(at.parts) > 1 && at.parts[1] == snapshotsFolder
	if !isInSnapshot {
		return openText(req.Version)
	}

	// Only a keeper that knows no links opens one by its own name.
	found, err := c.find(ctx, at)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fusefs.ErrStale
	}
	if err != nil {
		return nil, err
	}
	req.Path = found.SameAs
	return next(ctx, req)
}
