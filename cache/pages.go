package cache

import (
	"context"
	"io/fs"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Resident gives how many of a blob's bytes [off, off+n) are in the page cache.
// It needs Linux 6.5.
func (c *Cache) Resident(id ID, off, n int64) (bytes int64, err error) {
	err = c.withFile(id, func(fd int) (err error) {
		bytes, err = cachedBytes(fd, off, n)
		return err
	})
	return bytes, err
}

func (c *Cache) withFile(id ID, use func(fd int) error) error {
	b := c.find(id)
	if b == nil {
		return fs.ErrNotExist
	}
	b.fileMu.Lock() // Or this open could be taken for a reader's.
	defer b.fileMu.Unlock()
	f := b.file
	if f == nil {
		opened, err := os.Open(b.path())
		if err != nil {
			return err
		}
		defer opened.Close()
		f = opened
	}
	return use(int(f.Fd()))
}

// cachedBytes also counts the pages that are still being read.
func cachedBytes(fd int, off, n int64) (int64, error) {
	var stat unix.Cachestat_t
	err := unix.Cachestat(uint(fd), &unix.CachestatRange{Off: uint64(off), Len: uint64(n)}, &stat, 0)
	return int64(stat.Cache) * int64(unix.Getpagesize()), err
}

// Residency is Resident for all of a whole blob, and also reports whether the disk is reading some of it now. That goes by
// samples, and so does the finding that all is there, since counting every page of a hot file takes milliseconds.
func (c *Cache) Residency(id ID, size int64) (bytes int64, isReading bool, err error) {
	const samples = 128
	page := int64(unix.Getpagesize())
	err = c.withFile(id, func(fd int) error {
		mapping, err := unix.Mmap(fd, 0, int(size), unix.PROT_NONE, unix.MAP_SHARED)
		if err != nil {
			return err
		}
		defer func() { _ = unix.Munmap(mapping) }() // It fails only for a bad address.

		hasAll := true
		for i := range int64(samples) {
			off := (size - 1) * i / (samples - 1) / page * page
			if !isRead(&mapping[off]) {
				hasAll = false
				allotted, _ := cachedBytes(fd, off, 1)
				isReading = isReading || allotted > 0
			}
		}
		bytes = size
		if !hasAll {
			bytes, err = cachedBytes(fd, 0, size)
		}
		return err
	})
	return min(bytes, size), isReading, err
}

// isRead reports whether the page that starts there has its bytes.
func isRead(page *byte) bool {
	var answer byte
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(page)), 1, uintptr(unsafe.Pointer(&answer)))
	return errno == 0 && answer&1 != 0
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
