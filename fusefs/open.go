package fusefs

// The kernel refuses cached and passthrough opens of one inode at once, but lets it change its
// mode while it has none. So the first open chooses, and those that join it follow.

import (
	"context"
	"errors"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	// openAttempts bounds how often an open finds that its node's mode has just changed.
	openAttempts = 5
	// pageSamples is how many pages are looked for, to tell whether the kernel still has a file.
	pageSamples = 8
)

// A handle is one open of a file or a folder.
type handle struct {
	node    *node
	entries []Attr // A folder's, as they were at its first READDIR.

	file  *sharedFile
	reply fuse.OpenOut
	runs  pageRuns
}

// A sharedFile is closed with the last handle that reads through it.
type sharedFile struct {
	File
	own     bool // It is no reader's, so its reads may fail and harm nobody.
	handles atomic.Int32
}

func (f *sharedFile) release() {
	if f.handles.Add(-1) == 0 {
		f.Close()
	}
}

var errOtherMode = errors.New("the file is open in the other mode")

func (k *kernel) Open(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if in.Flags&syscall.O_ACCMODE != syscall.O_RDONLY {
		return fuse.EROFS
	}
	if view := k.viewBeingOpened(in.Pid); view != nil {
		view.taken.Store(true)
		*out = view.handle.reply
		return fuse.OK
	}
	n := k.node(in.NodeId)
	ctx := k.request(cancel, &in.InHeader)
	defer ctx.end()
	by := openerOf(in.Caller)
	for range openAttempts {
		h, err := k.open(ctx, n, by, in.Flags&syscall.O_DIRECT != 0)
		if err == nil {
			*out = h.reply
			return fuse.OK
		}
		if !errors.Is(err, errOtherMode) {
			return k.errno("open", n.path, err)
		}
	}
	k.retire(n)
	return k.errno("open", n.path, ErrStale) // The kernel looks the path up again, and gets a new node.
}

// open gives errOtherMode if it is worth another try.
func (k *kernel) open(ctx context.Context, n *node, by Opener, direct bool) (*handle, error) {
	passthrough := k.choosesPassthrough(n, direct)
	file, err := k.backend.Open(ctx, OpenRequest{
		Path: n.path, Version: n.version, Sealed: passthrough, Warm: passthrough && !direct, Direct: direct, By: by,
	})
	if passthrough && errors.Is(err, ErrStale) { // It may only have been evicted or damaged since the lookup.
		return nil, k.forgoPassthrough(n)
	}
	if err != nil {
		return nil, err
	}
	h, err := k.join(n, &sharedFile{File: file}, passthrough)
	if errno, refused := errors.AsType[syscall.Errno](err); refused {
		k.noPassthrough.Store(new(explainBacking(errno)))
		k.log.Warn("passthrough has stopped working; reads go through the daemon", "cause", errno)
		return nil, errOtherMode
	}
	return h, err
}

// choosesPassthrough keeps a file in cached mode while the kernel has its only copy in memory there.
func (k *kernel) choosesPassthrough(n *node, direct bool) bool {
	n.mu.Lock()
	isOpen, isPassedThrough, whole := n.opens > 0, n.backing != 0, n.whole
	n.mu.Unlock()
	if isOpen {
		return isPassedThrough
	}
	if !whole || !k.hasPassthrough() {
		return false
	}
	return direct || n.stale.Load() || !n.hasOnlyCopy.Load() || !k.hasPages(n)
}

// hasPages reports whether the kernel has most of a node's pages. Asking locks none of them.
func (k *kernel) hasPages(n *node) bool {
	found := 0
	for i := range int64(pageSamples) {
		got, _ := k.conn.InodeRetrieveCache(n.id, n.size*(2*i+1)/(2*pageSamples), make([]byte, 1))
		found += got
	}
	return found > pageSamples/2
}

// forgoPassthrough gives the error of an open whose file cannot be sealed after all.
func (k *kernel) forgoPassthrough(n *node) error {
	n.mu.Lock()
	n.whole = false
	isPassedThrough := n.backing != 0
	n.mu.Unlock()
	if !isPassedThrough {
		return errOtherMode
	}
	k.retire(n)
	return ErrStale
}

// join makes a handle, which takes over file. The first open by passthrough registers the backing file.
func (k *kernel) join(n *node, file *sharedFile, passthrough bool) (*handle, error) {
	file.handles.Add(1)
	reply, err := k.countOpen(n, file, passthrough)
	if err != nil {
		file.release()
		return nil, err
	}
	h := &handle{node: n, file: file, reply: reply}
	h.reply.Fh = k.addHandle(h)
	return h, nil
}

func (k *kernel) countOpen(n *node, file File, passthrough bool) (reply fuse.OpenOut, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.opens > 0 && passthrough != (n.backing != 0) {
		return reply, errOtherMode
	}
	if passthrough && n.opens == 0 {
		backing, errno := k.conn.RegisterBackingFd(&fuse.BackingMap{Fd: int32(file.Local().Fd())})
		if errno != 0 {
			return reply, errno
		}
		n.backing = backing
		n.hasOnlyCopy.Store(false) // The kernel drops the node's pages at such an open.
	}
	n.opens++

	reply = fuse.OpenOut{OpenFlags: fuse.FOPEN_NOFLUSH, BackingID: n.backing}
	switch {
	case passthrough:
		reply.OpenFlags |= fuse.FOPEN_PASSTHROUGH
	case !n.stale.Load():
		reply.OpenFlags |= fuse.FOPEN_KEEP_CACHE
	}
	return reply, nil
}

// countRelease undoes countOpen, and reports whether that was the node's last open.
func (k *kernel) countRelease(n *node) (last bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.opens--
	if n.opens == 0 && n.backing != 0 {
		_ = k.conn.UnregisterBackingFd(n.backing) // It fails only once the mount has gone.
		n.backing = 0
	}
	return n.opens == 0
}

func (k *kernel) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	h := k.removeHandle(in.Fh)
	defer h.file.release()
	h.runs.close()
	// Bytes that were read from the cache file through its pages are in memory twice. With passthrough,
	// the next open drops the node's copy. Without, that is the one which the next open will use.
	if k.countRelease(h.node) && !k.hasPassthrough() {
		_ = unix.Fadvise(int(h.file.Local().Fd()), 0, 0, unix.FADV_DONTNEED) // It is only advice.
	}
}
