package cache

// Other programs can cut, punch or rewrite a blob's file. A cut shows in its size at
// any time. The rest shows in its change time, whenever Stoke is not changing it too.

import (
	"cmp"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// A stamp changes whenever anyone writes, punches, cuts or replaces a file.
type stamp struct {
	inode   uint64
	changed int64
}

func stampOf(f *os.File) (s stamp, size int64, err error) {
	var st unix.Stat_t
	err = unix.Fstat(int(f.Fd()), &st)
	return stamp{st.Ino, st.Ctim.Nano()}, st.Size, err
}

var errDamaged = errors.New("the cache file was changed from outside; its blocks will be checked and fetched again")

// inspectLocked gives errDamaged for a file that someone else has changed, and withdraws its trust.
// One whose disk is set aside it replaces. b.fileMu is held, as for all that follows but isUncutSince.
func (b *Blob) inspectLocked() error {
	if b.removed { // Only its flusher still looks, and another blob may have its name by now.
		return errRemoved
	}
	if !b.disk.Load().isSetAside() {
		err := b.compareStampLocked()
		if err == nil || errors.Is(err, errDamaged) {
			return err
		}
		if b.blame(); !b.disk.Load().isSetAside() {
			return err
		}
	}
	return cmp.Or(b.moveLocked(), errDamaged)
}

func (b *Blob) compareStampLocked() error {
	now, size, err := stampOf(b.file)
	if err != nil {
		return err
	}
	if size == b.size && (b.changing > 0 || now == b.stamp) {
		return nil
	}
	return cmp.Or(b.distrustLocked(size), errDamaged)
}

// isUncutSince looks the file over, and reports whether its count of cuts is still this one.
func (b *Blob) isUncutSince(cuts int32) bool {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	if b.inspectLocked() != nil {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.cuts == cuts
}

// distrustLocked makes every block prove itself again, in a file that now has this size.
func (b *Blob) distrustLocked(size int64) (err error) {
	b.mu.Lock()
	b.doubtBlocksLocked(size)
	b.unlock()
	if size != b.size {
		if err := b.file.Truncate(b.size); err != nil {
			return err
		}
	}
	b.stamp, _, err = stampOf(b.file)
	return err
}

// doubtBlocksLocked withdraws the blocks past size, and leaves the rest unchecked. b.mu is held too.
func (b *Blob) doubtBlocksLocked(size int64) {
	clear(b.landed)
	b.cuts++
	b.unsynced = true
	for i := range b.blocks.hashed() {
		if b.stagedLocked(i) != nil { // It is not in the file yet.
			continue
		}
		off, n := b.extent(i)
		if off+n <= size {
			b.setLocked(i, unchecked)
			continue
		}
		b.setLocked(i, reserved)
		b.lostBytes += n
		b.c.damaged.Add(n)
	}
}

// beginChangeLocked comes before Stoke's own writes and punches.
func (b *Blob) beginChangeLocked() {
	_ = b.inspectLocked() // What it finds is withdrawn, and a bad disk fails the change too.
	b.changing++
}

func (b *Blob) endChangeLocked() {
	b.changing--
	if b.changing == 0 {
		b.restampLocked()
	}
}

func (b *Blob) restampLocked() {
	b.stamp, _, _ = stampOf(b.file) // After an error it matches nothing.
}

// finishFileLocked runs when a Writer has written the last block, and reports whether the file has
// a hole. That means that it was punched while it filled, or only that the filesystem compresses.
func (b *Blob) finishFileLocked(window bool) (hasHole bool) {
	defer b.restampLocked()
	if hole, err := unix.Seek(int(b.file.Fd()), 0, unix.SEEK_HOLE); err == nil && hole < b.size {
		return true
	}
	if !window {
		_ = b.markLocked() // Seal tries again. Doing it now spares the index a second stamp.
	}
	return false
}

// mayBeMapped is the mode bit of a file that may have been sealed. The next daemon
// sees it at once after a crash, when the index is still behind and mappings live on.
const mayBeMapped = fs.ModeSticky

func (b *Blob) markLocked() error {
	info, err := b.file.Stat()
	if err != nil || info.Mode()&mayBeMapped != 0 {
		return err
	}
	defer b.restampLocked()
	b.mu.Lock()
	b.markDirtyLocked()
	b.mu.Unlock()
	return b.file.Chmod(info.Mode() | mayBeMapped)
}
