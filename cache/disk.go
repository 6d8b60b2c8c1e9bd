package cache

import (
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// Each direct write pins its blocks' slots, and each direct read one. These bound them for a disk.
	writesAtOnce = 4
	readsAtOnce  = 16
)

// A disk is a folder that has blobs' files.
type disk struct {
	dir       string
	lock      *os.File
	hasLeases bool
	noDirect  string // Why its files are written through the page cache, or empty.

	writes, reads chan struct{} // Each has a value for a direct call under way.
	unwritten     atomic.Int64  // Reserved bytes that its filesystem has not seen yet.
}

// openDisk takes a folder for this process.
func (c *Cache) openDisk(dir string) (*disk, error) {
	lock, err := claimFolder(dir)
	if err != nil {
		return nil, err
	}
	d := &disk{dir: dir, lock: lock, writes: make(chan struct{}, writesAtOnce), reads: make(chan struct{}, readsAtOnce)}
	filesystem := d.state().filesystem
	d.hasLeases = !isNetwork(filesystem)
	if !d.hasLeases {
		c.log.Warn("the cache is on a network filesystem, so a model that is only mapped counts as idle; put --cache-dir on a local disk")
	}
	d.noDirect = c.tryDirect(d, filesystem)
	return d, nil
}

func (d *disk) isDirect() bool { return d.noDirect == "" }

// tryDirect says why a disk's files cannot be written with O_DIRECT, or gives "".
func (c *Cache) tryDirect(d *disk, filesystem uint32) string {
	switch {
	case c.ring == nil:
		return "direct writes are off"
	case filesystem == unix.TMPFS_MAGIC:
		return "tmpfs is memory, and has no disk to write to"
	case isNetwork(filesystem):
		return "it is a network filesystem"
	}
	direct, err := reopenDirect(d.lock)
	if err == nil {
		defer direct.release()
		s := c.ring.take()
		defer s.release()
		_, err = unix.Pread(direct.fd, s.bytes[:page], 0)
	}
	if err != nil {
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
	filesystem       uint32
}

func (d *disk) state() diskState {
	var st unix.Statfs_t
	if unix.Statfs(d.dir, &st) != nil {
		return diskState{}
	}
	return diskState{int64(st.Blocks) * st.Bsize, int64(st.Bavail) * st.Bsize, uint32(st.Type)}
}
