package fusefs

import (
	"cmp"
	"errors"
	"io"
	"os"
	"path"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/hanwen/go-fuse/v2/splice"
	"golang.org/x/sys/unix"
)

func (k *kernel) Open(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if in.Flags&syscall.O_ACCMODE != syscall.O_RDONLY {
		return fuse.EROFS
	}
	n := k.node(in.NodeId)
	ctx := k.request(cancel, &in.InHeader)
	defer ctx.end()
	file, err := k.backend.Open(ctx, OpenRequest{n.path, n.version, n.whole, n.whole && in.Flags&syscall.O_DIRECT == 0})
	if err != nil {
		return k.errno("open", n.path, err)
	}
	if err = k.attach(n, file, out); err != nil {
		file.Close()
	}
	return k.errno("open", n.path, err)
}

func (k *kernel) attach(n *node, file File, out *fuse.OpenOut) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if n.whole && n.opens == 0 {
		var errno syscall.Errno
		if n.backing, errno = k.server.RegisterBackingFd(&fuse.BackingMap{Fd: int32(file.Local().Fd())}); errno != 0 {
			k.fallback.Store(new(explainBacking(errno)))
			k.log.Warn("passthrough has stopped working; reads go through the daemon", "cause", errno)
			return ErrStale
		}
	}
	n.opens++
	out.Fh = k.addHandle(&handle{node: n, file: file})
	// A node is one version, so what the kernel has cached of it never goes stale.
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH
	if n.whole {
		out.OpenFlags, out.BackingID = fuse.FOPEN_PASSTHROUGH|fuse.FOPEN_NOFLUSH, n.backing
	}
	return nil
}

func (k *kernel) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	k.mu.Lock()
	h := k.handles[in.Fh]
	n := h.node
	delete(k.handles, in.Fh)
	n.opens--
	last := n.opens == 0
	if last && n.whole {
		_ = k.server.UnregisterBackingFd(n.backing) // It fails only once the mount has gone.
	}
	k.mu.Unlock()
	defer h.file.Close()
	// The bytes of a lazy node are in the page cache twice. Keep the copy that the
	// next open will use.
	if last && k.fallback.Load() != nil {
		_ = unix.Fadvise(int(h.file.Local().Fd()), 0, 0, unix.FADV_DONTNEED) // It is only advice.
	} else if last && !n.whole {
		go k.retire(n) // A notification from inside a handler can deadlock.
	}
}

// retire has the kernel drop a lazy node whose file is now whole, and its pages with it.
func (k *kernel) retire(n *node) {
	attr, err := k.backend.Lookup(k.ctx, n.path)
	successor := k.keyOf(n.path, attr)
	dir, name := path.Split(n.path)
	k.mu.Lock()
	parent := k.byKey[nodeKey{path: strings.TrimSuffix(dir, "/"), dir: true}]
	due := err == nil && successor.whole && k.byKey[successor] == nil && parent != nil && n.opens == 0
	k.mu.Unlock()
	if due {
		k.server.EntryNotify(parent.id, name)
	}
}

var errUnstable = errors.New("the cache file keeps being damaged; check the disk under --cache-dir, and what else writes there")

// Read answers in full or with an error. The kernel takes a short reply for the
// end of the file, and serves zeros after it.
func (k *kernel) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	h := k.handle(in.Fh)
	off := int64(in.Offset)
	n := min(int64(in.Size), h.node.size-off)
	if n <= 0 {
		return fuse.ReadResultData(nil), fuse.OK
	}
	ctx := k.request(cancel, &in.InHeader)
	defer ctx.end()
	defer k.reading(h.node, off, n)()
	if int(in.Size) == os.Getpagesize() && in.Flags&syscall.O_DIRECT == 0 {
		if err := k.pushAhead(ctx, h, off); err != nil {
			return nil, k.errno("read", h.node.path, err)
		}
	}
	for range 5 {
		hold, err := h.file.Await(ctx, off, n)
		if err != nil {
			return nil, k.errno("read", h.node.path, err)
		}
		result, err := load(h.file.Local(), off, buf[:n], hold)
		intact := hold.Intact(err)
		if err == nil && intact {
			return result, fuse.OK
		}
		if result.Done(); intact {
			return nil, k.errno("read", h.node.path, err)
		}
	}
	return nil, k.errno("read", h.node.path, errUnstable)
}

// A reply holds its bytes until the kernel has copied them: a pipe has references
// to the cache file's pages, not a copy.
type reply struct {
	data []byte
	hold Hold
}

func (r *reply) Size() int                          { return len(r.data) }
func (r *reply) Bytes([]byte) ([]byte, fuse.Status) { return r.data, fuse.OK }
func (r *reply) Done()                              { r.hold.Release() }

type pipedReply struct {
	reply
	pipe *splice.Pair
}

// Stateful is how go-fuse finds a reply that it can splice.
func (r *pipedReply) Stateful() (fd uintptr, size int) { return r.pipe.ReadFd(), r.Size() }

func (r *pipedReply) Bytes([]byte) ([]byte, fuse.Status) {
	if n, err := r.pipe.Read(r.data); err != nil || n != len(r.data) {
		return nil, fuse.EIO
	}
	return r.data, fuse.OK
}

func (r *pipedReply) Done() {
	splice.Done(r.pipe)
	r.reply.Done()
}

// minSplice is the size below which a copy costs less than a pipe.
const minSplice = 32 << 10

// load takes len(buf) bytes from f, by splice if it can. It fills the pipe itself,
// because go-fuse would send a short reply for a short file. The result needs its
// Done even after an error.
func load(f *os.File, off int64, buf []byte, hold Hold) (fuse.ReadResult, error) {
	if bytes, ok := hold.(Copy); ok {
		return &reply{bytes, hold}, nil
	}
	if len(buf) >= minSplice {
		if pipe, err := splice.Get(); err == nil {
			if pipe.Grow(len(buf)+os.Getpagesize()) == nil {
				if n, _ := pipe.LoadFromAt(f.Fd(), len(buf), off); n == len(buf) {
					return &pipedReply{reply{buf, hold}, pipe}, nil
				}
			}
			splice.Done(pipe)
		}
	}
	n, err := f.ReadAt(buf, off)
	if n == len(buf) {
		return &reply{buf, hold}, nil
	}
	return &reply{hold: hold}, cmp.Or(err, io.ErrUnexpectedEOF)
}
