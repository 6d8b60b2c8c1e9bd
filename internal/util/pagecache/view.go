// Package pagecache steers the kernel's copy of a file, without ever waiting for a read of it.
package pagecache

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// defaultReadAhead is a filesystem's window unless sysfs says otherwise.
const defaultReadAhead = 128 << 10

var pageSize = int64(os.Getpagesize())

// A View is an open file that is not empty. It is safe for concurrent use.
type View struct {
	file    *os.File
	size    int64
	step    int64  // The most that the kernel reads in for one request.
	mapping []byte // It cannot be touched, so it never faults. It is only for mincore.
}

// Of takes over a file of this size, and closes it if it fails.
func Of(file *os.File, size int64) (*View, error) {
	fd := int(file.Fd())
	var st unix.Stat_t
	statErr := unix.Fstat(fd, &st)
	mapping, err := unix.Mmap(fd, 0, int(size), unix.PROT_NONE, unix.MAP_SHARED)
	v := &View{file: file, size: size, step: readAheadOf(st.Dev), mapping: mapping}
	if err := errors.Join(statErr, err); err != nil {
		v.Close()
		return nil, err
	}
	if unix.Fadvise(fd, 0, 0, unix.FADV_SEQUENTIAL) == nil {
		v.step *= 2
	}
	return v, nil
}

func readAheadOf(device uint64) int64 {
	text, _ := os.ReadFile(fmt.Sprintf("/sys/class/bdi/%d:%d/read_ahead_kb", unix.Major(device), unix.Minor(device)))
	kib, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if kib <= 0 {
		return defaultReadAhead
	}
	return kib << 10
}

// ReadIn starts to read those pages of [off, off+n) that are missing. They are charged to this process's cgroup.
func (v *View) ReadIn(off, n int64) {
	end := min(off+n, v.size)
	for ; off < end; off += v.step {
		_ = unix.Fadvise(int(v.file.Fd()), off, min(v.step, end-off), unix.FADV_WILLNEED) // It is only advice.
	}
}

// Has reports whether every page of [off, off+n), which lies inside the file, has been read.
func (v *View) Has(off, n int64) bool {
	return v.has(off+n-1, 1) && v.has(off, n) // The last page mostly comes last, and each costs a lookup.
}

func (v *View) has(off, n int64) bool {
	first := off / pageSize * pageSize
	pages := make([]byte, (off+n-first+pageSize-1)/pageSize)
	start, answer := unsafe.Pointer(&v.mapping[first]), unsafe.Pointer(&pages[0])
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(start), uintptr(off+n-first), uintptr(answer))
	return errno == 0 && !slices.ContainsFunc(pages, func(page byte) bool { return page&1 == 0 })
}

// Pin keeps the pages of [off, off+n) in memory until unpin is called. They should be there already, or it waits
// for them. off is a multiple of the page size. It gives nil if this process may lock no more memory.
func (v *View) Pin(off, n int64) (unpin func()) {
	mapping, err := unix.Mmap(int(v.file.Fd()), off, int(n), unix.PROT_READ, unix.MAP_SHARED|unix.MAP_LOCKED)
	if err != nil {
		return nil
	}
	return func() { _ = unix.Munmap(mapping) } // It fails only for a bad address.
}

// ReadAt is an ordinary read, which does wait for a page that is missing. It may read ahead.
func (v *View) ReadAt(p []byte, off int64) (int, error) { return v.file.ReadAt(p, off) }

// Drop removes the file's pages, but for those that are mapped.
func (v *View) Drop() error { return unix.Fadvise(int(v.file.Fd()), 0, 0, unix.FADV_DONTNEED) }

// Close closes the file.
func (v *View) Close() {
	_ = unix.Munmap(v.mapping) // It fails only if there is none.
	v.file.Close()
}
