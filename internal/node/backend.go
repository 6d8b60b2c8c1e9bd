package node

import (
	"context"
	"errors"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/engine/store"
)

// backend shows the store to a mount, or to a keeper.
type backend struct {
	store       *store.Store
	cache       *cache.Cache
	passthrough func() bool
}

func (b backend) Lookup(ctx context.Context, path string) (fusefs.Attr, error) {
	a, err := b.store.Lookup(ctx, path)
	if err == nil && b.passthrough() && b.store.Linger(ctx, a) {
		a, err = b.store.Lookup(ctx, path)
	}
	attr := fusefs.Attr{Name: a.Name, Dir: a.Dir, Size: a.Size, Version: a.Version, Whole: a.Whole, Epoch: a.Epoch}
	if a.ModTime > 0 {
		attr.ModTime = time.Unix(a.ModTime, 0)
	}
	return attr, err
}

func (b backend) List(ctx context.Context, dir string) ([]fusefs.Attr, error) {
	entries, err := b.store.List(ctx, dir)
	list := make([]fusefs.Attr, len(entries))
	for i, e := range entries {
		list[i] = fusefs.Attr{Name: e.Name, Dir: e.Dir}
	}
	return list, err
}

func (b backend) Open(ctx context.Context, req fusefs.OpenRequest) (fusefs.File, error) {
	f, err := b.store.Open(ctx, req.Path, req.Version)
	if err == nil && req.Sealed && !f.Seal() { // Evicted, or changed from outside, since the lookup.
		f.Close()
		err = store.ErrStale
	} else if err == nil && req.Warm {
		f.Warm()
	}
	return opened(f, err)
}

func (b backend) Reopen(ctx context.Context, path, version string) (fusefs.File, error) {
	return opened(b.store.Reopen(ctx, path, version))
}

func opened(f *store.File, err error) (fusefs.File, error) {
	if errors.Is(err, store.ErrStale) {
		return nil, fusefs.ErrStale
	}
	if err != nil {
		return nil, err
	}
	return openFile{f}, nil
}

func (b backend) Space() (total, free int64) {
	usage := b.cache.Usage()
	return usage.Limit, max(0, usage.Free)
}

type openFile struct{ *store.File }

func (f openFile) Await(ctx context.Context, off, n int64) (fusefs.Hold, error) {
	return f.File.Await(ctx, off, n)
}
