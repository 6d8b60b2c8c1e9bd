package readin

import (
	"context"
	"errors"
	"io"
	"math"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/enginetest"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/prefetch"
)

const (
	first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"

	block       = enginetest.BlockSize
	shardBlocks = MinSize / block
)

// A rig has the model a/m, of two shards, and a mount whose kernel reads in at once unless it is stuck.
type rig struct {
	*enginetest.Rig
	m     *Manager
	model *revision.Revision

	spare, most            int64
	passthrough, mustCheck bool

	mu     sync.Mutex // Guards the fields below.
	stuck  bool
	open   int
	advice map[string][]int // Blocks, by path.
}

func test(t *testing.T, body func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{Rig: enginetest.New(t, 1<<30), spare: math.MaxInt64, most: math.MaxInt64, passthrough: true, advice: map[string][]int{}}
		tenants := &tenant.Table{}
		room, err := space.Open(space.Options{
			Cache: r.Cache, Revisions: r.Registry, PinsFile: filepath.Join(r.Dir, "pins.json"), Tenants: func() *tenant.Table { return tenants },
			Loading: func(*revision.Revision) bool { return false }, Changed: func() {}, Background: r.Background, Log: r.Log,
		})
		r.Check(err)
		r.FamilyChanged = room.Follow
		objects := object.NewTable(object.Options{
			Cache: r.Cache, Queue: r.Queue, Sources: r.Catalog, Arrived: func(*revision.Revision, int64, bool) {},
			FromPeer: func(context.Context, revision.File, prefetch.Request) io.ReadCloser { return nil },
			Fill: func(f revision.File, blob *cache.Blob, lo, hi int, class prefetch.Class) (*cache.Writer, error) {
				r.m.Fetching(f, class != prefetch.Mirror)
				time.Sleep(time.Millisecond) // The source's first byte.
				return blob.Fill(lo, hi, false)
			},
		})
		r.m = New(Options{
			Cache: r.Cache, Objects: objects, Space: room, Prefetch: true, Background: r.Background, Log: r.Log,
			MustCheck: func(*object.Handle) bool { return r.mustCheck }, Spare: func() (int64, int64) { return r.spare, r.most },
		})
		r.m.SetMount(Mount{Open: r.openPages, Passthrough: func() bool { return r.passthrough }})
		r.model = r.Upload("a/m", enginetest.Sizes{first: MinSize, second: MinSize})
		body(t, r)

		time.Sleep(2 * betweenFiles)
		synctest.Wait()
		if r.open != 0 || len(r.m.loads) != 0 || objects.Len() != 0 || room.Activity(r.model).Quiet {
			t.Errorf("%d views, %d loads and %d objects are left", r.open, len(r.m.loads), objects.Len())
		}
	})
}

type fakePages struct {
	*rig
	path string
}

func (r *rig) openPages(_ context.Context, path string, _ model.File) (Pages, error) {
	r.locked(func() { r.open++ })
	return fakePages{r, path}, nil
}

func (r *rig) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (p fakePages) Has(off, _ int64) (has bool) {
	p.locked(func() { has = !p.stuck && slices.Contains(p.advice[p.path], int(off/block)) })
	return has
}

func (p fakePages) ReadIn(off, _ int64) {
	p.locked(func() { p.advice[p.path] = append(p.advice[p.path], int(off/block)) })
}

func (fakePages) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }
func (fakePages) Pin(int64, int64) func()           { return nil }
func (fakePages) Drop() error                       { return nil }
func (p fakePages) Close()                          { p.locked(func() { p.open-- }) }

func (r *rig) reader(root string) *Reader {
	return r.m.Open(r.File(r.model, first), root+first, false)
}

// fetch brings blocks [lo, hi) of a shard.
func (r *rig) fetch(name string, lo, hi int64, class prefetch.Class) {
	r.T.Helper()
	synctest.Wait()
	h, err := r.m.Objects.Open(r.File(r.model, name))
	r.Check(err)
	defer h.Close()
	r.Check(h.Want(lo*block, (hi-lo)*block, class).Wait(r.T.Context()))
	synctest.Wait()
}

func (r *rig) mustHaveReadIn(path string, blocks int) {
	r.T.Helper()
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	if got := r.advice[path]; len(got) != blocks || len(slices.Compact(slices.Sorted(slices.Values(got)))) != blocks {
		r.T.Errorf("of %s, blocks %v were read in; want %d, once each", path, got, blocks)
	}
}

func TestEachBlockOfALoadIsReadInUnderItsReadersName(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		exact := "a/m@" + r.model.Revision + "/"
		reader := r.reader(exact)
		defer reader.Close()
		r.fetch(first, 0, 2, prefetch.Blocked)
		r.mustHaveReadIn(exact+first, 0) // So far it is only a header.

		reader.Loading(false)
		r.fetch(first, 0, shardBlocks, prefetch.Rest)
		r.fetch(second, 0, shardBlocks, prefetch.Rest)
		r.mustHaveReadIn(exact+first, shardBlocks-2)
		r.mustHaveReadIn(exact+second, shardBlocks)
		if r.open != 0 {
			t.Errorf("%d views of whole files are open", r.open)
		}
	})
}

func TestWhatIsNotBeingLoadedIsNotReadIn(t *testing.T) {
	cases := map[string]func(r *rig, reader *Reader) prefetch.Class{
		"a pull": func(_ *rig, reader *Reader) prefetch.Class { reader.Loading(false); return prefetch.Mirror },
		"a direct reader": func(_ *rig, reader *Reader) prefetch.Class {
			reader.direct = true
			reader.Loading(true)
			return prefetch.Rest
		},
		"a window": func(r *rig, reader *Reader) prefetch.Class {
			r.model.SetWindowed(true)
			reader.Loading(true)
			return prefetch.Ahead
		},
		"a file that awaits its check": func(r *rig, reader *Reader) prefetch.Class {
			r.mustCheck = true
			reader.Loading(true)
			return prefetch.Rest
		},
	}
	for name, prepare := range cases {
		t.Run(name, func(t *testing.T) {
			test(t, func(_ *testing.T, r *rig) {
				reader := r.reader("a/m/")
				defer reader.Close()
				r.fetch(second, 0, shardBlocks, prepare(r, reader))
				r.mustHaveReadIn("a/m/"+second, 0)
			})
		})
	}
}

func TestALoadOutlastsAGapBetweenFilesButNotItsLoader(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		_, prefetching := r.m.Space.Begin(t.Context(), r.model, space.Fetching)
		defer prefetching.End()
		reader := r.reader("a/m/")
		reader.Loading(false)
		reader.Close()
		time.Sleep(betweenFiles / 2)
		r.fetch(second, 0, 10, prefetch.Rest)
		time.Sleep(betweenFiles)
		r.fetch(second, 10, 20, prefetch.Rest)
		r.mustHaveReadIn("a/m/"+second, 10)
	})
}

func TestTheDiskIsSweptOnlyForReadsThroughTheDaemon(t *testing.T) {
	for _, passthrough := range []bool{true, false} {
		test(t, func(_ *testing.T, r *rig) {
			r.passthrough = passthrough
			r.fetch(first, 0, shardBlocks, prefetch.Mirror)
			r.fetch(second, 0, shardBlocks, prefetch.Mirror)
			reader := r.reader("a/m/")
			defer reader.Close()
			reader.Loading(false)
			r.mustHaveReadIn("a/m/"+first, 0)

			reader.Loading(true)
			time.Sleep(time.Second)
			r.mustHaveReadIn("a/m/"+first, shardBlocks)
			r.mustHaveReadIn("a/m/"+second, map[bool]int{true: 0, false: shardBlocks}[passthrough])
		})
	}
}

func TestReadingInKeepsWithinMemory(t *testing.T) {
	test(t, func(_ *testing.T, r *rig) {
		r.spare, r.most = 10*block, 25*block
		reader := r.reader("a/m/")
		defer reader.Close()
		reader.Loading(false)
		for round, want := range []int{10, 20, 25, 25} {
			r.fetch(first, int64(round)*15, int64(round+1)*15, prefetch.Rest)
			r.mustHaveReadIn("a/m/"+first, want)
			reader.Waited() // The loader has caught up.
		}
	})
}

func TestBlocksThatNeverShowUpSlowTheReadingInAndDoNotEndIt(t *testing.T) {
	test(t, func(_ *testing.T, r *rig) {
		r.stuck = true
		reader := r.reader("a/m/")
		defer reader.Close()
		reader.Loading(false)
		r.fetch(first, 0, shardBlocks, prefetch.Rest)
		r.mustHaveReadIn("a/m/"+first, mostUnderWay)
		time.Sleep(shardBlocks * pollEvery)
		r.mustHaveReadIn("a/m/"+first, shardBlocks)
	})
}

func TestViewsGiveWayWhenTheirModelsRoomIsNeeded(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		reader := r.reader("a/m/")
		defer reader.Close()
		reader.Loading(false)
		r.fetch(first, 0, 5, prefetch.Rest)
		r.m.Space.StopQuietWork(r.model, errors.New("evicted"))
		synctest.Wait()
		if r.open != 0 {
			t.Errorf("%d views are open", r.open)
		}
		r.fetch(first, 5, 10, prefetch.Rest)
		r.mustHaveReadIn("a/m/"+first, 10)
	})
}
