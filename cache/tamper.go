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

// inspect gives errDamaged for a file that someone else has changed, and withdraws
// its trust. c.mu is held.
func (b *Blob) inspect() error {
	now, size, err := stampOf(b.file)
	if err != nil || size == b.size && (b.changing > 0 || now == b.stamp) {
		return err
	}
	return cmp.Or(b.distrust(size), errDamaged)
}

// distrust makes every block prove itself again, in a file that now has this size.
func (b *Blob) distrust(size int64) (err error) {
	clear(b.landed)
	b.cuts, b.unsynced = b.cuts+1, true
	for i, blk := range b.blocks {
		if off, n := b.extent(i); off+n > size && blk.state >= unchecked {
			b.set(i, reserved)
			b.lostBytes, b.c.damaged = b.lostBytes+n, b.c.damaged+n
		} else if blk.state == readable {
			b.set(i, unchecked)
		}
	}
	if size != b.size {
		if err := b.file.Truncate(b.size); err != nil {
			return err
		}
	}
	b.stamp, _, err = stampOf(b.file)
	return err
}

// beginChange comes before Stoke's own writes and punches. c.mu is held.
func (b *Blob) beginChange() {
	_ = b.inspect() // What it finds is withdrawn, and a bad disk fails the change too.
	b.changing++
}

func (b *Blob) endChange() {
	if b.changing--; b.changing == 0 {
		b.restamp()
	}
}

func (b *Blob) restamp() {
	b.stamp, _, _ = stampOf(b.file) // After an error it matches nothing.
}

// completed runs when a Writer has landed the last block. A hole now means that
// the file was punched while it filled, or only that the filesystem compresses.
func (b *Blob) completed() {
	if hole, err := unix.Seek(int(b.file.Fd()), 0, unix.SEEK_HOLE); err == nil && hole < b.size {
		_ = b.distrust(b.size)
	} else if !b.window {
		_ = b.mark() // Seal tries again. Doing it now spares the index a second stamp.
	}
	b.restamp()
}

// mayBeMapped is the mode bit of a file that may have been sealed. The next daemon
// sees it at once after a crash, when the index is still behind and mappings live on.
const mayBeMapped = fs.ModeSticky

func (b *Blob) mark() error {
	info, err := b.file.Stat()
	if err != nil || info.Mode()&mayBeMapped != 0 {
		return err
	}
	defer b.restamp()
	b.c.dirty[b.id] = true
	return b.file.Chmod(info.Mode() | mayBeMapped)
}
