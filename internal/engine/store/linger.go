package store

import (
	"context"
	"slices"
	"time"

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
func (s *Store) Linger(ctx context.Context, p string, a Attr) bool {
	src, key := s.catalog.Locate(p)
	if src == nil || a.Dir || a.Whole {
		return false
	}
	s.mu.Lock()
	o := s.objects[blobID(src.ID(), key, a.Version, a.Size)]
	if o == nil || !s.worthWaitingFor(o) {
		s.mu.Unlock()
		return false
	}
	o.refs++
	s.mu.Unlock()
	defer s.release(o)
	ctx, cancel := context.WithTimeout(ctx, maxLinger)
	defer cancel()
	return s.wait(ctx, o, o.job.Want(0, a.Size, prefetch.Ahead)) == nil
}

// worthWaitingFor is true only for the next shard of a loader that takes one at a
// time. The first is never held, since it has the first tensor. The last has no
// next one to catch up behind, so it is held only if the wire outruns FUSE.
func (s *Store) worthWaitingFor(o *object) bool {
	e, f := o.use().e, o.use().file
	checkpoint, _ := e.arranged().Containing(f.Path)
	i := slices.Index(checkpoint.Weights, f)
	if i < 1 || o.readers > 0 || !s.prefetch || e.Windowed || e.promised[o.id] == 0 {
		return false
	}
	previous, speed := checkpoint.Weights[i-1].Path, s.queue.Stats().Speed
	missing := float64(o.size - s.cache.Info(o.id).CachedBytes)
	return e.load.HasOpened(previous, time.Now()) && s.cache.Info(e.ids[previous]).Complete &&
		missing < speed*maxLinger.Seconds()*3/4 && (i < len(checkpoint.Weights)-1 || speed > fuseSpeed)
}
