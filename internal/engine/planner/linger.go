package planner

import (
	"context"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/prefetch"
)

const (
	maxLinger = 2 * time.Second

	// fuseSpeed is about what reads through the daemon reach, in bytes a second.
	fuseSpeed = 700e6
)

// Linger waits for a shard that a loader is about to open, if it will very soon be
// whole, and reports whether it is. The loader then gets passthrough, which
// spares a copy of every byte. It loses nothing meanwhile, since it was waiting
// for the wire, and catches up while the next shard arrives.
func (p *Planner) Linger(ctx context.Context, id cache.ID) bool {
	h := p.Objects.Join(id)
	if h == nil {
		return false
	}
	defer h.Close()
	if !p.isWorthWaitingFor(h) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, maxLinger)
	defer cancel()
	return h.Want(0, h.File.Size, prefetch.Ahead).Wait(ctx) == nil
}

// isWorthWaitingFor is true only for the next shard of a loader that takes one at a
// time. The first is never held, since it has the first tensor. The last has no
// next one to catch up behind, so it is held only if the wire outruns FUSE.
func (p *Planner) isWorthWaitingFor(h *object.Handle) bool {
	f, r := h.File, h.File.Revision
	isOnItsWay := p.Prefetch && !r.History().Windowed && p.Space.IsPromised(f)
	if !isOnItsWay || p.Objects.IsBeingRead(f.ID) {
		return false
	}
	checkpoint, _ := r.Tree().Containing(f.Path)
	i := slices.Index(checkpoint.Weights, f.File)
	if i < 1 {
		return false
	}
	previous := r.File(checkpoint.Weights[i-1])
	if !p.Loads.HasOpened(previous) || !p.Cache.Info(previous.ID).Complete {
		return false
	}
	speed := p.Queue.Stats().Speed
	if isLast := i == len(checkpoint.Weights)-1; isLast && speed <= fuseSpeed {
		return false
	}
	missing := float64(f.Size - h.Info().CachedBytes)
	return missing < speed*maxLinger.Seconds()*3/4
}
