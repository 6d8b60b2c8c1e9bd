package cache

// How a blob's file is opened, closed and deleted.

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// maxSize keeps a size that a source made up from sizing a block map.
const maxSize = 4 << 40

// ErrInUse is Remove's refusal.
var ErrInUse = errors.New("the file is open or mapped")

// Blob opens a blob, empty if it is new. Each call needs one Close.
//
// The daemon sees none of the reads of a sealed file, so this is where outside
// changes are noticed: every block must then match its hash again.
func (c *Cache) Blob(id ID, size int64) (*Blob, error) {
	return c.BlobInTurn(id, size, uint(c.clock.Add(1)))
}

// BlobInTurn is Blob. New blobs with consecutive turns go to different disks, as far as those have room.
func (c *Cache) BlobInTurn(id ID, size int64, turn uint) (*Blob, error) {
	if size < 0 || size > maxSize {
		return nil, fmt.Errorf("an object of %d bytes is over the limit of 4 TiB", size)
	}
	for {
		b := c.find(id)
		if b == nil {
			on := c.place(size, turn)
			if on == nil {
				return nil, errNoDisk
			}
			b = c.findOrAdd(id, size, on)
		}
		err := b.open()
		switch {
		case err == nil:
			b.expectFetch()
			return b, nil
		case errors.Is(err, errNoDisk):
			return nil, err
		case !errors.Is(err, errRemoved):
			return nil, fmt.Errorf("open a cache file: %w; %s", err, b.disk.Load().advice())
		}
	}
}

// expectFetch gets the ring ready for a blob that has several blocks to come.
func (b *Blob) expectFetch() {
	if b.disk.Load().isDirect() && b.size-b.Info().CachedBytes >= 4*b.c.blockSize {
		b.c.ring.expectUse(&b.c.tasks)
	}
}

func (c *Cache) findOrAdd(id ID, size int64, on *disk) *Blob {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := c.blobs[id]
	if b == nil {
		b = c.newBlob(id, size, on)
		b.epoch = c.epochs[id]
		c.blobs[id] = b
	}
	return b
}

var errRemoved = errors.New("the blob has been removed")

func (b *Blob) open() error {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	if b.removed {
		return errRemoved
	}
	if err := b.openFileLocked(); err != nil {
		b.closeIfIdleLocked()
		if b.file == nil && b.Info().DiskBytes == 0 {
			b.forgetLocked()
		}
		return err
	}
	b.mu.Lock()
	defer b.unlock()
	b.refs++
	return nil
}

// openFileLocked opens the file if need be, and looks it over. b.fileMu is held.
func (b *Blob) openFileLocked() error {
	if b.file == nil {
		file, err := b.disk.Load().create(b.id)
		if err != nil {
			b.blame()
		}
		if err != nil && !b.disk.Load().isSetAside() {
			return err
		}
		b.mu.Lock()
		b.file = file
		b.mu.Unlock()
	}
	if err := b.inspectLocked(); !errors.Is(err, errDamaged) {
		return err
	}
	return nil
}

// Close ends one use of the blob.
func (b *Blob) Close() {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	b.mu.Lock()
	b.refs--
	if b.refs == 0 {
		b.sums.Close()
		b.sums = nil
		if len(b.holds) == 0 {
			b.holds = nil
		}
		if len(b.landed) == 0 {
			b.landed = nil
		}
	}
	b.unlock()
	b.closeIfIdleLocked()
}

// closeIfIdleLocked closes a file that has no user, and nothing left to write or sync. b.fileMu is held.
func (b *Blob) closeIfIdleLocked() {
	b.mu.Lock()
	file := b.file
	idle := b.refs == 0 && !b.syncing && !b.dirty && b.staging == nil
	if idle {
		b.file = nil
	}
	b.mu.Unlock()
	if idle {
		b.closeDirectLocked()
		file.Close()
	}
}

// InUse reports whether the blob is open here, or open or mapped in any process.
func (c *Cache) InUse(id ID) bool {
	b := c.find(id)
	if b == nil {
		return false
	}
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	return b.inUseLocked()
}

// Mapped reports whether the blob is open or mapped in another process, whether or not it is open here too.
func (c *Cache) Mapped(id ID) bool {
	b := c.find(id)
	if b == nil {
		return false
	}
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	return b.mappedLocked()
}

// inUseLocked is InUse. b.fileMu is held, as for mappedLocked.
func (b *Blob) inUseLocked() bool { return b.Info().Open || b.mappedLocked() }

func (b *Blob) mappedLocked() bool {
	if !b.Info().Sealed || !b.disk.Load().hasLeases || b.removed {
		return false
	}
	if b.file != nil {
		return openElsewhere(int(b.file.Fd()))
	}
	fd, err := unix.Open(b.path(), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return openElsewhere(fd)
}

// openElsewhere reports whether any descriptor or mapping but fd has its file.
// A passthrough mapping outlives the FUSE handle that made it, and a refused
// lease is the only sign of it. Not every filesystem has leases.
func openElsewhere(fd int) bool {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_WRLCK)
	if err == nil {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_UNLCK) // It cannot fail for the holder.
	}
	return errors.Is(err, unix.EAGAIN)
}

// Remove deletes a blob that is not in use. It unlinks and never truncates, so a
// mapping that could not be seen keeps its bytes.
func (c *Cache) Remove(id ID) error {
	b := c.find(id)
	if b == nil {
		return nil
	}
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	if b.removed {
		return nil
	}
	if b.inUseLocked() {
		return ErrInUse
	}
	if err := os.Remove(b.path()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		b.blame()
		if !b.disk.Load().isSetAside() {
			return err
		}
	}
	b.closeDirectLocked()
	b.file.Close() // Its space is free only after this.
	b.forgetLocked()
	return nil
}

// forgetLocked takes a blob whose file has gone out of the cache. b.fileMu is held.
func (b *Blob) forgetLocked() {
	b.removed = true
	b.mu.Lock()
	defer b.mu.Unlock()
	b.file = nil
	if b.staging != nil {
		for _, staged := range b.staging.blocks {
			b.unstageLocked(staged)
		}
	}
	b.countOnDiskLocked(0, 0)
	c := b.c
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.blobs, b.id)
	if b.diskBytes > 0 {
		c.newEpochLocked(b.id)
	}
	c.used -= b.counted
	c.dirty[b.id] = true
	c.announceLocked(Resized, b.id)
}
