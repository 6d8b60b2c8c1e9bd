package prefetch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/sim/synth"
)

// These tests run on synctest's clock, so what they say of time is exact.

const block = 4096

type opener func(ctx context.Context, off, n int64, body io.Reader) (io.Reader, error)

// A rig is one blob, and an origin that can misbehave.
type rig struct {
	*Job
	want  synth.Content
	cache *cache.Cache

	mu      sync.Mutex
	offsets []int64
	asked   int64
}

func newRig(t *testing.T, opts Options, blocks int64, open opener) *rig {
	t.Helper()
	c, err := cache.Open(t.TempDir(), cache.Options{BlockSize: block, Limit: func(int64) int64 { return 1 << 30 }})
	if err != nil {
		t.Fatal(err)
	}
	q := New(opts)
	t.Cleanup(func() { c.Close() })
	t.Cleanup(q.Close)
	return (&rig{Job: &Job{q: q}, cache: c}).another(t, "", blocks, open)
}

// another gives a new blob in the same queue and cache.
func (r *rig) another(t *testing.T, server string, blocks int64, open opener) *rig {
	t.Helper()
	q := r.q
	r = &rig{want: synth.Noise(blocks*block-7, 1), cache: r.cache}
	blob, err := r.cache.Blob(cache.ID(fmt.Sprint(rand.Uint64())), r.want.Size)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		q.Close()
		blob.Close()
	})
	r.Job = q.NewJob(blob, Source{
		Origin: server,
		Fill:   func(lo, hi int, _ Class) (*cache.Writer, error) { return blob.Fill(lo, hi, false) },
		Read: func(ctx context.Context, req Request) (io.ReadCloser, error) {
			off, n := req.Offset, req.Bytes
			r.mu.Lock()
			r.offsets = append(r.offsets, off)
			r.asked += n
			r.mu.Unlock()
			body, err := open(ctx, off, n, io.NewSectionReader(r.want, off, n))
			return io.NopCloser(body), err
		},
	})
	return r
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func after(d time.Duration) opener {
	return func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) { return body, sleep(ctx, d) }
}

func wait(w *Want) error {
	<-w.Done()
	return w.Err()
}

func (r *rig) fetchAll(t *testing.T) time.Duration {
	t.Helper()
	began := time.Now()
	if err := wait(r.Want(0, r.want.Size, Rest)); err != nil {
		t.Fatal(err)
	}
	got := make([]byte, r.want.Size)
	if _, err := r.blob.File().ReadAt(got, 0); err != nil || !r.want.Matches(got, 0) {
		t.Fatalf("the blob is wrong: %v", err)
	}
	return time.Since(began)
}

func TestEachByteIsFetchedOnce(t *testing.T) {
	for seed := range uint64(5) {
		synctest.Test(t, func(t *testing.T) {
			r, rng := newRig(t, Options{}, 300, after(30*time.Millisecond)), rand.New(rand.NewPCG(seed, 0))
			for range 100 {
				w := r.Want(rng.Int64N(r.want.Size), rng.Int64N(20*block), Class(rng.IntN(int(classes))))
				time.Sleep(time.Duration(rng.IntN(3)) * time.Millisecond)
				if rng.IntN(2) == 0 {
					w.Drop()
				}
			}
			r.fetchAll(t)
			if r.asked != r.want.Size {
				t.Errorf("seed %d: asked for %d bytes of %d", seed, r.asked, r.want.Size)
			}
		})
	}
}

func TestAReaderDoesNotQueueBehindAPull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{}, 2000, after(100*time.Millisecond))
		r.Want(0, r.want.Size, Mirror)
		began := time.Now()
		if err := wait(r.Want(1900*block, 1, Blocked)); err != nil || time.Since(began) != 100*time.Millisecond {
			t.Errorf("it waited %v: %v", time.Since(began), err)
		}
	})
}

func TestABrokenBodyResumesWhereItStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{}, 1, func(_ context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
			return io.MultiReader(io.LimitReader(body, 1500), iotest.ErrReader(io.ErrUnexpectedEOF)), nil
		})
		r.fetchAll(t)
		if fmt.Sprint(r.offsets) != "[0 1500 3000]" {
			t.Errorf("asked at %v", r.offsets)
		}
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestAStallIsHedged(t *testing.T) {
	for _, inBody := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			var once sync.Once
			r := newRig(t, Options{}, 64, func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
				stall := false
				once.Do(func() { stall = true })
				if stall && inBody {
					return io.MultiReader(io.LimitReader(body, 100), dripping(ctx, body, 1, time.Hour)), nil
				} else if stall {
					return nil, sleep(ctx, time.Hour)
				}
				return body, sleep(ctx, 30*time.Millisecond)
			})
			if took := r.fetchAll(t); took > 300*time.Millisecond || r.q.Stats().Hedges != 1 {
				t.Errorf("it took %v, with %+v", took, r.q.Stats())
			}
		})
	}
}

func TestHedgesKeepToTheirBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		n := 0
		r := newRig(t, Options{}, 4000, func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
			mu.Lock()
			n++
			wait := time.Duration(10+n%3/2*2000) * time.Millisecond
			mu.Unlock()
			return body, sleep(ctx, wait)
		})
		r.fetchAll(t)
		if r.q.Stats().Hedges == 0 || r.asked > r.want.Size+r.want.Size/hedgeShare+hedgeStart*8*block {
			t.Errorf("asked for %d bytes of %d", r.asked, r.want.Size)
		}
	})
}

func TestPatienceEndsOnce(t *testing.T) {
	for cause, open := range map[string]opener{
		"refused":         func(context.Context, int64, int64, io.Reader) (io.Reader, error) { return nil, errors.New("refused") },
		"does not answer": after(time.Hour),
	} {
		synctest.Test(t, func(t *testing.T) {
			r, began := newRig(t, Options{}, 1, open), time.Now()
			// The kernel asks again: at once, or on a busy machine a little later.
			for _, try := range []struct{ after, ends time.Duration }{
				{0, 30 * time.Second}, {0, 30 * time.Second}, {time.Second / 2, 31500 * time.Millisecond}, {0, 31500 * time.Millisecond},
			} {
				time.Sleep(try.after)
				err := wait(r.Want(0, 1, Blocked))
				took := time.Since(began).Round(100 * time.Millisecond)
				if err == nil || !strings.Contains(err.Error(), cause) || took != try.ends {
					t.Errorf("after %v: %v", took, err)
				}
			}
			if requests := r.q.Stats().Requests; requests > 42 {
				t.Errorf("%d requests", requests)
			}
		})
	}
}

func TestConnectionsGrowToFillTheWire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{MaxConnections: 80}, 12000, after(100*time.Millisecond))
		r.fetchAll(t)
		if r.q.Stats().Connections != 80 {
			t.Errorf("got %+v", r.q.Stats())
		}
	})
}

func TestConnectionsStopGrowingWhenTheWireIsFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		wire := make(chan struct{}, 5)
		r := newRig(t, Options{}, 4000, func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
			wire <- struct{}{}
			defer func() { <-wire }()
			return body, sleep(ctx, 40*time.Millisecond)
		})
		r.fetchAll(t)
		if r.q.Stats().Connections > 20 {
			t.Errorf("got %+v", r.q.Stats())
		}
	})
}

func TestTheCapSlowsPullsAndNotReaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{MaxBandwidth: 100 * block}, 1000, after(time.Millisecond))
		began := time.Now()
		if err := wait(r.Want(500*block, 500*block, Blocked)); err != nil || time.Since(began) > 100*time.Millisecond {
			t.Errorf("a reader waited %v: %v", time.Since(began), err)
		}
		if took := r.fetchAll(t); took.Round(500*time.Millisecond) != 5*time.Second {
			t.Errorf("the pull took %v", took)
		}
	})
}

func TestTrackerFollowsInterleavedStreams(t *testing.T) {
	const step = 8 << 20
	tracker, ahead := Tracker{Step: step}, map[int]int64{}
	if _, due, _ := tracker.Read(900*step, 900*step+step/4, 32*step); due {
		t.Error("one page fault began read-ahead")
	}
	for off := int64(0); off < 10*step; off += step / 16 {
		for _, base := range []int64{0, 100 * step} {
			if plan, due, _ := tracker.Read(base+off, base+off+step/16, 32*step); due {
				ahead[plan.Stream] = plan.End - base
			}
		}
	}
	if fmt.Sprint(ahead) != fmt.Sprint(map[int]int64{2: 26 * step, 3: 26 * step}) {
		t.Errorf("got %v; want each stream half the budget ahead", ahead)
	}
}
