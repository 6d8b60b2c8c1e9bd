package gpuload

// Only a few scans read at once, which bounds their buffers. One whose source has stopped
// sending must not keep the others waiting, so it waits for its bytes without a turn.

import (
	"context"
	"sync/atomic"
	"time"
)

const (
	maxScans = 2
	lanes    = 8 // The spans that a scan reads at once, each into a buffer of its own.
	// stalledAfter is how long a source or a device may make no progress, and keep others waiting.
	stalledAfter = 500 * time.Millisecond
)

type turns struct {
	taken   chan struct{}
	waiting atomic.Int64
}

func (t *turns) take(ctx context.Context) bool {
	t.waiting.Add(1)
	defer t.waiting.Add(-1)
	select {
	case t.taken <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// run reads for a scan's ranks until ctx ends, in as many turns as it takes.
func (t *turns) run(ctx context.Context, s *scan) {
	s.awaitWork(ctx)
	s.muster(ctx)
	for {
		s.awaitWork(ctx)
		if ctx.Err() != nil || !t.take(ctx) {
			return
		}
		stalled := t.readUntilStalled(ctx, s)
		<-t.taken
		if stalled {
			awaitSource(ctx, s)
		}
	}
}

// readUntilStalled is one turn. It also ends when no rank wants a span.
func (t *turns) readUntilStalled(ctx context.Context, s *scan) (stalled bool) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ticker := time.NewTicker(stalledAfter)
	defer ticker.Stop()

	var spare [][]byte
	finished := make(chan []byte)
	reading := 0
	progressed := false
	for {
		for reading < lanes && ctx.Err() == nil {
			c := s.claim()
			if c == nil {
				break
			}
			if len(spare) == 0 {
				spare = append(spare, make([]byte, spanBytes))
			}
			buf := spare[0]
			spare = spare[1:]
			reading++
			go func() {
				readSpan(ctx, s, c, buf)
				finished <- buf
			}()
		}
		if reading == 0 {
			return stalled
		}
		select {
		case buf := <-finished:
			spare = append(spare, buf)
			reading--
			progressed = true
		case <-s.changed:
		case <-ticker.C:
			if !progressed && t.waiting.Load() > 0 {
				stalled = true
				stop()
			}
			progressed = false
		}
	}
}

// readSpan reads what the ranks want of a span, and delivers it.
func readSpan(ctx context.Context, s *scan, c *claim, buf []byte) {
	for _, e := range c.extents() {
		err := s.files[c.file].ReadAt(ctx, buf[e.off-c.off:e.end-c.off], e.off)
		if err != nil && ctx.Err() != nil {
			s.giveBack(c)
			return
		}
		if err != nil {
			c.fail(err)
			return
		}
	}
	for _, share := range c.shares {
		s.deliver(c, share, buf)
	}
}

// awaitSource returns once the last byte that is wanted of the next span has come. It holds no buffer.
func awaitSource(ctx context.Context, s *scan) {
	c := s.claim()
	if c == nil {
		return
	}
	extents := c.extents()
	last := extents[len(extents)-1].end - 1
	err := s.files[c.file].ReadAt(ctx, make([]byte, 1), last)
	if err != nil {
		c.fail(err)
		return
	}
	s.giveBack(c)
}
