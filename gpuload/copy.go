package gpuload

// A copy between tiers reads straight into the stages of its destination. It needs no
// other buffer, and so no turn.

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
)

// gpuReads is how many reads of one GPU may be under way. Each holds a stage of another
// device, so a GPU that hangs still leaves that device some.
const gpuReads = gpuStages / 2

// copyArena fills to's arena from from's, and seals it.
func copyArena(ctx context.Context, from, to *resident) error {
	staging := to.tier.staging
	if err := staging.enter(to.arena); err != nil {
		return err
	}
	defer staging.leave(to.arena)

	group, copying := errgroup.WithContext(ctx)
	group.SetLimit(cap(staging.free))
	for off := int64(0); off < from.table.size && copying.Err() == nil; off += stageBytes {
		group.Go(func() error { return copyPiece(copying, from, to, off) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return to.arena.seal()
}

// An unreadableError says that the source of a copy has failed, as a GPU's arena does once its helper has died.
type unreadableError struct{ error }

func (e unreadableError) Unwrap() error { return e.error }

func copyPiece(ctx context.Context, from, to *resident, off int64) error {
	taken, err := beginRead(ctx, from.tier.reads, to.tier.staging)
	if err != nil {
		return err
	}
	defer to.tier.staging.put(taken)
	n := min(stageBytes, from.table.size-off)
	err = from.arena.readAt(taken.buffer()[:n], off)
	from.tier.reads.Release(1)
	if err != nil {
		return unreadableError{err}
	}
	return to.arena.store(taken, off, n)
}

// beginRead takes one of the source's reads, and a stage. It keeps neither while the other's device is stalled.
func beginRead(ctx context.Context, reads *semaphore.Weighted, to *staging) (stage, error) {
	for {
		if reads.Acquire(ctx, 1) != nil {
			return nil, context.Cause(ctx)
		}
		taken, err := to.take(ctx)
		if err == nil {
			return taken, nil
		}
		reads.Release(1)
		if !errors.Is(err, errDeviceStalled) {
			return nil, err
		}
		if err := to.awaitRecovery(ctx); err != nil {
			return nil, err
		}
	}
}
