package cache

// A disk that fails or goes is set aside until the next start. Its blobs are forgotten,
// but for those in use, which begin again on another disk.

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// probeEvery is how often a disk is tried. The daemon sees none of the errors of readers that have passthrough.
const probeEvery = 2 * time.Second

// watch tries a disk until it has failed, and then takes its blobs away. Each has a goroutine, since a disk can hang.
func (c *Cache) watch(d *disk) {
	tick := time.NewTicker(probeEvery)
	defer tick.Stop()
	for !d.isSetAside() {
		select {
		case <-c.stop:
			return
		case <-d.failed:
		case <-tick.C:
			c.examine(d, false)
		}
	}
	for _, id := range c.IDs() {
		if b := c.find(id); b != nil && b.disk.Load() == d {
			b.leaveFailedDisk()
		}
	}
	d.examining.Lock()
	d.lock.Close() // It may be unmounted now.
	d.examining.Unlock()
	select {
	case c.diskLost <- struct{}{}:
	default:
	}
}

// DiskLost has a value once a disk has been set aside, and its blobs have gone. It is for one receiver.
func (c *Cache) DiskLost() <-chan struct{} { return c.diskLost }

// examine sets a disk aside if it fails a trial. That includes a write if one of its files has just had an error.
func (c *Cache) examine(d *disk, afterError bool) {
	if !d.mayFail {
		return
	}
	d.examining.Lock()
	defer d.examining.Unlock()
	if d.isSetAside() {
		return
	}
	err := d.tryReading()
	if err == nil && afterError {
		err = d.tryWriting()
	}
	if isFault(err) || errors.Is(err, errGone) {
		c.setAside(d, err)
	}
}

func (c *Cache) setAside(d *disk, cause error) {
	d.failure.Store(&cause)
	close(d.failed)
	c.log.Error("a cache disk is set aside, and its files will be fetched again; repair or replace it, and restart the daemon",
		"disk", d.dir, "cause", cause)
}

var errGone = errors.New("its folder was unmounted, deleted or replaced")

// tryReading reads the folder's FORMAT file, past the page cache if it can.
func (d *disk) tryReading() error {
	ours, err := d.lock.Stat()
	if err != nil {
		return err
	}
	theirs, err := os.Stat(d.lock.Name())
	if errors.Is(err, os.ErrNotExist) || err == nil && !os.SameFile(ours, theirs) {
		return errGone
	}
	var st unix.Statfs_t
	if err = cmp.Or(err, unix.Fstatfs(int(d.lock.Fd()), &st)); err != nil {
		return err
	}
	if st.Flags&unix.ST_RDONLY != 0 {
		return unix.EROFS
	}
	if d.isDirect() {
		return readDirectly(d.lock)
	}
	_, err = d.lock.ReadAt(make([]byte, 1), 0)
	return err
}

// readDirectly reads a file's first page with O_DIRECT.
func readDirectly(f *os.File) error {
	direct, err := reopenDirect(f)
	if err != nil {
		return err
	}
	defer direct.release()
	aligned, err := unix.Mmap(-1, 0, page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(aligned) }() // It fails only for a bad address.
	_, err = unix.Pread(direct.fd, aligned, 0)
	return err
}

// tryWriting writes FORMAT's own text over it.
func (d *disk) tryWriting() error {
	_, err := fmt.Fprintf(io.NewOffsetWriter(d.lock, 0), formatLine, formatVersion)
	return cmp.Or(err, d.lock.Sync())
}

// blame follows an error of the blob's file.
func (b *Blob) blame() { b.c.examine(b.disk.Load(), true) }

func (b *Blob) leaveFailedDisk() {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	if b.removed || !b.disk.Load().isSetAside() {
		return
	}
	if b.Info().Open {
		_ = b.moveLocked() // Each use of the blob tries again, and reports the error.
		return
	}
	b.closeFileLocked()
	b.forgetLocked()
}

// closeFileLocked does not wait, since a failed disk may never answer. b.fileMu is held.
func (b *Blob) closeFileLocked() {
	file, direct := b.file, b.direct
	b.direct = nil
	go func() {
		direct.release()
		file.Close()
	}()
}

// moveLocked begins the blob again, empty, on a disk in service. b.fileMu is held.
func (b *Blob) moveLocked() error { return b.moveToLocked(b.c.place(b.size, uint(b.c.clock.Add(1)))) }

// Move begins an open blob again, empty, on another disk that has room for all of it. It reports whether there was one.
func (b *Blob) Move() bool {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	from := b.disk.Load()
	for _, to := range b.c.inService() {
		if to == from || b.Info().Sealed || to.room(to.state())-to.expected.Load() < b.size {
			continue
		}
		if b.moveToLocked(to) != nil {
			return false
		}
		_ = os.Remove(from.path(b.id)) // The next start tries again.
		return true
	}
	return false
}

func (b *Blob) moveToLocked(to *disk) error {
	var file *os.File
	err := errNoDisk
	if to != nil {
		file, err = to.createEmpty(b.id, b.size)
	}

	b.mu.Lock()
	b.emptyLocked()
	b.unlock()
	if err != nil {
		return err
	}
	b.closeFileLocked()
	b.mu.Lock()
	b.file = file
	b.changeDiskLocked(to)
	b.unlock()
	b.restampLocked()
	return nil
}

// emptyLocked withdraws all that the blob has. What was read of it was right, but the kernel's
// node may be tied to the old file, so an epoch begins.
func (b *Blob) emptyLocked() {
	clear(b.landed)
	b.cuts++
	b.sealed = false
	b.directFailed = false
	b.writeFailure = nil
	b.markDirtyLocked()
	if b.cachedBytes == 0 {
		return
	}
	b.lostBytes += b.cachedBytes
	for i := range b.blocks.hashed() {
		b.setLocked(i, absent)
	}
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	b.epoch = b.c.newEpochLocked(b.id)
}

// changeDiskLocked moves the blob's part of one disk's totals to another's.
func (b *Blob) changeDiskLocked(to *disk) {
	from := b.disk.Swap(to)
	from.used.Add(-b.onDisk)
	from.expected.Add(-b.expected)
	to.used.Add(b.onDisk)
	to.expected.Add(b.expected)
}
