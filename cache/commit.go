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
	for failing, skipped := false, 0; ; {
		select {
		case <-c.stop:
			return
		case <-tick.C:
		}
		if skipped++; c.landed.Swap(0) <= rushBytes || skipped > rushTurns {
			skipped = 0
		}
		err := c.commit(skipped == 0)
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
func (c *Cache) Commit() error { return c.commit(true) }

func (c *Cache) commit(sync bool) error {
	c.committing.Lock()
	defer c.committing.Unlock()
	defer c.measureOverhead()
	records, files := c.takeDirty(sync)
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
		for key := range records {
			c.markDirty(key)
		}
		if errors.Is(err, kvfile.ErrReplaced) {
			for id := range c.blobs {
				c.dirty[id] = true
			}
			for id := range c.epochs {
				c.newEpochs[id] = true
			}
		}
	}
	return err
}

// takeDirty gives the records to write, and the files to sync before that. Without
// sync, a blob that needs one stays dirty.
func (c *Cache) takeDirty(sync bool) (map[string][]byte, map[*Blob]*os.File) {
	c.mu.Lock()
	defer c.mu.Unlock()
	records, files := map[string][]byte{}, map[*Blob]*os.File{}
	for id := range c.dirty {
		b := c.blobs[id]
		if records[string(id)] = nil; b != nil {
			if sync && b.file != nil {
				files[b], b.syncing, b.unsynced = b.file, true, false
			}
			records[string(id)] = b.encode()
		}
		if sync || b == nil || b.file == nil {
			delete(c.dirty, id)
		}
	}
	c.takeEpochs(records)
	return records, files
}
