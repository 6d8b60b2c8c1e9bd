package node

import (
	"context"
	"errors"
	"os"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/server/keeper"
)

// backend shows the store to a mount, or to a keeper.
type backend struct {
	store *store.Store
	cache *cache.Cache
	// shared says that the mount can read the cache's memory. A keeper of the first protocol reads only its files.
	shared bool
}

func (b backend) Lookup(ctx context.Context, path string) (fusefs.Attr, error) {
	a, err := b.store.Lookup(ctx, path)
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
	return b.open(ctx, req, false)
}

func (b backend) Reopen(ctx context.Context, req fusefs.OpenRequest) (fusefs.File, error) {
	req.Sealed = false // The kernel has its own descriptor of the file that was.
	return b.open(ctx, req, true)
}

func (b backend) open(ctx context.Context, req fusefs.OpenRequest, again bool) (fusefs.File, error) {
	if req.Own && b.shared {
		view, err := b.store.OpenView(ctx, req.Path, req.Version)
		if err != nil {
			return nil, forMount(err)
		}
		return locatedFile{view}, nil
	}
	by := api.Reader{User: req.By.User, PID: req.By.PID, Process: req.By.Name}
	f, err := b.store.OpenAs(ctx, req.Path, req.Version, store.Opening{Mounted: b.shared, Direct: req.Direct, Again: again, By: &by})
	if err != nil {
		return nil, forMount(err)
	}
	if req.Sealed && !f.Seal() { // Evicted, or changed from outside, since the lookup.
		f.Close()
		return nil, fusefs.ErrStale
	}
	if req.Warm {
		f.Warm()
	}
	if b.shared {
		return locatedFile{f}, nil
	}
	return plainFile{f}, nil
}

func forMount(err error) error {
	if errors.Is(err, store.ErrStale) {
		return fusefs.ErrStale
	}
	return err
}

func (b backend) Space() (total, free int64) {
	usage := b.cache.Usage()
	return usage.Limit, max(0, usage.Free)
}

// A plainFile's bytes are read from its cache file.
type plainFile struct{ *store.File }

func (f plainFile) Await(ctx context.Context, off, n int64) (fusefs.Hold, error) {
	hold, err := f.AwaitLocal(ctx, off, n)
	if err != nil {
		return nil, err
	}
	return hold, nil
}

// A locator is a store's File, or its View.
type locator interface {
	Local() *os.File
	Size() int64
	Sums() (sums *os.File, blockSize int64, err error)
	Locate(ctx context.Context, off, n int64) (*cache.Hold, []cache.Piece, error)
	Close()
}

// A locatedFile's bytes are read from wherever they are.
type locatedFile struct{ locator }

func (f locatedFile) Await(ctx context.Context, off, n int64) (fusefs.Hold, error) {
	hold, pieces, err := f.Locate(ctx, off, n)
	if err != nil {
		return nil, err
	}
	return locatedHold{hold, pieces}, nil
}

type locatedHold struct {
	*cache.Hold
	pieces []cache.Piece
}

// Pieces implements fusefs.Located.
func (h locatedHold) Pieces() []fusefs.Piece {
	pieces := make([]fusefs.Piece, len(h.pieces))
	for i, piece := range h.pieces {
		pieces[i] = fusefs.Piece{Size: piece.Size, Bytes: piece.Bytes}
	}
	return pieces
}

// Places implements keeper.SharedHold.
func (h locatedHold) Places() []keeper.Place {
	places := make([]keeper.Place, len(h.pieces))
	for i, piece := range h.pieces {
		places[i] = keeper.Place{Size: piece.Size, InFile: piece.Bytes == nil, Offset: piece.Offset}
	}
	return places
}
