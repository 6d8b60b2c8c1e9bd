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
	var reads atomic.Int64
	go func() {
		ticker := time.NewTicker(stalledAfter)
		defer ticker.Stop()
		for before := int64(0); ; before = reads.Load() {
			select {
			case <-ticker.C:
			case <-ctx.Done():
				return
			}
			if reads.Load() == before && t.waiting.Load() > 0 {
				stop(errStalled)
			}
		}
	}()

	// A chunk that has been read is stored, unless that fails the whole load.
	done := make([]bool, len(chunks))
	watched := slices.Clone(chunks)
	for i, c := range chunks {
		watched[i].read = func(ctx context.Context, p []byte, scratch *[]byte) error {
			err := c.read(ctx, p, scratch)
			done[i] = err == nil
			reads.Add(1)
			return err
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
