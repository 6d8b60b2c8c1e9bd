package prefetch

// How long the queue waits for a source that is slow, or that asks for a pause.

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/origin"
)

// dripping gives a few bytes of body after each pause.
func dripping(ctx context.Context, body io.Reader, bytes int, pause time.Duration) io.Reader {
	return readerFunc(func(p []byte) (int, error) {
		if err := sleep(ctx, pause); err != nil {
			return 0, err
		}
		return body.Read(p[:min(len(p), bytes)])
	})
}

func TestASlowSourceGetsAllOfThePatience(t *testing.T) {
	const slow = 55 * time.Second
	for name, open := range map[string]opener{
		"slow to answer": after(slow),
		"slow to begin its body": func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
			return dripping(ctx, body, block, slow), nil
		},
		"slow throughout": func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
			return dripping(ctx, body, 1000, slow), nil
		},
	} {
		for _, class := range []Class{Blocked, Mirror} {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t, Options{Patience: time.Minute}, 1, open)
				if err := wait(r.Want(0, 1, class)); err != nil {
					t.Errorf("%s, class %d: %v", name, class, err)
				}
			})
		}
	}
}

func TestDeadConnectionsAreReplacedWithinThePatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var requests atomic.Int32
		r := newRig(t, Options{}, 1, func(ctx context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
			if requests.Add(1) <= 3 {
				return nil, sleep(ctx, time.Hour)
			}
			return body, nil
		})
		if err := wait(r.Want(0, 1, Blocked)); err != nil {
			t.Error(err)
		}
	})
}

// limitedUntil refuses with a stated delay, and then is next.
func limitedUntil(until time.Time, next opener) opener {
	return func(ctx context.Context, off, n int64, body io.Reader) (io.Reader, error) {
		if left := time.Until(until); left > 0 {
			return nil, &origin.Error{Cause: "rate limit", Busy: true, After: min(left, 5*time.Minute)}
		}
		return next(ctx, off, n, body)
	}
}

func TestAPullWaitsOutStatedDelaysAndAReaderDoesNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		r := newRig(t, Options{}, 1, limitedUntil(began.Add(7*time.Minute), after(0)))
		pull := r.Want(0, r.want.Size, Mirror)
		synctest.Wait()
		if got := r.PausedUntil().Sub(began); got != 5*time.Minute {
			t.Errorf("it says that it is paused for %v", got)
		}
		err := wait(r.Want(0, 1, Blocked))
		limit, _ := errors.AsType[*origin.Error](err)
		if limit == nil || time.Since(began).Round(time.Second) != 30*time.Second {
			t.Errorf("after %v a reader got %v", time.Since(began), err)
		}
		if err := wait(pull); err != nil || len(r.offsets) != 3 {
			t.Errorf("the pull made %d requests: %v", len(r.offsets), err)
		}
		if !r.PausedUntil().IsZero() {
			t.Error("it still says that it is paused")
		}
	})
}

func TestAPullGivesUpOnThrottlingThatStatesNoDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		r := newRig(t, Options{}, 1, func(context.Context, int64, int64, io.Reader) (io.Reader, error) {
			return nil, &origin.Error{Cause: "slow down", Busy: true}
		})
		if err := wait(r.Want(0, 1, Mirror)); err == nil || time.Since(began) > 35*time.Second {
			t.Errorf("after %v: %v", time.Since(began), err)
		}
	})
}

// After a pause one file of a pull can take every slot for longer than the patience.
func TestAFileThatWaitsForItsTurnIsNotFailing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		open := limitedUntil(time.Now().Add(time.Second), after(5*time.Second))
		first := newRig(t, Options{MaxConnections: 1}, 200, after(5*time.Second))
		second := newRig(t, Options{}, 1, open)
		src := second.src
		src.Origin = "another"
		job := first.q.NewJob(second.blob, src)
		refused := job.Want(0, 1, Mirror)
		synctest.Wait()
		first.Want(0, first.want.Size, Rest)
		if err := wait(refused); err != nil {
			t.Error(err)
		}
	})
}

func TestASourceWithoutRangesIsReadInOnePass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var passes atomic.Int32
		r := newRig(t, Options{}, 60, func(_ context.Context, _, n int64, body io.Reader) (io.Reader, error) {
			if n != 60*block-7 {
				return nil, &origin.Error{Cause: "no ranges", WholeOnly: true}
			}
			passes.Add(1)
			return body, nil
		})
		fill := func(lo, hi int) *cache.Writer {
			w, err := r.blob.Fill(lo, hi, false)
			if err != nil {
				t.Fatal(err)
			}
			return w
		}
		w := fill(20, 23) // What is cached already is passed over.
		_, _ = io.Copy(w, io.NewSectionReader(r.want, 20*block, 3*block))
		w.Close()
		if err := wait(r.Want(50*block, 1, Blocked)); err != nil {
			t.Fatal(err)
		}
		r.fetchAll(t)
		if passes.Load() != 1 {
			t.Errorf("%d passes", passes.Load())
		}
	})
}

func TestAPassThatStallsIsRaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var passes atomic.Int32
		r := newRig(t, Options{}, 60, func(ctx context.Context, _, n int64, body io.Reader) (io.Reader, error) {
			switch {
			case n != 60*block-7:
				return nil, &origin.Error{Cause: "no ranges", WholeOnly: true}
			case passes.Add(1) == 1:
				return io.MultiReader(io.LimitReader(body, 10*block+5), dripping(ctx, body, 1, time.Hour)), nil
			}
			return body, nil
		})
		if err := wait(r.Want(50*block, 1, Blocked)); err != nil {
			t.Fatal(err)
		}
		r.fetchAll(t)
		if passes.Load() != 2 {
			t.Errorf("%d passes", passes.Load())
		}
	})
}

func unavailable(delay time.Duration) error {
	return &origin.Error{Cause: "maintenance", Busy: true, Outage: true, After: delay}
}

func TestAPullGivesUpOnAnOutageWhateverDelayItStates(t *testing.T) {
	for delay, mostRequests := range map[time.Duration]int{5 * time.Second: 7, time.Hour: 1} {
		synctest.Test(t, func(t *testing.T) {
			began, outage := time.Now(), unavailable(delay)
			r := newRig(t, Options{}, 1, func(_ context.Context, _, _ int64, body io.Reader) (io.Reader, error) {
				if time.Since(began) > 10*time.Minute {
					return body, nil
				}
				return nil, outage
			})
			pull := r.Want(0, 1, Mirror)
			synctest.Wait()
			if !r.PausedUntil().IsZero() {
				t.Error("it says that it waits out a rate limit")
			}
			other := newRig(t, Options{}, 1, func(context.Context, int64, int64, io.Reader) (io.Reader, error) { return nil, outage })
			behind := r.q.NewJob(other.blob, other.src).Want(0, 1, Mirror)
			for _, w := range []*Want{pull, behind} {
				err := wait(w)
				if !errors.Is(err, outage) || time.Since(began).Round(time.Second) != 30*time.Second {
					t.Errorf("delay %v: after %v: %v", delay, time.Since(began), err)
				}
			}
			if requests := len(r.offsets) + len(other.offsets); requests > mostRequests {
				t.Errorf("a delay of %v took %d requests", delay, requests)
			}
		})
	}
}

func TestAShortOutageFailsNoFileThatWasWaitingForItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var requests atomic.Int32
		first := newRig(t, Options{MaxConnections: 1}, 200, func(ctx context.Context, off, n int64, body io.Reader) (io.Reader, error) {
			if requests.Add(1)%3 == 0 {
				return nil, unavailable(5 * time.Second)
			}
			return after(10*time.Second)(ctx, off, n, body)
		})
		second := newRig(t, Options{}, 1, after(0))
		ahead := first.Want(0, first.want.Size, Rest)
		behind := first.q.NewJob(second.blob, second.src).Want(0, 1, Mirror)
		err := errors.Join(wait(ahead), wait(behind))
		if err != nil {
			t.Error(err)
		}
	})
}
