package cache

// The index maps a blob's ID to its record, all little-endian:
//
//	| size: 8 | block size: 8 | inode: 8 | change time: 8 | vetted: 8 | xxhash of each block: 8, or 0 |
//
// The inode and change time are set only for a file that can be sealed, and has been synced. While
// they still match, it is believed. In every other case each block must match its
// hash before it is read, so a crash at any moment costs at most a fetch.
//
// A huge file with few blocks has the top bit of its block size set, and lists only those:
//
//	| the same five fields | for each block that has a hash: its number: 8, its xxhash: 8 |
//
// The first release takes that for another block size, and fetches the blocks again.

import "encoding/binary"

const (
	recordHead = 40
	sparseFlag = 1 << 63
	// sparseFrom is the number of blocks from which a record may list only those that it has.
	sparseFrom = 8192
)

// encodeLocked gives the blob's record. b.fileMu and b.mu are held.
func (b *Blob) encodeLocked() []byte {
	var s stamp
	if b.sealableLocked() && !b.unsynced {
		s = b.stamp
	}
	var vetted uint64
	if b.vetted {
		vetted = 1
	}
	blockSize := uint64(b.c.blockSize)
	sparse := b.blocks.count >= sparseFrom && b.cachedBytes < b.size/4
	if sparse {
		blockSize |= sparseFlag
	}
	out := make([]byte, 0, recordHead+8)
	for _, n := range []uint64{uint64(b.size), blockSize, s.inode, uint64(s.changed), vetted} {
		out = binary.LittleEndian.AppendUint64(out, n)
	}
	if sparse {
		for i := range b.blocks.hashed() {
			out = binary.LittleEndian.AppendUint64(out, uint64(i))
			out = binary.LittleEndian.AppendUint64(out, b.writtenSumLocked(i))
		}
		return out
	}
	for i := range b.blocks.count {
		out = binary.LittleEndian.AppendUint64(out, b.writtenSumLocked(i))
	}
	return out
}

// decode gives nil for a record that this cache cannot use. The blob is not counted yet.
func (c *Cache) decode(id ID, record []byte, on *disk) *Blob {
	if len(record) < recordHead {
		return nil
	}
	size := int64(word(record, 0))
	if size < 0 || size > maxSize || int64(word(record, 1)&^sparseFlag) != c.blockSize {
		return nil
	}
	b := c.newBlob(id, size, on)
	decodeSums := b.decodeDense
	if word(record, 1)&sparseFlag != 0 {
		decodeSums = b.decodeSparse
	}
	if !decodeSums(record[recordHead:]) {
		return nil
	}
	b.stamp = stamp{word(record, 2), int64(word(record, 3))}
	b.vetted = word(record, 4) == 1 && b.cachedBytes == size
	return b
}

func word(record []byte, i int) uint64 { return binary.LittleEndian.Uint64(record[8*i:]) }

func (b *Blob) decodeDense(sums []byte) (ok bool) {
	if len(sums) != 8*b.blocks.count {
		return false
	}
	for i := range b.blocks.count {
		b.restoreSum(i, word(sums, i))
	}
	return true
}

func (b *Blob) decodeSparse(pairs []byte) (ok bool) {
	for ; len(pairs) >= 16; pairs = pairs[16:] {
		if word(pairs, 0) >= uint64(b.blocks.count) {
			return false
		}
		b.restoreSum(int(word(pairs, 0)), word(pairs, 1))
	}
	return len(pairs) == 0
}

func (b *Blob) restoreSum(i int, sum uint64) {
	if sum != 0 {
		b.putLocked(i, block{sum: sum, state: unchecked, drained: true})
	}
}
