package fusefs

import (
	"cmp"
	"path"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/hanwen/go-fuse/v2/fuse"
)

// attrTTL can be long, because a node's attributes never change.
const attrTTL = 24 * time.Hour

// kernel holds the handlers, so that they are not among Mount's methods.
type kernel struct {
	fuse.RawFileSystem
	*Mount
}

// A nodeKey is all that must stay the same for the life of an inode.
type nodeKey struct {
	path    string
	dir     bool
	version string
}

// A node is an inode of the kernel's.
type node struct {
	nodeKey
	id      uint64
	size    int64
	modTime time.Time
	lookups uint64 // As the kernel counts them.

	stale       atomic.Bool // Its pages may be of an earlier epoch, so each open has them dropped.
	hasOnlyCopy atomic.Bool // Its pages were filled with bytes that the cache file's pages never had.

	mu      sync.Mutex // Guards the fields below, and is held while the backing file is registered.
	epoch   int
	whole   bool // The last lookup expected a sealed open to succeed.
	opens   int
	backing int32 // The registration that all of its opens share, or zero if they are not by passthrough.
}

func (k *kernel) node(id uint64) *node {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.nodes[id]
}

func (k *kernel) handle(id uint64) *handle {
	found, _ := k.handles.Load(id)
	return found.(*handle)
}

func (k *kernel) addHandle(h *handle) uint64 {
	id := k.lastID.Add(1)
	k.handles.Store(id, h)
	return id
}

func (k *kernel) removeHandle(id uint64) *handle {
	found, _ := k.handles.LoadAndDelete(id)
	return found.(*handle)
}

func (k *kernel) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if len(name) > 255 {
		return fuse.Status(syscall.ENAMETOOLONG)
	}
	if view := k.viewBeingOpened(in.Pid); view != nil && name == viewName(view.handle.node) {
		k.mu.Lock()
		view.handle.node.lookups++
		k.mu.Unlock()
		k.fillEntry(view.handle.node, out)
		return fuse.OK
	}
	p := path.Join(k.node(in.NodeId).path, name)
	ctx := k.request(cancel, in)
	defer ctx.end()
	attr, err := k.backend.Lookup(ctx, p)
	if err != nil {
		return k.errno("lookup", p, err)
	}
	k.fillEntry(k.lookUpNode(cmp.Or(attr.SameAs, p), attr), out)
	return fuse.OK
}

func (k *kernel) fillEntry(n *node, out *fuse.EntryOut) {
	out.NodeId = n.id
	k.fill(n, &out.Attr)
	out.SetAttrTimeout(attrTTL)
	if n.dir {
		out.SetEntryTimeout(time.Duration(k.folderTTL.Load()))
	}
}

// lookUpNode gives the node that a path leads to now, and counts a lookup of it.
func (k *kernel) lookUpNode(p string, attr Attr) *node {
	for {
		n := k.findOrAdd(p, attr)
		if n.dir || n.follow(attr.Epoch, attr.Whole && attr.Size > 0 && k.hasPassthrough()) {
			return n
		}
		k.retire(n)
		k.Forget(n.id, 1)
	}
}

func (k *kernel) findOrAdd(p string, attr Attr) *node {
	key := nodeKey{path: p, dir: attr.Dir}
	if !attr.Dir {
		key.version = attr.Version
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	n := k.byKey[key]
	if n == nil {
		id := k.lastID.Add(1) // Never reused: the kernel would mark the old inode bad.
		n = &node{nodeKey: key, id: id, size: attr.Size, modTime: attr.ModTime, epoch: attr.Epoch}
		k.nodes[n.id] = n
		k.byKey[key] = n
	}
	n.lookups++
	return n
}

// follow tells a file's node what a lookup has found. It fails if the node's opens stand in the way.
func (n *node) follow(epoch int, whole bool) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.opens > 0 && epoch != n.epoch || n.backing != 0 && !whole {
		return false
	}
	if epoch != n.epoch {
		n.epoch = epoch
		n.stale.Store(true)
	}
	n.whole = whole
	return true
}

func (n *node) isOpen() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.opens > 0
}

// retire leaves a node to those who have it open. Its name gets a new one.
func (k *kernel) retire(n *node) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.retireLocked(n)
}

func (k *kernel) retireLocked(n *node) {
	if k.byKey[n.nodeKey] == n {
		delete(k.byKey, n.nodeKey)
	}
}

func (k *kernel) Forget(id, lookups uint64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	n := k.nodes[id]
	if n == nil || id == fuse.FUSE_ROOT_ID {
		return
	}
	n.lookups -= lookups
	if n.lookups == 0 {
		delete(k.nodes, id)
		k.retireLocked(n)
	}
}

func (k *kernel) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	k.fill(k.node(in.NodeId), &out.Attr)
	out.SetTimeout(attrTTL)
	return fuse.OK
}

func (k *kernel) fill(n *node, out *fuse.Attr) {
	*out = fuse.Attr{
		Ino: inodeNumber(n.path), Mode: mode(n.dir), Nlink: 1, Owner: owner,
		Size: uint64(n.size), Blocks: uint64(n.size+511) / 512,
		Blksize: 4096, // llama.cpp takes its O_DIRECT alignment from this.
	}
	when := cmp.Or(n.modTime, k.began)
	out.SetTimes(&when, &when, &when)
}

var owner = *fuse.CurrentOwner()

// mode has the owner's write bit, though the mount is read-only, so that copies
// made with cp -a can be changed and deleted.
func mode(dir bool) uint32 {
	if dir {
		return syscall.S_IFDIR | 0o755
	}
	return syscall.S_IFREG | 0o644
}

// inodeNumber is stable across restarts, and clear of the reserved values.
func inodeNumber(p string) uint64 { return xxhash.Sum64String(p)>>1 | 2 }

func (k *kernel) OpenDir(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.Fh = k.addHandle(&handle{node: k.node(in.NodeId)})
	return fuse.OK
}

// ReadDir lists at offset zero, not at the open: many open a folder only to walk
// through it.
func (k *kernel) ReadDir(cancel <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	h := k.handle(in.Fh)
	k.mu.Lock()
	entries := h.entries
	k.mu.Unlock()
	if in.Offset == 0 || entries == nil {
		ctx := k.request(cancel, &in.InHeader)
		defer ctx.end()
		listed, err := k.backend.List(ctx, h.node.path)
		if err != nil {
			return k.errno("list", h.node.path, err)
		}
		entries = append([]Attr{{Name: ".", Dir: true}, {Name: "..", Dir: true}}, listed...)
		k.mu.Lock()
		h.entries = entries
		k.mu.Unlock()
	}
	for _, e := range entries[min(in.Offset, uint64(len(entries))):] {
		p := path.Join("/", h.node.path, e.Name)[1:]
		if !out.AddDirEntry(fuse.DirEntry{Name: e.Name, Mode: mode(e.Dir), Ino: inodeNumber(p)}) {
			break
		}
	}
	return fuse.OK
}

func (k *kernel) ReleaseDir(in *fuse.ReleaseIn) { k.removeHandle(in.Fh) }

func (k *kernel) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	const block, files = 4096, 1 << 32
	total, free := k.backend.Space()
	*out = fuse.StatfsOut{
		Bsize: block, Frsize: block, NameLen: 255, Files: files, Ffree: files - 1,
		Blocks: uint64(total / block), Bfree: uint64(free / block), Bavail: uint64(free / block),
	}
	return fuse.OK
}

// Files have no extended attributes. Saying that they are unsupported would make
// tools that copy them complain.

func (k *kernel) GetXAttr(<-chan struct{}, *fuse.InHeader, string, []byte) (uint32, fuse.Status) {
	return 0, fuse.ENOATTR
}

func (k *kernel) ListXAttr(<-chan struct{}, *fuse.InHeader, []byte) (uint32, fuse.Status) {
	return 0, fuse.OK
}
