package space

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/enginetest"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/units"
	"stoke.dev/stoke/prefetch"
)

const (
	mib = 1 << 20
	// tenMiB is a cache with room for ten MiB of models, and not for eleven.
	tenMiB = 10*mib + 900<<10
)

type rig struct {
	*enginetest.Rig
	m       *Manager
	tenants atomic.Pointer[tenant.Table]
	loading atomic.Pointer[revision.Revision]
	looks   atomic.Int64 // At candidates for eviction.
}

func test(t *testing.T, cacheBytes int64, body func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{Rig: enginetest.New(t, cacheBytes)}
		r.tenants.Store(&tenant.Table{})
		r.openManager()
		body(t, r)
	})
}

func (r *rig) openManager() {
	var err error
	r.m, err = Open(Options{
		Cache: r.Cache, Revisions: r.Registry, PinsFile: filepath.Join(r.Dir, "pins.json"), Tenants: r.tenants.Load,
		Changed: func() {}, Background: r.Background, Log: r.Log,
		Loading: func(rev *revision.Revision) bool {
			r.looks.Add(1)
			return r.loading.Load() == rev
		},
	})
	r.Check(err)
	r.FamilyChanged = r.m.Follow
}

// setQuota gives the models of source a to a tenant.
func (r *rig) setQuota(bytes int64) {
	team := &tenant.Tenant{Name: "team", Prefixes: []string{"a"}, CacheQuota: units.Share{Bytes: bytes}}
	r.tenants.Store(&tenant.Table{Tenants: []*tenant.Tenant{team}})
}

func (r *rig) upload(name string, mebibytes int) *revision.Revision {
	return r.Upload(name, enginetest.Sizes{"model.safetensors": mebibytes * mib})
}

// write fills blocks [lo, hi) of a file, one at a time, as a fetch would.
func (r *rig) write(f revision.File, lo, hi int, class prefetch.Class) error {
	blob, err := r.Cache.Blob(f.ID, f.Size)
	r.Check(err)
	defer blob.Close()
	for i := lo; i < hi; i++ {
		w, err := r.m.Fill(Range{File: f, Blob: blob, Lo: i, Hi: i + 1, Class: class})
		if err != nil {
			return err
		}
		_, n := w.Remaining()
		_, err = w.Write(make([]byte, n))
		w.Close()
		r.Check(err)
	}
	return nil
}

func blocksOf(f revision.File) int {
	return int((f.Size + enginetest.BlockSize - 1) / enginetest.BlockSize)
}

// pull brings all of a revision, a moment after the one before.
func (r *rig) pull(rev *revision.Revision) error {
	time.Sleep(time.Millisecond)
	defer synctest.Wait()
	_, use := r.m.Begin(r.T.Context(), rev, Fetching)
	defer use.End()
	if err := use.Promise(rev.Files, UntilEnd); err != nil {
		return err
	}
	rev.Touch()
	for f := range rev.All() {
		if err := r.write(f, 0, blocksOf(f), prefetch.Mirror); err != nil {
			return err
		}
	}
	return nil
}

func (r *rig) cached(name string, mebibytes int) *revision.Revision {
	r.T.Helper()
	rev := r.upload(name, mebibytes)
	r.Check(r.pull(rev))
	return rev
}

func (r *rig) pin(rev *revision.Revision) error {
	return r.m.AddPin(rev, rev.Files, Pin{Model: rev.Name})
}

func (r *rig) expectCached(want string) {
	r.T.Helper()
	var names []string
	for _, rev := range r.Registry.Under("") {
		if r.m.HoldsBytes(rev) {
			names = append(names, rev.Name)
		}
	}
	if got := strings.Join(names, " "); got != want {
		r.T.Errorf("the cache has %q; want %q", got, want)
	}
}

func TestTheColdestIdleModelsMakeRoom(t *testing.T) {
	test(t, tenMiB, func(_ *testing.T, r *rig) {
		r.Check(r.pin(r.cached("a/0-pinned", 2)))
		open := r.m.OpenFile(r.cached("a/1-open", 2))
		defer open.End()
		r.loading.Store(r.cached("a/2-loading", 2))
		r.cached("a/3-cold", 2)
		r.cached("a/4-warm", 2)

		r.cached("a/5-new", 2)
		r.expectCached("a/0-pinned a/1-open a/2-loading a/4-warm a/5-new")
		r.cached("a/6-new", 4)
		r.expectCached("a/0-pinned a/1-open a/2-loading a/6-new")
	})
}

func TestARefusalEvictsNothing(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		r.Check(r.pin(r.upload("a/pinned", 6))) // Its room is kept, though none of it is here.
		r.cached("a/idle", 3)
		if err := r.pull(r.upload("a/large", 5)); !refusal.Is(err, refusal.NoSpace) {
			t.Errorf("the pull gave %v", err)
		}
		if err := r.pin(r.upload("a/large", 5)); !refusal.Is(err, refusal.NoSpace) || len(r.m.Pins()) != 1 {
			t.Errorf("the pin gave %v", err)
		}
		r.expectCached("a/idle")
		r.cached("a/fits", 4)
	})
}

func TestAQuotaIsACapAndAGuarantee(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		r.setQuota(4 * mib)
		r.cached("b/other", 2)
		r.cached("a/1", 2)
		r.cached("a/2", 2)
		r.cached("a/3", 2)
		r.expectCached("a/2 a/3 b/other")
		if err := r.pull(r.upload("a/large", 5)); !refusal.Is(err, refusal.NoSpace) {
			t.Errorf("a model larger than the quota gave %v", err)
		}

		r.cached("b/x", 3)
		r.cached("b/y", 6)
		r.expectCached("a/2 a/3 b/y")
		r.setQuota(3 * mib)
		r.m.Shrink()
		r.expectCached("a/3 b/y")
	})
}

func TestOnlyABlockedReaderMayOverdraw(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		r.Check(r.pin(r.cached("a/pinned", 10)))
		f := r.File(r.upload("a/read", 4), "model.safetensors")
		defer r.m.OpenFile(f.Revision).End()
		blob, err := r.Cache.Blob(f.ID, f.Size)
		r.Check(err)
		defer blob.Close()
		for _, class := range []prefetch.Class{prefetch.Mirror, prefetch.Ahead, prefetch.Blocked} {
			w, err := r.m.Fill(Range{File: f, Blob: blob, Hi: blocksOf(f), Class: class})
			if _, isFull := errors.AsType[*cache.FullError](err); isFull == (class == prefetch.Blocked) {
				t.Errorf("class %d gave %v", class, err)
			}
			if err == nil {
				w.Close()
			}
		}
	})
}

func TestASharedFileGoesWithTheRevisionThatStaysLongest(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		old := r.Upload("a/m", enginetest.Sizes{"shared.bin": 3 * mib, "model.safetensors": 3 * mib})
		r.Check(r.pull(old))
		next := r.cached("a/m", 3)
		r.cached("a/new", 3)
		if r.m.HoldsBytes(old) || !r.Cache.Info(r.File(next, "shared.bin").ID).Complete {
			t.Error("want the old revision's own file gone, and the shared one whole")
		}
	})
}

func TestAPinFollowsTheCurrentRevisionAndSurvivesARestart(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		old := r.cached("a/m", 4)
		r.Check(r.pin(old))
		next := r.cached("a/m", 4)
		r.Restart()
		r.openManager()
		r.cached("a/new", 5)
		if r.Cache.Info(old.IDs()[0]).DiskBytes > 0 || !r.Cache.Info(next.IDs()[0]).Complete {
			t.Error("want the old revision evicted, and the current one kept")
		}
	})
}

func TestAPinThatWaitsForTheDiskHoldsUpNoFetch(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		r.setQuota(6 * mib)
		oldest := r.cached("a/being-pinned", 2)
		r.cached("a/idle", 4)
		synced, pinned := make(chan error), make(chan error)
		r.m.savePins = func(string, any) error { return <-synced }
		go func() { pinned <- r.pin(oldest) }()
		synctest.Wait()

		r.cached("a/new", 3)
		r.expectCached("a/being-pinned a/new")
		claim := r.m.Claim(oldest.IDs())
		if !claim.IsBeingPinned() {
			t.Error("an eviction does not see the pin that is on its way")
		}
		claim.Release()

		synced <- errors.New("the disk has failed")
		if err := <-pinned; err == nil || len(r.m.Pins()) > 0 {
			t.Errorf("a pin that was not saved gave %v", err)
		}
		r.cached("a/all", 6)
	})
}

func TestAPinWaitsForARemovalOfItsFiles(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		rev := r.cached("a/m", 1)
		claim := r.m.Claim(rev.IDs())
		pinned := make(chan error, 1)
		go func() { pinned <- r.pin(rev) }()
		synctest.Wait()
		if len(r.m.Pins()) > 0 {
			t.Error("the pin landed while its files were being removed")
		}
		claim.Release()
		r.Check(<-pinned)
	})
}

// crowd fills the cache with models of one large file and nine small ones.
func (r *rig) crowd(models int) (all []*revision.Revision) {
	files := enginetest.Sizes{"model.safetensors": mib - 9*4096}
	for i := range 9 {
		files[fmt.Sprint("vocab", i)] = 10
	}
	for i := range models {
		all = append(all, r.Upload(fmt.Sprintf("a/%02d", i), files))
		r.Check(r.pull(all[i]))
	}
	return all
}

func TestMakingRoomLooksOnlyAtItsVictims(t *testing.T) {
	test(t, 1<<30, func(t *testing.T, r *rig) {
		r.setQuota(40 * mib)
		r.crowd(40)
		r.cached("a/new", 2)
		if looks := r.looks.Load(); looks > 6 {
			t.Errorf("evicting 2 models of 40 took %d looks", looks)
		}
		time.Sleep(2 * keptEmptyFor)
		r.m.Tidy()
		if len(r.m.doubtful)+len(r.m.stale)+len(r.m.inUse) > 0 {
			t.Errorf("an idle manager has work left: %v, %v, %v", r.m.doubtful, r.m.stale, r.m.inUse)
		}
	})
}

func TestRoomIsMadeAheadOfALoadAndSmallFilesAreSweptAfterIt(t *testing.T) {
	test(t, 1<<30, func(t *testing.T, r *rig) {
		r.setQuota(30 * mib)
		crowd := r.crowd(30)
		f := r.File(r.upload("a/new", 20), "model.safetensors")
		_, use := r.m.Begin(t.Context(), f.Revision, Fetching)
		r.Check(use.Promise(f.Revision.Files, UntilIdle))
		r.Check(r.write(f, 0, 1, prefetch.Rest))
		synctest.Wait()
		if free := 30*mib - r.m.TenantBytes()["team"]; free < 20*mib-enginetest.BlockSize || free > 21*mib {
			t.Errorf("after the first block, %d bytes are free; want what the rest needs", free)
		}

		isPartial := func(rev *revision.Revision) bool {
			return r.m.HoldsBytes(rev) && r.Cache.Info(r.File(rev, "model.safetensors").ID).DiskBytes == 0
		}
		r.m.Tidy()
		if !slices.ContainsFunc(crowd, isPartial) {
			t.Error("the load waited for every small file")
		}
		use.End()
		r.m.Tidy()
		if slices.ContainsFunc(crowd, isPartial) {
			t.Error("small files are left after the load")
		}
		if models, bytes := r.m.Evictions(); bytes != models*mib {
			t.Errorf("%d evictions count %d bytes", models, bytes)
		}
	})
}

func TestARevisionIsForgottenOnceNothingNeedsIt(t *testing.T) {
	test(t, tenMiB, func(t *testing.T, r *rig) {
		r.cached("a/cached", 1)
		r.Check(r.pin(r.upload("a/pinned", 1)))
		open := r.m.OpenFile(r.upload("a/open", 1))
		empty := r.upload("a/empty", 1)
		if gone := r.m.Tidy(); len(gone) > 0 {
			t.Errorf("%s is forgotten at once", gone[0].Name)
		}
		time.Sleep(2 * keptEmptyFor)
		if gone := r.m.Tidy(); !slices.Equal(gone, []*revision.Revision{empty}) {
			t.Errorf("%d are forgotten; want only the empty one", len(gone))
		}
		open.End()
		if gone := r.m.Tidy(); !slices.Equal(gone, []*revision.Revision{open.Revision}) {
			t.Errorf("%d are forgotten; want only the one that was closed", len(gone))
		}

		r.Check(r.pull(empty)) // By one who had got hold of it before.
		r.expectCached("a/cached a/empty")
	})
}
