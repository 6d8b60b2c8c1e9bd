package object

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/enginetest"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

const file = "model.safetensors"

type rig struct {
	*enginetest.Rig
	table *Table
}

func test(t *testing.T, body func(*testing.T, rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := rig{Rig: enginetest.New(t, 1<<30)}
		r.table = NewTable(Options{
			Cache: r.Cache, Queue: r.Queue, Sources: r.Catalog, Arrived: func(*revision.Revision, int64, bool) {},
			FromPeer: func(context.Context, revision.File, prefetch.Request) io.ReadCloser { return nil },
			Fill: func(_ revision.File, blob *cache.Blob, lo, hi int, _ prefetch.Class) (*cache.Writer, error) {
				return blob.Fill(lo, hi, false)
			},
		})
		body(t, r)
	})
}

func (r rig) upload(name string) revision.File {
	return r.File(r.Upload(name, enginetest.Sizes{file: 100}), file)
}

func (r rig) open(f revision.File) *Handle {
	h, err := r.table.Open(f)
	r.Check(err)
	return h
}

func await(ctx context.Context, h *Handle) error {
	hold, err := h.Await(ctx, 0, h.File.Size, nil)
	if err == nil {
		hold.Release()
	}
	return err
}

func TestUsersShareOneFetchAndTheLastClosesTheBlob(t *testing.T) {
	test(t, func(t *testing.T, r rig) {
		f := r.upload("a/m")
		first, second := r.open(f), r.open(f)
		first.Want(0, f.Size, prefetch.Rest)
		r.Check(await(t.Context(), second))
		first.Close()
		second.Close()
		synctest.Wait()
		if reads, _ := r.A.Asked("m/" + file); reads != 1 || r.table.Len() > 0 || r.Cache.Info(f.ID).Open {
			t.Errorf("%d reads; %d objects are left, and the blob is %+v", reads, r.table.Len(), r.Cache.Info(f.ID))
		}
	})
}

func TestWantsEndWithTheirHandle(t *testing.T) {
	test(t, func(t *testing.T, r rig) {
		f := r.upload("a/m")
		r.A.Silence()
		h := r.open(f)
		want := h.Want(0, f.Size, prefetch.Mirror)
		h.Close()
		began := time.Now()
		if err := want.Wait(t.Context()); !errors.Is(err, context.Canceled) || time.Since(began) > 0 {
			t.Errorf("the want ended after %v, with %v", time.Since(began), err)
		}
		time.Sleep(2 * time.Minute)
		if r.table.Len() > 0 {
			t.Error("the object outlived its last fetch")
		}
	})
}

func TestASharedBlobIsFetchedThroughAUserWhoStillHasIt(t *testing.T) {
	test(t, func(t *testing.T, r rig) {
		live, gone := r.upload("a/live"), r.upload("a/gone")
		gone.ID = live.ID // As two repos of a Hub share a SHA-256.
		r.A.Put("gone/"+file, nil)

		alone := r.open(gone)
		if err := await(t.Context(), alone); !errors.Is(err, origin.ErrChanged) {
			t.Errorf("with no other user, got %v", err)
		}
		alone.Close()

		reader := r.open(live)
		defer reader.Close()
		defer r.open(gone).Close()
		r.Check(await(t.Context(), reader))
	})
}
