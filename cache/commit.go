package cache

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/util/kvfile"
)

const (
	commitEvery = time.Second

	// While a load's bytes land this fast, their hashes are recorded but the sync is put
	// off: write-back takes CPU and locks from the load. Only a power cut can tell.
	rushBytes = 64 << 20
	rushTurns = 30
)

func (c *Cache) commitLoop() {
	defer close(c.stopped)
	tick := time.NewTicker(commitEvery)
	defer tick.Stop()
	failing := false
	turnsUnsynced := 0
	for {
		select {
		case <-c.stop:
			return
		case <-tick.C:
		}
		if c.ring != nil {
			c.ring.age()
		}
		rushing := c.landed.Swap(0) > rushBytes
		turnsUnsynced++
		if !rushing || turnsUnsynced > rushTurns {
			turnsUnsynced = 0
		}
		err := c.commit(turnsUnsynced == 0)
		if err != nil && !failing {
			c.log.Error("cannot save the cache's index, so new bytes will not survive a restart; check the disk under --cache-dir", "cause", err)
		}
		failing = err != nil
	}
}

// Commit makes all that is in the files now survive a restart. It also runs by
// itself, and no reader waits for it.
//
// The records are taken before the sync. Taken after it:
//
//	commit:  sync
//	fetcher: write the last block
//	commit:  record the file as complete
//	power fails: the index vouches for a hole
func (c *Cache) Commit() error { return c.commit(true) }

// commit without sync records only the hashes, and a blob that needs a sync stays dirty.
func (c *Cache) commit(sync bool) error {
	c.committing.Lock()
	defer c.committing.Unlock()
	defer c.measureOverhead()
	records := map[string][]byte{}
	toSync := map[*Blob]*os.File{}
	for id := range c.takeDirty() {
		records[string(id)] = nil
		b := c.find(id)
		if b == nil {
			continue
		}
		record, file := b.takeRecord(sync)
		records[string(id)] = record
		if file != nil {
			toSync[b] = file
		}
	}
	c.takeEpochs(records)
	for b, file := range toSync {
		if !b.sync(file) {
			records[string(b.id)] = nil
		}
	}
	if len(records) == 0 {
		return nil
	}
	err := c.index.Write(records)
	if err != nil {
		c.writeAgain(records, errors.Is(err, kvfile.ErrReplaced))
	}
	return err
}

func (c *Cache) takeDirty() map[ID]bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	dirty := c.dirty
	c.dirty = map[ID]bool{}
	return dirty
}

// takeRecord gives the blob's record, and the file to sync before that is written, if any.
func (b *Blob) takeRecord(sync bool) (record []byte, toSync *os.File) {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	if b.removed {
		return nil, nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.dirty = false
	switch {
	case b.file == nil:
	case sync:
		toSync = b.file
		b.syncing = true
		b.unsynced = false
	default:
		b.markDirtyLocked()
	}
	return b.encodeLocked(), toSync
}

// sync reports whether the record that was taken before it may be written.
func (b *Blob) sync(file *os.File) (ok bool) {
	err := file.Sync()
	if err != nil {
		b.blame()
	}
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	defer b.closeIfIdleLocked()
	b.syncing = false
	if err == nil || b.removed {
		return !b.removed
	}
	if b.file != file || b.disk.Load().isSetAside() { // The blob is leaving its disk.
		return false
	}
	// The kernel may have dropped the pages, and a second sync would report success.
	b.c.log.Error("a cache file could not be synced, and will be checked; "+b.disk.Load().advice(), "cause", err)
	_ = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)
	_ = b.distrustLocked(b.size)
	return false
}

// writeAgain leaves records for the next commit, or with all every record that there is.
func (c *Cache) writeAgain(records map[string][]byte, all bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range records {
		c.markDirtyLocked(key)
	}
	if !all {
		return
	}
	for id := range c.blobs {
		c.dirty[id] = true
	}
	for id := range c.epochs {
		c.newEpochs[id] = true
	}
}
