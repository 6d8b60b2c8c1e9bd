package integrity

import (
	"bytes"
	"context"
	"io"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/enginetest"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

const (
	weightsFile = "model.safetensors"
	weightsKey  = "m/" + weightsFile
	fileBytes   = 3 * enginetest.BlockSize
)

type rig struct {
	*enginetest.Rig
	c       *Checker
	loading atomic.Bool

	mu        sync.Mutex
	condemned []string
}

func test(t *testing.T, scrub Scrub, body func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{Rig: enginetest.New(t, 1<<30)}
		tenants := &tenant.Table{}
		isLoading := func(*revision.Revision) bool { return r.loading.Load() }
		room, err := space.Open(space.Options{
			Cache: r.Cache, Revisions: r.Registry, PinsFile: filepath.Join(r.Dir, "pins.json"), Tenants: func() *tenant.Table { return tenants },
			Loading: isLoading, Changed: func() {}, Background: r.Background, Log: r.Log,
		})
		r.Check(err)
		r.FamilyChanged = room.Follow
		objects := object.NewTable(object.Options{
			Cache: r.Cache, Queue: r.Queue, Sources: r.Catalog, Arrived: func(*revision.Revision, int64, bool) {},
			FromPeer: func(context.Context, revision.File, prefetch.Request) io.ReadCloser { return nil },
			Fill: func(_ revision.File, blob *cache.Blob, lo, hi int, _ prefetch.Class) (*cache.Writer, error) {
				return blob.Fill(lo, hi, false)
			},
		})
		r.c = New(Options{
			Cache: r.Cache, Objects: objects, Revisions: r.Registry, Space: room, Loading: isLoading, Patience: time.Minute,
			Scrub: scrub, Changed: func() {}, Background: r.Background, Log: r.Log,
		})
		r.c.OnCondemned(func(name, _ string) {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.condemned = append(r.condemned, name)
		})
		r.c.Start(r.Events)
		body(t, r)
	})
}

func (r *rig) expectCondemned(want ...string) {
	r.T.Helper()
	r.c.HandleEvents()
	r.mu.Lock()
	defer r.mu.Unlock()
	if got := slices.Compact(r.condemned); !slices.Equal(got, want) {
		r.T.Errorf("%v were condemned; want %v", got, want)
	}
}

func (r *rig) open(name string, size int) *object.Handle {
	h, err := r.c.Objects.Open(r.File(r.Upload(name, enginetest.Sizes{weightsFile: size}), weightsFile))
	r.Check(err)
	r.T.Cleanup(h.Close)
	return h
}

func (r *rig) fetch(h *object.Handle) {
	r.Check(h.Want(0, h.File.Size, prefetch.Rest).Wait(r.T.Context()))
	synctest.Wait()
}

func wait(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestACompletedFileIsCheckedOnceAfterItsLoad(t *testing.T) {
	test(t, Scrub{}, func(t *testing.T, r *rig) {
		r.loading.Store(true)
		h := r.open("a/m", fileBytes)
		r.fetch(h)
		wait(10 * time.Second)
		if h.Info().Vetted {
			t.Error("it was checked during the load")
		}
		r.loading.Store(false)
		wait(10 * time.Second)
		if _, checksums := r.A.Asked(weightsKey); !h.Info().Vetted || checksums != 1 {
			t.Errorf("after the load, it is %+v with %d checksums asked for", h.Info(), checksums)
		}
		r.expectCondemned()
	})
}

func TestAWrongCopyIsCondemnedAndFetchedAgain(t *testing.T) {
	test(t, Scrub{}, func(t *testing.T, r *rig) {
		h := r.open("a/m", fileBytes)
		r.A.Damage(weightsKey, 1)
		r.fetch(h)
		before := h.Info().Epoch
		wait(2 * time.Second)
		r.expectCondemned("a/m")
		if _, failures := r.c.Counts(); failures != 1 || !h.Info().Vetted || h.Info().Epoch == before {
			t.Errorf("after %d failures, the file is %+v", failures, h.Info())
		}
	})
}

func TestAFileThatFailsTwiceIsLeftAloneUntilPardonedOrOld(t *testing.T) {
	test(t, Scrub{}, func(t *testing.T, r *rig) {
		r.loading.Store(true)
		h := r.open("a/m", fileBytes)
		expectFetches := func(when string, want int64) {
			t.Helper()
			_, before := r.c.Counts()
			err := r.c.Check(t.Context(), h)
			if _, after := r.c.Counts(); !origin.IsPermanent(err) || after-before != want {
				t.Errorf("%s: %v, after %d fetches; want %d", when, err, after-before, want)
			}
		}
		r.A.Damage(weightsKey, 100)
		expectFetches("at first", 2)
		expectFetches("at once again", 0)
		if !r.c.MustCheck(h, 1) {
			t.Error("a reader need not wait for its check")
		}
		wait(rejectFor + time.Second)
		expectFetches("later", 1)
		r.c.Pardon(h.File)
		expectFetches("after an eviction", 2)
	})
}

func TestASilentSourceHoldsUpOnlyItsOwnChecks(t *testing.T) {
	test(t, Scrub{}, func(t *testing.T, r *rig) {
		r.fetch(r.open("a/m", fileBytes))
		r.A.Silence()
		wait(2 * time.Second)
		healthy := r.open("b/m", fileBytes)
		r.fetch(healthy)
		wait(2 * time.Second)
		if !healthy.Info().Vetted {
			t.Error("the healthy source's file is not checked")
		}
	})
}

// rot changes a byte of a cache file as a disk would, and gives the right bytes.
func (r *rig) rot(h *object.Handle, off int64) (right []byte) {
	right = r.content(h)
	_, err := h.Blob().File().WriteAt([]byte{right[off] + 1}, off)
	r.Check(err)
	return right
}

func (r *rig) content(h *object.Handle) []byte {
	data := make([]byte, h.File.Size)
	_, err := h.Blob().File().ReadAt(data, 0)
	r.Check(err)
	return data
}

func TestVerifyRepairsAndCondemns(t *testing.T) {
	test(t, Scrub{}, func(t *testing.T, r *rig) {
		h := r.open("a/m", fileBytes)
		r.fetch(h)
		right := r.rot(h, enginetest.BlockSize)
		v := r.c.Verify(t.Context(), h.File.Revision)
		if v.Err != nil || v.CheckedBytes != fileBytes || v.DamagedBytes != enginetest.BlockSize || !bytes.Equal(r.content(h), right) {
			t.Errorf("got %+v", v)
		}
		r.expectCondemned("a/m")
	})
}

func TestTheScrubComesOnceInEachPeriod(t *testing.T) {
	const period = 2 * time.Minute
	test(t, Scrub{Every: period, Speed: 1e9}, func(t *testing.T, r *rig) {
		h := r.open("a/m", fileBytes)
		r.fetch(h)
		wait(period - time.Second)
		right := r.rot(h, 0)
		if scrubbed, _ := r.c.Counts(); scrubbed > 0 {
			t.Error("it was scrubbed before its time")
		}
		wait(2 * time.Second)
		if !bytes.Equal(r.content(h), right) {
			t.Error("the scrub did not repair it")
		}
		wait(2 * period)
		if scrubbed, _ := r.c.Counts(); scrubbed != 3*fileBytes {
			t.Errorf("%d bytes were scrubbed in three periods; want %d", scrubbed, 3*fileBytes)
		}
	})
}

type handleReader struct{ *object.Handle }

func (handleReader) Close() {}

func (h handleReader) ReadAt(ctx context.Context, p []byte, off int64) error {
	hold, err := h.Await(ctx, off, int64(len(p)), nil)
	if err != nil {
		return err
	}
	defer hold.Release()
	_, err = h.Blob().File().ReadAt(p, off)
	return err
}

// download is what the Hub API does with bytes [off, end).
func (r *rig) download(h *object.Handle, off, end int64) error {
	ctx := r.T.Context()
	d, err := r.c.Download(ctx, handleReader{h}, h, off, end)
	if err != nil {
		return err
	}
	defer d.Close()
	r.Check(d.Read(ctx, make([]byte, end-off)))
	if err := d.HandOut(); err != nil || end < h.File.Size {
		return err
	}
	return d.Verify(ctx)
}

func TestADownloadThatMayHaveWrongBytesIsNeverFinished(t *testing.T) {
	test(t, Scrub{}, func(t *testing.T, r *rig) {
		const size = smallFile + 1
		r.loading.Store(true)
		h := r.open("a/m", size)
		r.A.Damage(weightsKey, 1)
		r.Check(r.download(h, 0, 100))
		for range 2 {
			if err := r.download(h, 100, size); !refusal.Is(err, refusal.Conflict) {
				t.Errorf("a resume after wrong bytes gave %v", err)
			}
		}
		r.Check(r.download(h, 0, size))
	})
}

func TestACleanDownloadLeavesNoRecord(t *testing.T) {
	test(t, Scrub{}, func(t *testing.T, r *rig) {
		const size = smallFile + 1
		r.Check(r.download(r.open("a/m", size), 0, size))
		wait(2 * time.Second)
		r.c.suspects.mu.Lock()
		defer r.c.suspects.mu.Unlock()
		if len(r.c.suspects.byBlob) > 0 {
			t.Errorf("it left %v", r.c.suspects.byBlob)
		}
	})
}

func TestOnlyBytesOfTheFailedCopyTaintAndOnlyForAnHour(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const blob = "blob"
		var s suspects
		first := s.beginDownload(blob)
		s.handOut(blob, first)
		s.copyPassed(blob)
		s.copyDiscarded(blob)
		if s.isTainted(blob) {
			t.Error("bytes of a copy that passed taint the blob")
		}
		if s.handOut(blob, first) {
			t.Error("bytes of a discarded copy are handed out")
		}

		s.handOut(blob, s.beginDownload(blob))
		s.copyDiscarded(blob)
		time.Sleep(59 * time.Minute)
		if !s.isTainted(blob) {
			t.Error("bytes of a copy that failed do not taint the blob")
		}
		s.copyDiscarded(blob) // No client has bytes of this one.
		time.Sleep(time.Minute)
		if s.isTainted(blob) {
			t.Error("the taint has not expired")
		}
	})
}
