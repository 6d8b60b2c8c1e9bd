package store

import (
	"context"
	"io"
	"io/fs"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/prefetch"
)

// A Ref names a file in the same way on every node.
type Ref struct {
	Model, Revision, File string
	Size                  int64
}

// A PeerReader streams a range from another node, or gives nil to have it read from the source.
type PeerReader func(ctx context.Context, ref Ref, r prefetch.Request) io.ReadCloser

// A PeerRange is a run of blocks on its way to another node.
type PeerRange struct {
	handle *object.Handle
	want   *object.Want
}

// OpenForPeer opens bytes [off, off+n) of a file, which are whole blocks. It gives
// fs.ErrNotExist unless they are cached or, with fill, this node is fetching that file
// anyway. So a peer can never make it fetch, or evict, what it does not need.
func (s *Store) OpenForPeer(ref Ref, off, n int64, fill bool) (*PeerRange, error) {
	r := s.revisions.Get(ref.Model + "@" + ref.Revision)
	if r == nil || r.StartCache != nil && s.opts.StartCachePeers == nil {
		return nil, fs.ErrNotExist
	}
	f, ok := r.Find(ref.File)
	if !ok || f.Size != ref.Size {
		return nil, fs.ErrNotExist
	}
	fill = fill && r.StartCache == nil && s.fetchesAnyway(f)
	if !fill && s.cache.Info(f.ID).CachedBytes == 0 {
		return nil, fs.ErrNotExist
	}
	h, err := s.objects.Open(f)
	if err != nil {
		return nil, err
	}
	if !fill && !hasAll(h.Blob(), off, n) {
		h.Close()
		return nil, fs.ErrNotExist
	}
	return &PeerRange{h, h.Want(off, n, prefetch.Lent)}, nil
}

func (s *Store) fetchesAnyway(f revision.File) bool {
	return !f.Revision.History().Windowed && (s.space.IsPromised(f) || s.objects.IsBeingRead(f.ID))
}

// hasAll reports whether every block of a span is cached, though some may have yet to prove it.
func hasAll(blob *cache.Blob, off, n int64) bool {
	size := blob.BlockSize()
	hi := int((off + n + size - 1) / size)
	for lo := int(off / size); lo < hi; {
		first, end, checkable := blob.Gap(lo, hi, hi-lo)
		if first < end && !checkable {
			return false
		}
		lo = end
	}
	return true
}

// BlockSize is the size of every block but perhaps the file's last.
func (p *PeerRange) BlockSize() int64 { return p.handle.Blob().BlockSize() }

// Hold holds the block at off. Its bytes can be read through the hold once it is filled.
func (p *PeerRange) Hold(off int64) *cache.Hold {
	return p.handle.Blob().Hold(off, min(p.BlockSize(), p.handle.File.Size-off))
}

// Ended is closed when no more blocks will arrive.
func (p *PeerRange) Ended() <-chan struct{} { return p.want.Done() }

// Sum is the hash that the block at off had when it first arrived. Sending that,
// and not a fresh one, lets the peer catch rot on this node's disk.
func (p *PeerRange) Sum(off int64) uint64 { return p.handle.Blob().Sum(int(off / p.BlockSize())) }

// Close ends the range.
func (p *PeerRange) Close() { p.handle.Close() }
