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
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.sums != nil {
		return b.sums, nil
	}
	fd, err := unix.MemfdCreate("stoke-sums", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), "sums")
	if err := b.writeSumsLocked(f); err != nil {
		f.Close()
		return nil, err
	}
	b.sums = f
	return f, nil
}

// writeSumsLocked leaves holes for the chunks that are absent.
func (b *Blob) writeSumsLocked(f *os.File) error {
	for chunk, blocks := range b.blocks.chunks {
		var sums []byte
		for i := range blocks {
			sums = binary.LittleEndian.AppendUint64(sums, b.writtenSumLocked(chunk*chunkBlocks+i))
		}
		if _, err := f.WriteAt(sums, int64(8*chunk*chunkBlocks)); err != nil {
			return err
		}
	}
	return f.Truncate(int64(8 * b.blocks.count))
}

// shareSumLocked writes only to memory.
func (b *Blob) shareSumLocked(i int, sum uint64) {
	if b.sums != nil {
		// It can fail only on a page that is still all zeros, which vouch for nothing.
		_, _ = b.sums.WriteAt(binary.LittleEndian.AppendUint64(nil, sum), int64(8*i))
	}
}
