package cache

// The index maps a blob's ID to its record, all little-endian:
//
//	| size: 8 | block size: 8 | inode: 8 | change time: 8 | vetted: 8 | xxhash of each block: 8, or 0 |
//
// The inode and change time are set only for a file that can be sealed. While they
// still match, it is believed. In every other case each block must match its
// hash before it is read, so a crash at any moment costs at most a fetch.

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/kvfile"
)

const (
	commitEvery = time.Second
	recordHead  = 40

	// While bytes land this fast, a commit is put off for a few turns: write-back
	// takes CPU and locks from the load, and a crash would cost only seconds.
	rushBytes = 256 << 20
	rushTurns = 4
)

func (b *Blob) encode() []byte {
	var s stamp
	if b.sealable() {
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

func (c *Cache) commitLoop() {
	defer close(c.stopped)
	tick := time.NewTicker(commitEvery)
	defer tick.Stop()
	for failing, skipped := false, 0; ; {
		select {
		case <-c.stop:
			return
		case <-tick.C:
		}
		if skipped++; c.landed.Swap(0) > rushBytes && skipped <= rushTurns {
			continue
		}
		skipped = 0
		err := c.Commit()
		if err != nil && !failing {
			c.log.Error("cannot save the cache's index, so new bytes will not survive a restart; check the disk under --cache-dir", "cause", err)
		}
		failing = err != nil
	}
}

// Commit makes all that is readable now survive a restart. It also runs by
// itself, and no reader waits for it.
//
// The records are taken before the sync. Taken after it:
//
//	commit:  sync
//	fetcher: write the last block
//	commit:  record the file as complete
//	power fails: the index vouches for a hole
func (c *Cache) Commit() error {
	c.committing.Lock()
	defer c.committing.Unlock()
	defer c.measureOverhead()
	records, files := c.takeDirty()
	for b, f := range files {
		err := f.Sync()
		c.mu.Lock()
		if b.syncing = false; err != nil && b.file == f {
			// The kernel may have dropped the pages, and a second sync would report success.
			c.log.Error("a cache file could not be synced, and will be checked; check the disk under --cache-dir", "cause", err)
			_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
			_ = b.distrust(b.size)
			records[string(b.id)] = nil
		}
		b.closeIfIdle()
		c.mu.Unlock()
	}
	if len(records) == 0 {
		return nil
	}
	err := c.index.Write(records)
	if err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		for id := range records {
			c.dirty[ID(id)] = true
		}
		for id := range c.blobs {
			if errors.Is(err, kvfile.ErrReplaced) {
				c.dirty[id] = true
			}
		}
	}
	return err
}

func (c *Cache) takeDirty() (map[string][]byte, map[*Blob]*os.File) {
	c.mu.Lock()
	defer c.mu.Unlock()
	records, files := map[string][]byte{}, map[*Blob]*os.File{}
	for id := range c.dirty {
		records[string(id)] = nil
		if b := c.blobs[id]; b != nil {
			records[string(id)] = b.encode()
			if b.file != nil {
				files[b], b.syncing = b.file, true
			}
		}
	}
	clear(c.dirty)
	return records, files
}
