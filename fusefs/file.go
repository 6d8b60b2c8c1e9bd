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
	direct := in.Flags&syscall.O_DIRECT != 0
	file, err := k.backend.Open(ctx, OpenRequest{Path: n.path, Version: n.version, Sealed: n.whole, Warm: n.whole && !direct})
	if err != nil {
		return k.errno("open", n.path, err)
	}
	backing, errno := k.countOpen(n, file)
	if errno != 0 {
		file.Close()
		k.noPassthrough.Store(new(explainBacking(errno)))
		k.log.Warn("passthrough has stopped working; reads go through the daemon", "cause", errno)
		return k.errno("open", n.path, ErrStale) // The kernel looks the path up again, and gets a lazy node.
	}

	out.Fh = k.addHandle(&handle{node: n, file: file})
	if n.whole {
		out.OpenFlags = fuse.FOPEN_PASSTHROUGH | fuse.FOPEN_NOFLUSH
		out.BackingID = backing
	} else {
		// A node is one version, so what the kernel has cached of it never goes stale.
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH
	}
	return fuse.OK
}

// countOpen counts an open of n. The first open of a whole node registers its backing file.
func (k *kernel) countOpen(n *node, file File) (backing int32, errno syscall.Errno) {
	n.opening.Lock()
	defer n.opening.Unlock()
	if n.whole && n.opens == 0 {
		n.backing, errno = k.conn.RegisterBackingFd(&fuse.BackingMap{Fd: int32(file.Local().Fd())})
		if errno != 0 {
			return 0, errno
		}
	}
	n.opens++
	return n.backing, 0
}

// countRelease undoes countOpen, and reports whether that was the node's last open.
func (k *kernel) countRelease(n *node) (last bool) {
	n.opening.Lock()
	defer n.opening.Unlock()
	n.opens--
	if n.whole && n.opens == 0 {
		_ = k.conn.UnregisterBackingFd(n.backing) // It fails only once the mount has gone.
	}
	return n.opens == 0
}

func (n *node) isOpen() bool {
	n.opening.Lock()
	defer n.opening.Unlock()
	return n.opens > 0
}

func (k *kernel) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	h := k.removeHandle(in.Fh)
	defer h.file.Close()
	if !k.countRelease(h.node) {
		return
	}
	// The bytes of a lazy node are in the page cache twice: as the node's, and as the
	// cache file's. Keep the copy that the next open will use.
	switch {
	case !k.hasPassthrough():
		_ = unix.Fadvise(int(h.file.Local().Fd()), 0, 0, unix.FADV_DONTNEED) // It is only advice.
	case !h.node.whole:
		go k.retire(h.node) // A notification from inside a handler can deadlock.
	}
}

// retire has the kernel drop a lazy node whose file is now whole, and its pages with it.
func (k *kernel) retire(n *node) {
	attr, err := k.backend.Lookup(k.ctx, n.path)
	if err != nil {
		return
	}
	successor := k.keyOf(n.path, attr)
	if !successor.whole || n.isOpen() {
		return
	}
	dir, name := path.Split(n.path)
	k.mu.Lock()
	parent := k.byKey[nodeKey{path: strings.TrimSuffix(dir, "/"), dir: true}]
	replaced := k.byKey[successor] != nil // Then a lookup has taken the name from n already.
	k.mu.Unlock()
	if parent != nil && !replaced {
		k.conn.EntryNotify(parent.id, name)
	}
}

// readAttempts bounds how often a read awaits bytes that then prove damaged.
const readAttempts = 5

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
	done := h.node.reads.begin(off, n)
	defer done()
	onePage := int64(in.Size) == pageSize
	if onePage && in.Flags&syscall.O_DIRECT == 0 {
		if err := k.pushAhead(ctx, h, off); err != nil {
			return nil, k.errno("read", h.node.path, err)
		}
	}
	for range readAttempts {
		hold, err := h.file.Await(ctx, off, n)
		if err != nil {
			return nil, k.errno("read", h.node.path, err)
		}
		result, err := load(h.file.Local(), off, buf[:n], hold)
		intact := hold.Intact(err)
		if err == nil && intact {
			return result, fuse.OK
		}
		result.Done()
		if intact {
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
		if pipe := fillPipe(f, off, len(buf)); pipe != nil {
			return &pipedReply{reply{buf, hold}, pipe}, nil
		}
	}
	n, err := f.ReadAt(buf, off)
	if n == len(buf) {
		return &reply{buf, hold}, nil
	}
	return &reply{hold: hold}, cmp.Or(err, io.ErrUnexpectedEOF)
}

// fillPipe gives a pipe that has all n bytes, or nil.
func fillPipe(f *os.File, off int64, n int) *splice.Pair {
	pipe, err := splice.Get()
	if err != nil {
		return nil
	}
	if pipe.Grow(n+os.Getpagesize()) == nil {
		if loaded, _ := pipe.LoadFromAt(f.Fd(), n, off); loaded == n {
			return pipe
		}
	}
	splice.Done(pipe)
	return nil
}
