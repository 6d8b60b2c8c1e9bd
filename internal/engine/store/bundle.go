package store

// A start cache's bytes, on their way in and out.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/cespare/xxhash/v2"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/prefetch"
)

// writeBlocks is how many blocks of a bundle get their room at a time.
const writeBlocks = 8

// A bundleWriter fills a blob from its start.
type bundleWriter struct {
	ctx    context.Context
	space  *space.Manager
	handle *object.Handle

	writer *cache.Writer
	next   int   // The first block that has no room yet.
	err    error // Its own failure.
}

func (w *bundleWriter) Write(p []byte) (written int, _ error) {
	for written < len(p) && w.err == nil {
		var n int
		n, w.err = w.writeSome(p[written:])
		written += n
	}
	return written, w.err
}

func (w *bundleWriter) writeSome(p []byte) (int, error) {
	if w.writer == nil {
		if err := w.reserve(); err != nil {
			return 0, err
		}
	}
	_, room := w.writer.Remaining()
	n, err := w.writer.Write(p[:min(int64(len(p)), room)])
	if int64(n) == room {
		w.close()
	}
	return n, err
}

func (w *bundleWriter) reserve() (err error) {
	if err := context.Cause(w.ctx); err != nil {
		return err
	}
	blob := w.handle.Blob()
	blocks := int((blob.Size() + blob.BlockSize() - 1) / blob.BlockSize())
	first := w.next
	w.next = min(first+writeBlocks, blocks)
	w.writer, err = w.space.Fill(space.Range{File: w.handle.File, Blob: blob, Lo: first, Hi: w.next, Class: prefetch.Mirror})
	return err
}

func (w *bundleWriter) close() {
	if w.writer != nil {
		w.writer.Close()
		w.writer = nil
	}
}

// blame prefers the writer's own failure to what its reader made of that.
func (w *bundleWriter) blame(err error) error { return cmp.Or(w.err, err) }

// A Bundle is a start cache that is being restored. It is not evicted until Close.
type Bundle struct {
	api.StartCache
	Peer string // The node that it has just come from, if any.

	s      *Store
	use    *space.Use
	handle *object.Handle
}

// OpenStartCache gives this node's, or else fetches a peer's. It gives fs.ErrNotExist if there is none.
func (s *Store) OpenStartCache(ctx context.Context, model, id string) (*Bundle, error) {
	name := revision.StartCacheName(model, id)
	b := &Bundle{s: s}
	if !s.isUsable(s.revisions.Current(name)) {
		var err error
		b.Peer, err = s.fetchStartCache(ctx, model, id)
		if err != nil {
			return nil, err
		}
	}
	r := s.revisions.Current(name)
	if r == nil {
		return nil, fs.ErrNotExist
	}
	b.StartCache = *r.StartCache
	b.use = s.space.OpenFile(r)
	var err error
	b.handle, err = s.objects.OpenForReader(b.use.Revision.Bundle())
	if err != nil {
		b.use.End()
		return nil, err
	}
	return b, nil
}

// FetchStartCache takes a peer's, unless this node has one.
func (s *Store) FetchStartCache(ctx context.Context, model, id string) error {
	b, err := s.OpenStartCache(ctx, model, id)
	if errors.Is(err, fs.ErrNotExist) {
		return errors.New("no other node offers the start cache")
	}
	if err != nil {
		return err
	}
	b.Close()
	return s.flush()
}

// fetchStartCache waits for a fetch or a save that is under way here, so replicas that start together fetch it once.
func (s *Store) fetchStartCache(ctx context.Context, model, id string) (peer string, err error) {
	if s.opts.StartCachePeers == nil {
		return "", fs.ErrNotExist
	}
	found, peers := s.opts.StartCachePeers(ctx, model, id)
	if c := found.StartCache; len(found.Peers) == 0 || c.Model != model || c.ID != id {
		return "", fs.ErrNotExist
	}
	end, other := s.intakes.begin(revision.StartCacheName(model, id), peers)
	if other != nil {
		select {
		case <-other.done:
			return "", nil
		case <-ctx.Done():
			return "", context.Cause(ctx)
		}
	}
	defer end()
	peer = found.Peers[0].Node
	err = s.takeIn(ctx, found.StartCache, func(ctx context.Context, h *object.Handle) error {
		if err := h.Want(0, h.File.Size, prefetch.Rest).Wait(ctx); err != nil {
			return err
		}
		return s.checker.Check(ctx, h)
	})
	if err != nil {
		s.log.Warn("could not fetch a start cache", "model", model, "peer", peer, "cause", err)
		return "", fmt.Errorf("the start cache of the node %s did not arrive whole", peer)
	}
	return peer, nil
}

var errBlockDiffers = errors.New("a block fails its hash")

// Send writes the bundle, each block only once it has matched its hash. A damaged one is dropped.
func (b *Bundle) Send(ctx context.Context, w io.Writer) error {
	blob := b.handle.Blob()
	buffer := make([]byte, blob.BlockSize())
	for off := int64(0); off < b.Bytes; off += blob.BlockSize() {
		block := buffer[:min(blob.BlockSize(), b.Bytes-off)]
		if err := b.readBlock(ctx, block, off); err != nil {
			if ctx.Err() == nil {
				b.s.log.Error("a start cache was damaged, and is dropped; check the disk under --cache-dir or --cache-disk",
					"model", b.Model, "cause", err)
				blob.Discard()
			}
			return err
		}
		if _, err := w.Write(block); err != nil {
			return err
		}
	}
	b.use.Revision.Touch()
	b.use.Revision.CountStart()
	return nil
}

func (b *Bundle) readBlock(ctx context.Context, block []byte, off int64) error {
	hold, err := b.handle.Await(ctx, off, int64(len(block)), nil)
	if err != nil {
		return err
	}
	defer hold.Release()
	if _, err := hold.ReadAt(block, off); err != nil {
		return err
	}
	blob := b.handle.Blob()
	if max(xxhash.Sum64(block), 1) != blob.Sum(int(off/blob.BlockSize())) { // The cache keeps 0 to mean no hash.
		return errBlockDiffers
	}
	return nil
}

// Close ends the restore.
func (b *Bundle) Close() {
	b.handle.Close()
	b.use.End()
	if r := b.use.Revision; !b.s.isUsable(r) {
		b.s.dropStartCache(r)
	}
}
