package prefetch

// What one source may cost another, and what waiting costs the queue.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/origin"
)

const firstByte = 100 * time.Millisecond

// A gauge counts the requests that are waiting for their answers.
type gauge struct{ now, most atomic.Int32 }

func (g *gauge) around(next opener) opener {
	return func(ctx context.Context, off, n int64, body io.Reader) (io.Reader, error) {
		now := g.now.Add(1)
		defer g.now.Add(-1)
		for most := g.most.Load(); now > most; most = g.most.Load() {
			g.most.CompareAndSwap(most, now)
		}
		return next(ctx, off, n, body)
	}
}

// blockReaders files a reader's want for each of the first n blocks.
func (r *rig) blockReaders(n int64) {
	for i := range n {
		r.Want(i*block, 1, Blocked)
	}
}

func TestASourceInTroubleCostsAnotherNoTime(t *testing.T) {
	troubles := map[string]opener{
		"silent": after(time.Hour),
		"dripping": func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
			return dripping(ctx, body, 1, 50*time.Millisecond), nil
		},
		"slow to answer": after(5 * time.Second),
	}
	load := func(connections int, trouble opener) (took time.Duration) {
		synctest.Test(t, func(t *testing.T) {
			healthy := newRig(t, Options{MaxConnections: connections}, 400, after(firstByte))
			if trouble != nil {
				healthy.another(t, "troubled", 200, trouble).blockReaders(200)
			}
			time.Sleep(time.Second)
			took = healthy.fetchAll(t)
		})
		return took
	}
	for _, connections := range []int{128, 18, 1} {
		usual := load(connections, nil)
		for name, trouble := range troubles {
			if took := load(connections, trouble); took > usual*6/5 {
				t.Errorf("%d connections, beside a source that is %s: %v, against %v alone", connections, name, took, usual)
			}
		}
	}
}

func TestHealthySourcesShareTheCapEvenly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var requests gauge
		first := newRig(t, Options{MaxConnections: 6}, 800, requests.around(after(firstByte)))
		second := first.another(t, "second", 800, requests.around(after(firstByte)))
		began := time.Now()
		firstWant, secondWant := first.Want(0, first.want.Size, Rest), second.Want(0, second.want.Size, Rest)
		firstErr := wait(firstWant)
		firstTook := time.Since(began)
		if err := errors.Join(firstErr, wait(secondWant)); err != nil {
			t.Fatal(err)
		}
		if requests.most.Load() != 6 || firstTook < time.Since(began)*4/5 {
			t.Errorf("%d requests at once; one took %v, and both %v", requests.most.Load(), firstTook, time.Since(began))
		}
	})
}

func TestASlowSourceDelaysNoHedgeOfAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := newRig(t, Options{}, 400, after(5*time.Second))
		slow.fetchAll(t)
		var requests atomic.Int32
		quick := slow.another(t, "quick", 1, func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
			if requests.Add(1) == 1 {
				return nil, sleep(ctx, time.Hour)
			}
			return body, nil
		})
		if took := quick.fetchAll(t); took > time.Second {
			t.Errorf("it took %v", took)
		}
	})
}

func TestAPullYieldsToALoadFromAnotherSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pulling gauge
		load := newRig(t, Options{}, 4000, after(firstByte))
		pull := load.another(t, "other", 4000, pulling.around(after(firstByte)))
		load.Want(0, load.want.Size, Rest)
		pull.Want(0, pull.want.Size, Mirror)
		time.Sleep(5 * firstByte)
		if got := pulling.most.Load(); got != 2 {
			t.Errorf("the pull had %d requests at once", got)
		}
	})
}

func TestAReaderJustAfterATimeoutFindsASourceThatIsBack(t *testing.T) {
	refused := func(context.Context, int64, int64, io.Reader) (io.Reader, error) { return nil, errors.New("refused") }
	for name, down := range map[string]opener{"silent": after(time.Hour), "refusing": refused} {
		for _, others := range []int64{0, 40} { // Readers of another file, who take every slot.
			synctest.Test(t, func(t *testing.T) {
				var back atomic.Bool
				open := func(ctx context.Context, off, n int64, body io.Reader) (io.Reader, error) {
					if back.Load() {
						return body, sleep(ctx, firstByte)
					}
					return down(ctx, off, n, body)
				}
				r := newRig(t, Options{}, 1, open)
				time.AfterFunc(28*time.Second, func() { r.another(t, "", 40, open).blockReaders(others) })
				for range 2 { // The kernel asks again.
					if wait(r.Want(0, 1, Blocked)) == nil {
						t.Fatal("the first reader did not fail")
					}
				}
				time.Sleep(200 * time.Millisecond)
				back.Store(true)
				if err := wait(r.Want(0, 1, Blocked)); err != nil {
					t.Errorf("%s, with %d others: %v", name, others, err)
				}
			})
		}
	}
}

func TestAQueueWithNothingInFlightDoesNotTick(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{}, 1, limitedUntil(time.Now().Add(time.Minute), after(0)))
		pull := r.Want(0, 1, Mirror)
		time.Sleep(time.Second)
		r.q.mu.Lock()
		ticking := r.q.ticking
		r.q.mu.Unlock()
		if err := wait(pull); ticking || err != nil {
			t.Errorf("ticking during the pause: %t; then %v", ticking, err)
		}
	})
}

// To look at a want is to read its blob. The waiting one here has none, so a scan of all wants panics.
func TestARangeLooksAtNoOtherFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{}, 2000, after(firstByte))
		paused := r.another(t, "", 1, func(context.Context, int64, int64, io.Reader) (io.Reader, error) {
			return nil, &origin.Error{Cause: "rate limit", Busy: true, After: time.Hour, OneFile: true}
		})
		waiting := paused.Want(0, 1, Mirror)
		defer waiting.Drop()
		synctest.Wait()
		r.q.mu.Lock()
		paused.blob = nil
		r.q.mu.Unlock()
		r.fetchAll(t)
	})
}

// flaky fails a third of its requests, in each of the ways that pass.
func flaky(seed uint64) opener {
	var mu sync.Mutex
	rng := rand.New(rand.NewPCG(seed, 1))
	return func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
		mu.Lock()
		fault, delay := rng.IntN(21), time.Duration(rng.IntN(3000))*time.Millisecond
		mu.Unlock()
		switch fault {
		case 0:
			return nil, errors.New("refused")
		case 1:
			return nil, &origin.Error{Cause: "slow down", Busy: true}
		case 2:
			return nil, &origin.Error{Cause: "rate limit", Busy: true, After: delay}
		case 3:
			return nil, &origin.Error{Cause: "rate limit", Busy: true, After: delay, OneFile: true}
		case 4:
			return nil, unavailable(delay)
		case 5:
			return nil, sleep(ctx, 24*time.Hour)
		case 6:
			return io.MultiReader(io.LimitReader(body, 100), iotest.ErrReader(io.ErrUnexpectedEOF)), nil
		}
		return body, sleep(ctx, delay/10)
	}
}

// A want waits out of line until something wakes it, so a wake-up that is missed would leave it there.
func TestNoWantIsLeftWaiting(t *testing.T) {
	for seed := range uint64(30) {
		synctest.Test(t, func(t *testing.T) {
			rng, open := rand.New(rand.NewPCG(seed, 0)), flaky(seed)
			opts := Options{MaxConnections: 1 + rng.IntN(20), MaxBandwidth: rng.Int64N(2) * 20 * block, Patience: 5 * time.Hour}
			files := []*rig{newRig(t, opts, 40, open)}
			for i := range 8 {
				files = append(files, files[0].another(t, fmt.Sprint(i%3), 40, open))
			}
			var kept []*Want
			for range 60 {
				r := files[rng.IntN(len(files))]
				w := r.Want(rng.Int64N(r.want.Size), rng.Int64N(20*block), Class(rng.IntN(int(classes))))
				time.Sleep(time.Duration(rng.IntN(100)) * time.Millisecond)
				switch rng.IntN(6) {
				case 0:
					w.Drop()
					continue
				case 1:
					r.Abort()
				}
				kept = append(kept, w)
			}
			late := time.After(time.Hour)
			for _, w := range kept {
				select {
				case <-w.Done():
				case <-late:
					t.Fatalf("seed %d: a want of class %d still waits", seed, w.class)
				}
				if w.Err() != nil {
					t.Errorf("seed %d: %v", seed, w.Err())
				}
			}
		})
	}
}
