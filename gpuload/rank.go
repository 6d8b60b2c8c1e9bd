package gpuload

// One arena's side of a scan.

import (
	"context"
	"sync"
)

// A rank is an arena that is being filled from files. A whole checkpoint is the only rank of its slicing.
type rank struct {
	arena   arena
	staging *staging
	parts   [][]part // By file.
	ranks   int      // In its slicing.

	ctx         context.Context // Ends when the load is cancelled or has failed.
	fail        context.CancelCauseFunc
	staged      chan struct{}  // Closed when the last piece is in a stage.
	interrupted chan struct{}  // Signalled when the scan has paused the rank.
	writing     sync.WaitGroup // Deliveries and stores that are under way.

	progress // Guarded by the scan's lock.
}

// fill writes the parts to r's arena, and seals it.
func (s *scan) fill(ctx context.Context, r *resident, parts [][]part, ranks int) error {
	staging := r.tier.staging
	if err := staging.enter(r.arena); err != nil {
		return err
	}
	defer staging.leave(r.arena)

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	joined := &rank{
		arena: r.arena, staging: staging, parts: parts, ranks: ranks,
		ctx: ctx, fail: fail, staged: make(chan struct{}), interrupted: make(chan struct{}, 1),
	}
	s.join(joined)
	joined.follow(s)
	s.leave(joined)
	if ctx.Err() != nil { // Only now, since the last store can fail too.
		return context.Cause(ctx)
	}
	return r.arena.seal()
}

// follow returns when every piece is staged, or the load has ended. It waits out the stalls of its device.
func (r *rank) follow(s *scan) {
	for {
		select {
		case <-r.staged:
			return
		case <-r.ctx.Done():
			return
		case <-r.interrupted:
		}
		if r.staging.awaitRecovery(r.ctx) != nil {
			return
		}
		s.resume(r)
	}
}

// write copies pieces out of buf, which has the file's bytes from offset base on, and starts their stores.
// It stops early if the device has stalled or the load has ended, and counts the pieces that it has staged.
func (r *rank) write(pieces []piece, buf []byte, base int64) int {
	for i, p := range pieces {
		if r.ctx.Err() != nil {
			return i
		}
		taken, err := r.staging.take(r.ctx)
		if err != nil {
			return i
		}
		p.gather(taken.buffer(), buf, base)
		r.writing.Go(func() {
			defer r.staging.put(taken)
			if err := r.arena.store(taken, p.to+p.first, p.end-p.first); err != nil {
				r.fail(err)
			}
		})
	}
	return len(pieces)
}
