package cache

import (
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"
)

// Sums gives a file in memory, until Close, that follows the blob's block map:
//
//	| xxhash of each block: 8 bytes, little-endian, or 0 |
//
// Another process can then read the blob with no hold, even after this one has
// died, by copying a block and checking the copy. A hash of 0 is stored as 1.
func (b *Blob) Sums() (*os.File, error) {
	b.c.mu.Lock()
	defer b.c.mu.Unlock()
	if b.sums != nil {
		return b.sums, nil
	}
	fd, err := unix.MemfdCreate("stoke-sums", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), "sums")
	if _, err := f.Write(b.encode()[recordHead:]); err != nil {
		f.Close()
		return nil, err
	}
	b.sums = f
	return f, nil
}

func (b *Blob) shareSum(i int, sum uint64) {
	if b.sums != nil {
		_, _ = b.sums.WriteAt(binary.LittleEndian.AppendUint64(nil, sum), int64(8*i)) // Its pages are there already.
	}
}
