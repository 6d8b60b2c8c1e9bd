package store

import (
	"cmp"
	"context"
	"io"
	"io/fs"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/prefetch"
)

// A Ref names a file in the same way on every node.
type Ref struct {
	Model, Revision, File string
	Size                  int64
}

// A PeerReader streams a range from another node, or gives nil to have it read
// from the source.
type PeerReader func(ctx context.Context, ref Ref, r prefetch.Request) io.ReadCloser

// A Loan is a run of blocks on its way to another node.
type Loan struct {
	s    *Store
	o    *object
	want *prefetch.Want
}

// Lend opens bytes [off, off+n) of a file, which are whole blocks, for a peer. It
// gives fs.ErrNotExist unless they are cached or, with fill, this node is fetching
// that file anyway. So a peer can never make it fetch, or evict, what it does not need.
func (s *Store) Lend(ref Ref, off, n int64, fill bool) (*Loan, error) {
	s.mu.Lock()
	e := s.entries[ref.Model+"@"+ref.Revision]
	var o *object
	var err error
	if e != nil {
		f, ok := model.Find(e.Files, ref.File)
		id := e.ids[ref.File]
		fill = fill && !e.Windowed && (e.promised[id] > 0 || s.objects[id] != nil && s.objects[id].readers > 0)
		if ok && f.Size == ref.Size && (fill || s.cache.Info(id).CachedBytes > 0) {
			o, err = s.acquire(e, f)
		}
	}
	s.mu.Unlock()
	if o == nil {
		return nil, cmp.Or(err, fs.ErrNotExist)
	}
	size := o.blob.BlockSize()
	for lo, hi := int(off/size), int((off+n+size-1)/size); lo < hi && !fill; {
		first, end, checkable := o.blob.Gap(lo, hi, hi-lo)
		if lo = end; first < end && !checkable {
			s.release(o)
			return nil, fs.ErrNotExist
		}
	}
	return &Loan{s, o, o.job.Want(off, n, prefetch.Lent)}, nil
}

// BlockSize is the size of every block but perhaps the file's last.
func (l *Loan) BlockSize() int64 { return l.o.blob.BlockSize() }

// Hold holds the block at off. Its bytes can be read from Local once the hold is filled.
func (l *Loan) Hold(off int64) *cache.Hold {
	return l.o.blob.Hold(off, min(l.BlockSize(), l.o.size-off))
}

// Ended is closed when no more blocks will arrive.
func (l *Loan) Ended() <-chan struct{} { return l.want.Done() }

// Sum is the hash that the block at off had when it first arrived. Sending that,
// and not a fresh one, lets the peer catch rot on this node's disk.
func (l *Loan) Sum(off int64) uint64 { return l.o.blob.Sum(int(off / l.BlockSize())) }

// Local is the cache file.
func (l *Loan) Local() io.ReaderAt { return l.o.blob.File() }

// Close ends the loan.
func (l *Loan) Close() {
	l.want.Drop()
	l.s.release(l.o)
}
