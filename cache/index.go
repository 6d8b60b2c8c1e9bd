package cache

// The index maps a blob's ID to its record, all little-endian:
//
//	| size: 8 | block size: 8 | inode: 8 | change time: 8 | vetted: 8 | xxhash of each block: 8, or 0 |
//
// The inode and change time are set only for a file that can be sealed, and has been synced. While
// they still match, it is believed. In every other case each block must match its
// hash before it is read, so a crash at any moment costs at most a fetch.

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/util/kvfile"
)

const recordHead = 40

func (b *Blob) encode() []byte {
	var s stamp
	if b.sealable() && !b.unsynced {
		s = b.stamp
	}
	var vetted uint64
	if b.vetted {
		vetted = 1
	}
	out := make([]byte, 0, recordHead+8*len(b.blocks))
	for _, n := range []uint64{uint64(b.size), uint64(b.c.blockSize), s.inode, uint64(s.changed), vetted} {
		out = binary.LittleEndian.AppendUint64(out, n)
	}
	for _, blk := range b.blocks {
		if blk.state < unchecked {
			blk.sum = 0
		}
		out = binary.LittleEndian.AppendUint64(out, blk.sum)
	}
	return out
}

// decode gives nil for a record that this cache cannot use.
func (c *Cache) decode(id ID, record []byte) *Blob {
	if len(record) < recordHead {
		return nil
	}
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(record[8*i:]) }
	size := int64(word(0))
	if size < 0 || size > maxSize || int64(word(1)) != c.blockSize || int64(len(record)) != recordHead+8*((size+c.blockSize-1)/c.blockSize) {
		return nil
	}
	b := c.newBlob(id, size)
	b.stamp = stamp{word(2), int64(word(3))}
	for i := range b.blocks {
		if b.blocks[i].sum = word(recordHead/8 + i); b.blocks[i].sum != 0 {
			b.set(i, unchecked)
			b.blocks[i].drained = true
		}
	}
	b.vetted = word(4) == 1 && b.cachedBytes == size
	return b
}

// load matches the index to the files, and deletes either without the other.
func (c *Cache) load() error {
	entries, err := os.ReadDir(filepath.Join(c.dir, blobDir))
	if err != nil {
		return err
	}
	var records map[string][]byte
	if c.index, records, err = kvfile.Open(filepath.Join(c.dir, indexFile), c.log); err != nil {
		return err
	}
	c.loadEpochs(records)
	for _, e := range entries {
		m := blobName.FindStringSubmatch(e.Name())
		if m == nil {
			continue
		}
		id := ID(m[1])
		if b := c.decode(id, records[m[1]]); b == nil || !e.Type().IsRegular() {
			err = os.Remove(c.path(id))
		} else {
			err = b.adopt()
			c.blobs[id] = b
		}
		if errors.Is(err, fs.ErrPermission) {
			c.index.Close()
			return err
		} else if err != nil { // Its blocks stay unchecked, and the other files are still good.
			c.log.Error("cannot open a cache file; check the disk under --cache-dir", "cause", err)
		}
	}
	clear(c.dirty)
	for id := range records {
		if c.blobs[ID(id)] == nil {
			c.dirty[ID(id)] = true
		}
	}
	return nil
}

// adopt brings a decoded blob in line with its file.
func (b *Blob) adopt() error {
	f, err := os.OpenFile(b.c.path(b.id), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	now, size, err := stampOf(f)
	if err != nil {
		return err
	}
	if b.stamp != (stamp{}) {
		b.sealed = true
		if now == b.stamp && size == b.size && b.cachedBytes == size {
			for i := range b.blocks {
				b.set(i, readable)
			}
		}
		return nil
	}
	// The file may hold more than the index says, and may even have been
	// completed and mapped in the second before a crash.
	info, err := f.Stat()
	b.sealed = err != nil || info.Mode()&mayBeMapped != 0
	b.forgetHoles(f)
	for lo := 0; lo < len(b.blocks); lo++ {
		hi := lo
		for hi < len(b.blocks) && b.blocks[hi].state == absent {
			hi++
		}
		if hi > lo && (b.sealed || punch(f, int64(lo)*b.c.blockSize, int64(hi-lo)*b.c.blockSize) != nil) {
			for i := lo; i < hi; i++ {
				b.set(i, reserved)
			}
		}
		lo = hi
	}
	return nil
}

// forgetHoles withdraws the blocks that a power cut kept from the disk, so that they
// do not count as cached until a read finds out.
func (b *Blob) forgetHoles(f *os.File) {
	hole := int64(-1)
	for i, blk := range b.blocks {
		off, n := b.extent(i)
		if blk.state == unchecked && hole < off {
			var err error
			if hole, err = unix.Seek(int(f.Fd()), off, unix.SEEK_HOLE); errors.Is(err, unix.ENXIO) {
				hole = off
			} else if err != nil {
				return
			}
		}
		if blk.state == unchecked && hole < off+n {
			b.set(i, absent)
		}
	}
}
