package cache

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/util/units"
)

const (
	// Each direct write pins its blocks' slots, and each direct read one. These bound them for a disk.
	writesAtOnce = 4
	readsAtOnce  = 16
)

// A disk is a folder that has blobs' files.
type disk struct {
	dir       string
	flag      string // The setting that names it.
	number    int
	lock      *os.File
	device    uint64
	hasLeases bool
	noDirect  string // Why its files are written through the page cache, or empty.
	minFree   func(filesystemBytes int64) int64
	mayFail   bool // It has no records, so the daemon can do without it.

	writes, reads chan struct{} // Each has a value for a direct call under way.
	used          atomic.Int64  // What its blobs occupy or have reserved.
	unwritten     atomic.Int64  // The part of used that its filesystem has not seen yet.
	expected      atomic.Int64  // What its open blobs would still need to be whole.

	examining sync.Mutex // Held for a trial of it.
	failure   atomic.Pointer[error]
	failed    chan struct{} // Closed once it is set aside.
}

func (c *Cache) newDisk(dir, flag string) *disk {
	d := &disk{
		dir: dir, flag: flag, number: len(c.disks), minFree: c.minFree,
		writes: make(chan struct{}, writesAtOnce), reads: make(chan struct{}, readsAtOnce), failed: make(chan struct{}),
	}
	c.disks = append(c.disks, d)
	return d
}

// claim takes a disk's folder for this process, and finds what it supports.
func (c *Cache) claim(d *disk) (err error) {
	d.lock, err = claimFolder(d.dir, d.flag)
	if err != nil {
		return err
	}
	var st unix.Stat_t
	if err := unix.Fstat(int(d.lock.Fd()), &st); err != nil {
		return errUnusable(err, d.flag)
	}
	d.device = st.Dev
	state := d.state()
	if state.total > 0 && state.spare >= state.total {
		return fmt.Errorf("--min-free is %s, and the filesystem of %s has only %s; lower it",
			units.Size(state.spare), d.dir, units.Size(state.total))
	}
	filesystem := state.filesystem
	d.hasLeases = !isNetwork(filesystem)
	if !d.hasLeases {
		c.log.Warn("the cache is on a network filesystem, so a model that is only mapped counts as idle; put " + d.flag + " on a local disk")
	}
	d.noDirect = c.tryDirect(d, filesystem)
	return nil
}

func (d *disk) isDirect() bool   { return d.noDirect == "" }
func (d *disk) isSetAside() bool { return d.failure.Load() != nil }

// tryDirect says why a disk's files cannot be written with O_DIRECT, or gives "".
func (c *Cache) tryDirect(d *disk, filesystem uint32) string {
	switch {
	case c.ring == nil:
		return "direct writes are off"
	case filesystem == unix.TMPFS_MAGIC:
		return "tmpfs has no disk to write to"
	case isNetwork(filesystem):
		return "it is a network filesystem"
	}
	if err := readDirectly(d.lock); err != nil {
		return fmt.Sprintf("its filesystem refuses O_DIRECT (%v)", err)
	}
	return ""
}

// isNetwork is true for NFS and SMB. They refuse a lease unless their server has delegated the
// file, whoever has it open, and do not keep direct writes in step with the page cache.
func isNetwork(filesystem uint32) bool {
	return filesystem == unix.NFS_SUPER_MAGIC || filesystem == unix.CIFS_SUPER_MAGIC || filesystem == unix.SMB2_SUPER_MAGIC
}

// A diskState is zero if the filesystem does not say.
type diskState struct {
	total, available int64
	spare            int64 // What is left to the filesystem's other users.
	filesystem       uint32
}

func (d *disk) state() diskState {
	var st unix.Statfs_t
	if unix.Statfs(d.dir, &st) != nil {
		return diskState{}
	}
	total := int64(st.Blocks) * st.Bsize
	return diskState{total, int64(st.Bavail) * st.Bsize, d.minFree(total), uint32(st.Type)}
}

// unbounded is the room of a filesystem that does not say. Many of them can be added up.
const unbounded = math.MaxInt64 >> 8

func defaultMinFree(filesystemBytes int64) int64 { return min(filesystemBytes/50, 256<<20) }

func (s diskState) usable() int64 {
	if s.total == 0 {
		return unbounded
	}
	return s.total - s.spare
}

// room is what blobs can still take of a disk, which others also fill.
func (d *disk) room(s diskState) int64 {
	if s.total == 0 {
		return unbounded
	}
	free := s.available - d.unwritten.Load()
	// With no room at all nothing could be read, so blobs may always have a little of a larger spare.
	least := defaultMinFree(s.total)
	return max(free-s.spare, min(least-d.used.Load(), free-least))
}

func (d *disk) path(id ID) string { return d.dir + "/" + blobDir + "/" + string(id) + blobSuffix }

// create opens a blob's file. It replaces a link, and a folder that was deleted.
func (d *disk) create(id ID) (*os.File, error) {
	const flags = os.O_RDWR | os.O_CREATE | unix.O_NOFOLLOW
	f, err := os.OpenFile(d.path(id), flags, 0o600)
	var repairErr error
	switch {
	case errors.Is(err, unix.ELOOP):
		repairErr = os.Remove(d.path(id))
	case errors.Is(err, fs.ErrNotExist) && d.mayFail && d.tryReading() != nil: // It would be made on the disk below.
		repairErr = errGone
	case errors.Is(err, fs.ErrNotExist):
		repairErr = makeBlobDir(d.dir)
	default:
		return f, err
	}
	if repairErr != nil {
		return nil, err
	}
	return os.OpenFile(d.path(id), flags, 0o600)
}

// createEmpty makes a new file of this size that is all one hole.
func (d *disk) createEmpty(id ID, size int64) (*os.File, error) {
	_ = os.Remove(d.path(id)) // There is hardly ever one. If it stays, nothing vouches for its bytes.
	f, err := d.create(id)
	if err != nil {
		return nil, err
	}
	if err := f.Truncate(size); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// advice says what to do about an error of one of its files.
func (d *disk) advice() string { return "check the disk under " + d.flag }
