package gpuload

// Only a few loads fill at once, which bounds their buffers. One whose source has stopped
// sending must not keep the others waiting, so it waits for its bytes without a turn.

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"
)

const (
	maxLoads = 2
	// stalledAfter is how long a load may finish no chunk, and keep its turn from another.
	stalledAfter = 500 * time.Millisecond
)

var errStalled = errors.New("the load has given up its turn")

type turns struct {
	taken   chan struct{}
	waiting atomic.Int64
}

func (t *turns) take(ctx context.Context) error {
	t.waiting.Add(1)
	defer t.waiting.Add(-1)
	select {
	case t.taken <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// fill is the function fill, in as many turns as it takes.
func (t *turns) fill(ctx context.Context, a arena, chunks []chunk) error {
	for {
		if err := t.take(ctx); err != nil {
			return err
		}
		var err error
		chunks, err = t.fillUntilStalled(ctx, a, chunks)
		<-t.taken
		if !errors.Is(err, errStalled) {
			return err
		}
		if len(chunks) > 0 && chunks[0].await != nil {
			if err := chunks[0].await(ctx); err != nil {
				return err
			}
		}
	}
}

// fillUntilStalled gives the chunks that are left.
func (t *turns) fillUntilStalled(ctx context.Context, a arena, chunks []chunk) (left []chunk, err error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var finished atomic.Int64
	go func() {
		ticker := time.NewTicker(stalledAfter)
		defer ticker.Stop()
		for before := int64(0); ; before = finished.Load() {
			select {
			case <-ticker.C:
			case <-ctx.Done():
				return
			}
			if finished.Load() == before && t.waiting.Load() > 0 {
				stop(errStalled)
			}
		}
	}()

	// A stall hides the other lanes' errors, so a chunk is done only once it is stored.
	done := make([]bool, len(chunks))
	watched := slices.Clone(chunks)
	for i := range watched {
		watched[i].stored = func() {
			done[i] = true
			finished.Add(1)
		}
	}
	err = fill(ctx, a, watched)
	for i, c := range chunks {
		if !done[i] {
			left = append(left, c)
		}
	}
	return left, err
}
