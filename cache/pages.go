package cache

import (
	"context"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Resident gives how many of a blob's bytes [off, off+n) are in the page cache.
// It needs Linux 6.5.
func (c *Cache) Resident(id ID, off, n int64) (int64, error) {
	b := c.find(id)
	if b == nil {
		return 0, fs.ErrNotExist
	}
	b.fileMu.Lock() // Or this open could be taken for a reader's.
	defer b.fileMu.Unlock()
	f := b.file
	if f == nil {
		opened, err := os.Open(b.path())
		if err != nil {
			return 0, err
		}
		defer opened.Close()
		f = opened
	}
	var stat unix.Cachestat_t
	err := unix.Cachestat(uint(f.Fd()), &unix.CachestatRange{Off: uint64(off), Len: uint64(n)}, &stat, 0)
	return int64(stat.Cache) * int64(unix.Getpagesize()), err
}

// LoadPages reads bytes [off, off+n) of a sealed blob into the page cache, with no
// copy. off is a multiple of 2 MiB. It asks for huge pages, which a loader then
// maps with few faults.
func (b *Blob) LoadPages(off, n int64) error {
	mapping, err := unix.Mmap(int(b.File().Fd()), off, int(n), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(mapping) }()   // It fails only for a bad address.
	_ = unix.Madvise(mapping, unix.MADV_HUGEPAGE) // A kernel without them uses small ones.
	return unix.Madvise(mapping, unix.MADV_POPULATE_READ)
}

// DropPages asks the kernel to forget its copy of the file, so that the next read
// comes from the disk. Pages that are mapped stay.
func (b *Blob) DropPages() error {
	if err := b.Flush(context.Background()); err != nil {
		return err
	}
	f := b.File()
	if err := unix.Fdatasync(int(f.Fd())); err != nil {
		return err
	}
	return unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
}
