package catalog

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/origin"
)

// A lister is a source of one file, which it lists once answer has returned nil.
type lister struct {
	origin.Source
	answer func(context.Context) error
}

func (*lister) ID() string { return "lister" }

func (l *lister) List(ctx context.Context, _ string) iter.Seq2[origin.Entry, error] {
	return func(yield func(origin.Entry, error) bool) { yield(origin.Entry{Name: "w"}, l.answer(ctx)) }
}

const testPatience = 2 * time.Minute

func openLister(t *testing.T, answer func(context.Context) error) *Catalog {
	t.Helper()
	roots := []Root{{Source: &lister{answer: answer}}}
	c, err := Open(Options{Roots: roots, TTL: time.Minute, Patience: testPatience, File: t.TempDir() + "/db", Log: slog.Default()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	return c
}

func waitFor(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func TestASlowListingGetsAllOfThePatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := openLister(t, func(ctx context.Context) error { return waitFor(ctx, testPatience-time.Second) })
		if err := c.Check(t.Context()); err != nil {
			t.Errorf("the check at start: %v", err)
		}
		if _, err := c.List(t.Context(), "m"); err != nil {
			t.Errorf("a listing: %v", err)
		}
	})
}

func TestEachPageOfAListingGetsThePatienceAnew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := openLister(t, func(ctx context.Context) error {
			for range 3 {
				if err := waitFor(ctx, testPatience-time.Second); err != nil {
					return err
				}
				origin.Progress(ctx)
			}
			return nil
		})
		if _, err := c.List(t.Context(), "m"); err != nil {
			t.Error(err)
		}
	})
}

func TestASilentListingEndsWithThePatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, began := openLister(t, func(ctx context.Context) error { return waitFor(ctx, time.Hour) }), time.Now()
		if _, err := c.List(t.Context(), "m"); err == nil || time.Since(began) != testPatience {
			t.Errorf("after %v: %v", time.Since(began), err)
		}
	})
}

func TestASecondListingRacesOneOnADeadConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		source := &lister{answer: func(ctx context.Context) error {
			if calls.Add(1) == 1 {
				return waitFor(ctx, time.Hour)
			}
			return nil
		}}
		c, began, entries := openLister(t, source.answer), time.Now(), 0
		for _, err := range c.raced(t.Context(), source.List, "m") {
			if err != nil {
				t.Error(err)
			}
			entries++
		}
		if entries != 1 || time.Since(began) != longestUnraced {
			t.Errorf("%d entries after %v", entries, time.Since(began))
		}
	})
}

func TestADelayBeyondThePatienceReachesTheCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := openLister(t, func(context.Context) error { return &origin.Error{Cause: "rate limit", Busy: true, After: time.Hour} })
		began := time.Now()
		_, _, err := c.Model(t.Context(), "m", ToTake)
		limit, ok := errors.AsType[*origin.Error](err)
		if !ok || !limit.Busy || limit.After != time.Hour || time.Since(began) > 0 {
			t.Errorf("after %v: %v", time.Since(began), err)
		}
	})
}
