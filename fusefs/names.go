package fusefs

import (
	"cmp"
	"path"
	"sync"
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
	epoch   int
	whole   bool // Opened by passthrough, and in no other way.
}

// A node is an inode of the kernel's.
type node struct {
	nodeKey
	id      uint64
	size    int64
	modTime time.Time
	lookups uint64 // As the kernel counts them.
	reads   readHistory

	opening sync.Mutex // Guards the fields below, and is held while the backing file is registered.
	opens   int
	backing int32 // One registration serves all opens of a whole node.
}

type handle struct {
	node    *node
	file    File
	entries []Attr // A folder's, as they were at its first READDIR.
}

func (k *kernel) node(id uint64) *node {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.nodes[id]
}

func (k *kernel) handle(id uint64) *handle {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.handles[id]
}

func (k *kernel) addHandle(h *handle) uint64 {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.lastID++
	k.handles[k.lastID] = h
	return k.lastID
}

func (k *kernel) removeHandle(id uint64) *handle {
	k.mu.Lock()
	defer k.mu.Unlock()
	h := k.handles[id]
	delete(k.handles, id)
	return h
}

func (k *kernel) keyOf(p string, a Attr) nodeKey {
	if a.Dir {
		return nodeKey{path: p, dir: true}
	}
	whole := a.Whole && a.Size > 0 && k.hasPassthrough()
	return nodeKey{path: p, version: a.Version, epoch: a.Epoch, whole: whole}
}

func (k *kernel) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if len(name) > 255 {
		return fuse.Status(syscall.ENAMETOOLONG)
	}
	p := path.Join(k.node(in.NodeId).path, name)
	ctx := k.request(cancel, in)
	defer ctx.end()
	attr, err := k.backend.Lookup(ctx, p)
	if err != nil {
		return k.errno("lookup", p, err)
	}
	key := k.keyOf(p, attr)
	k.mu.Lock()
	defer k.mu.Unlock()
	n := k.byKey[key]
	if n == nil {
		k.lastID++ // Never reused: the kernel would mark the old inode bad.
		n = &node{nodeKey: key, id: k.lastID, size: attr.Size, modTime: attr.ModTime}
		k.nodes[n.id] = n
		k.byKey[key] = n
	}
	n.lookups++
	out.NodeId = n.id
	k.fill(n, &out.Attr)
	out.SetAttrTimeout(attrTTL)
	if n.dir {
		out.SetEntryTimeout(time.Duration(k.folderTTL.Load()))
	}
	return fuse.OK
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
		delete(k.byKey, n.nodeKey)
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
