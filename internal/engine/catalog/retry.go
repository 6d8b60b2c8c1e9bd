package catalog

// How long a source is waited for, and how often it is asked.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"sync"
	"time"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/util/backoff"
)

const (
	attempts = 3 // Of a listing that fails outright.
	// longestUnraced is the longest that a silent listing is left to itself.
	longestUnraced = 10 * time.Second
)

// An attemptFunc makes one attempt, and calls alive at each sign of life.
type attemptFunc func(ctx context.Context, alive func()) error

// retry makes a few attempts, and more while the source only asks for a pause.
// It gives up once patience has passed with no sign of life, which is a call of
// alive or of origin.Progress. A pause that would outlast that is the caller's to wait out.
func (c *Catalog) retry(ctx context.Context, patience time.Duration, failed func(error), attempt attemptFunc) error {
	deadline := time.Now().Add(patience)
	var refusal error // The last try's, if that asked for a pause.
	for n := 1; ; n++ {
		err := untilSilent(ctx, time.Until(deadline), patience, attempt)
		if err == nil || errors.Is(err, fs.ErrNotExist) || origin.IsPermanent(err) {
			return err
		}
		failed(err)
		if refusal != nil && !time.Now().Before(deadline) {
			return refusal // This try had only what was left of the patience.
		}
		refusal = nil
		pause := backoff.Source.Pause(n)
		if e, ok := errors.AsType[*origin.Error](err); ok && e.Busy {
			refusal = err
			pause = max(pause, e.After)
		} else if n >= attempts {
			return err
		}
		if pause > time.Until(deadline) || !backoff.Sleep(ctx, pause) {
			return err
		}
	}
}

// untilSilent ends attempt if its first sign of life takes longer than left, or any other longer than patience.
func untilSilent(ctx context.Context, left, patience time.Duration, attempt attemptFunc) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(left, func() {
		cancel(fmt.Errorf("no answer for %v; check the endpoint and the network, or raise --read-timeout", patience))
	})
	defer timer.Stop()
	alive := func() { timer.Reset(patience) }
	return attempt(origin.WithProgress(ctx, alive), alive)
}

// A listFunc is a source's List or ListTree.
type listFunc = func(ctx context.Context, dir string) iter.Seq2[origin.Entry, error]

// raced lists dir, and lists it again beside that if it stays silent: its connection may be
// dead, or the source merely slow. The first to show a sign of life is the one that is read.
func (c *Catalog) raced(ctx context.Context, list listFunc, dir string) iter.Seq2[origin.Entry, error] {
	return func(yield func(origin.Entry, error) bool) {
		var mu sync.Mutex
		var leader context.Context
		race, decide := context.WithCancel(ctx)
		defer decide()
		run := func() {
			own, cancel := context.WithCancel(ctx)
			defer cancel()
			stayIn := context.AfterFunc(race, cancel)
			leads := func() bool {
				mu.Lock()
				defer mu.Unlock()
				if leader == nil {
					leader = own
					stayIn()
					decide()
				}
				return leader == own
			}
			progress := func() {
				if leads() {
					origin.Progress(ctx)
				}
			}
			for e, err := range list(origin.WithProgress(own, progress), dir) {
				if !leads() || !yield(e, err) {
					return
				}
			}
			leads() // An empty folder is an answer too.
		}
		var second sync.WaitGroup
		defer second.Wait()
		second.Go(func() {
			select {
			case <-time.After(min(c.opts.Patience/3, longestUnraced)):
				run()
			case <-race.Done():
			}
		})
		run()
	}
}
