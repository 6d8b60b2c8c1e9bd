package fusefs

import (
	"cmp"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	// readAttempts bounds how often a read awaits bytes that then prove damaged.
	readAttempts = 5

	// smallRead is the most that is read into go-fuse's own buffer. Every READ has one of
	// those from its start, however long it waits, and one that is never touched takes no memory.
	smallRead = 64 << 10
)

var readBuffers = sync.Pool{New: func() any { return new([maxRead]byte) }}

var errUnstable = errors.New("the cache file keeps being damaged; check the disk under --cache-dir or --cache-disk, and who writes there")

// Read answers in full or with an error. The kernel takes a short reply for the
// end of the file, and serves zeros after it.
func (k *kernel) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	h := k.handle(in.Fh)
	h.node.stale.Store(false) // The open of h has dropped the old pages by now.
	off := int64(in.Offset)
	n := min(int64(in.Size), h.node.size-off)
	if n <= 0 {
		return fuse.ReadResultData(nil), fuse.OK
	}
	ctx := k.request(cancel, &in.InHeader)
	defer ctx.end()
	if n > smallRead {
		// Go clears memory that it uses again, so buf may take some. Thousands of READs can wait at once.
		_ = unix.Madvise(buf[:int64(len(buf))/pageSize*pageSize], unix.MADV_DONTNEED)
	}
	isCached := in.Flags&syscall.O_DIRECT == 0
	if isCached && !h.file.own && int64(in.Size) == pageSize {
		k.followRun(h, off)
	}

	r, err := read(ctx, h.file, off, buf[:n])
	switch {
	case err != nil && h.file.own:
		return nil, fuse.EIO
	case err != nil:
		return nil, k.errno("read", h.node.path, err)
	}
	if isCached && r.fromMemory {
		h.node.hasOnlyCopy.Store(true)
	}
	return r, fuse.OK
}

func read(ctx *request, file File, off int64, buf []byte) (*reply, error) {
	for range readAttempts {
		hold, err := file.Await(ctx, off, int64(len(buf)))
		if err != nil {
			return nil, err
		}
		r := &reply{hold: hold, size: len(buf), buf: buf}
		err = r.gather(file.Local(), off)
		intact := hold.Intact(err)
		if err == nil && intact {
			return r, nil
		}
		r.Done()
		if intact {
			return nil, err
		}
	}
	return nil, errUnstable
}

// A reply keeps its hold until the kernel has copied the bytes.
type reply struct {
	hold       Hold
	size       int
	parts      [][]byte
	fromMemory bool // Some are the hold's own bytes, which the page cache does not have.

	buf    []byte         // go-fuse's.
	pooled *[maxRead]byte // In its place, for a large read of the file.
}

func piecesOf(hold Hold, size int) []Piece {
	switch hold := hold.(type) {
	case Located:
		return hold.Pieces()
	case Copy:
		return []Piece{{Size: len(hold), Bytes: hold}}
	}
	return []Piece{{Size: size}}
}

var errBadPieces = errors.New("a hold's pieces do not add up to its bytes; please report it")

// gather finds the reply's parts, and reads those that are in local.
func (r *reply) gather(local *os.File, off int64) error {
	at := 0
	for _, piece := range piecesOf(r.hold, r.size) {
		if piece.Size < 0 || piece.Size > r.size-at || piece.Bytes != nil && len(piece.Bytes) != piece.Size {
			return errBadPieces
		}
		part := piece.Bytes
		r.fromMemory = r.fromMemory || part != nil
		if part == nil {
			part = r.buffer()[at:][:piece.Size]
			if n, err := local.ReadAt(part, off+int64(at)); n < len(part) {
				return cmp.Or(err, io.ErrUnexpectedEOF)
			}
		}
		r.parts = append(r.parts, part)
		at += piece.Size
	}
	if at != r.size {
		return errBadPieces
	}
	return nil
}

func (r *reply) buffer() []byte {
	if r.size <= smallRead {
		return r.buf
	}
	if r.pooled == nil {
		r.pooled = readBuffers.Get().(*[maxRead]byte)
	}
	return r.pooled[:]
}

func (r *reply) Size() int { return r.size }

// Slices is how go-fuse finds a reply that it can send with no copy. It then does not call Bytes.
func (r *reply) Slices() ([][]byte, fuse.Status)    { return r.parts, fuse.OK }
func (r *reply) Bytes([]byte) ([]byte, fuse.Status) { return slices.Concat(r.parts...), fuse.OK }

func (r *reply) Done() {
	r.hold.Release()
	if r.pooled != nil {
		readBuffers.Put(r.pooled)
	}
}
