package cache

// A blob's epoch tells the mount when the kernel's copy of its bytes must not be used
// again. Behind a keeper that copy outlives this process, so epochs are in the index too:
//
//	"epoch " ID  →  | epoch: 8, little-endian |
//
// An epoch is written in the same transaction as its blob's next record. If a crash comes
// first, the old record no longer matches the file, which begins a new epoch by itself.

import (
	"encoding/binary"
	"strings"
)

const (
	epochKey = "epoch "
	// keptEpochs bounds their memory. The kernel keeps no page for that many evictions.
	keptEpochs = 50_000
)

// newEpochLocked begins a blob's next epoch, and gives it.
func (c *Cache) newEpochLocked(id ID) int {
	c.lastEpoch++
	c.epochs[id] = c.lastEpoch
	c.newEpochs[id] = true
	if len(c.epochs) <= 2*keptEpochs {
		return c.lastEpoch
	}
	for old, epoch := range c.epochs {
		if epoch < c.lastEpoch-keptEpochs {
			delete(c.epochs, old)
			c.newEpochs[old] = true
		}
	}
	return c.lastEpoch
}

// takeEpochs adds the epochs that have changed to the records.
func (c *Cache) takeEpochs(records map[string][]byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id := range c.newEpochs {
		records[epochKey+string(id)] = nil
		if epoch := c.epochs[id]; epoch > 0 {
			records[epochKey+string(id)] = binary.LittleEndian.AppendUint64(nil, uint64(epoch))
		}
	}
	c.newEpochs = map[ID]bool{}
}

// loadEpochs takes the epochs out of the index's records.
func (c *Cache) loadEpochs(records map[string][]byte) {
	for key, record := range records {
		id, ok := strings.CutPrefix(key, epochKey)
		if ok && len(record) == 8 {
			epoch := int(binary.LittleEndian.Uint64(record) & (1<<62 - 1))
			c.epochs[ID(id)] = epoch
			c.lastEpoch = max(c.lastEpoch, epoch)
			delete(records, key)
		}
	}
}

// markDirtyLocked has the next commit write a record again.
func (c *Cache) markDirtyLocked(key string) {
	if id, ok := strings.CutPrefix(key, epochKey); ok {
		c.newEpochs[ID(id)] = true
	} else {
		c.dirty[ID(key)] = true
	}
}
