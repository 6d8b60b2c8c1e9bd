package cache

import (
	"fmt"
	"os"
	"syscall"

	"stoke.dev/stoke/internal/util/units"
)

const (
	// Overdraft is how far past its limit the cache goes when all that it holds
	// is pinned or in use, and a reader is waiting for bytes.
	Overdraft = 32 << 20

	page     = 4096
	headroom = 128 << 10 // For the index to grow, and for folders and extent trees.
)

// Usage is the cache's use of disk, in allocated bytes.
type Usage struct {
	Limit    int64 // As configured.
	Used     int64 // By the whole folder.
	Capacity int64 // The most that blobs can use: the limit less the index, or less if the disk is full.
	Free     int64 // What blobs can still take. Negative when over the limit.
	DiskFull bool  // The disk sets Capacity, not the limit.
}

// Limit is the most disk that the folder may use.
func (c *Cache) Limit() int64 { return c.limit }

// Usage reports the use of disk now.
func (c *Cache) Usage() Usage {
	_, byDisk := c.space()
	c.mu.Lock()
	defer c.mu.Unlock()
	byLimit := c.underLimitLocked()
	free := min(byLimit, byDisk)
	return Usage{Limit: c.limit, Used: c.used + c.overhead, Capacity: max(0, c.used+free), Free: free, DiskFull: byDisk < byLimit}
}

func (c *Cache) underLimitLocked() int64 { return c.limit - c.overhead - headroom - c.used }

// A FullError says how much must be freed before a reservation can succeed.
type FullError struct {
	Short int64
	// OneDisk says that the blob's own disk, of several, is what is short. Room on the others does not help, unless it moves.
	OneDisk bool
}

func (e *FullError) Error() string {
	const fix = "unpin a model, free disk space or raise --cache-size, or lower --min-free"
	return fmt.Sprintf("the cache is %s short, and all that it holds is pinned or in use; %s", units.Size(e.Short), fix)
}

// reserve counts n more bytes of a blob as used and not yet written, or gives a *FullError.
func (c *Cache) reserve(id ID, n int64, on *disk, state diskState, overdraw bool) error {
	if n == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	byLimit, byDisk := c.underLimitLocked(), on.room(state)
	if overdraw {
		byLimit += Overdraft
	}
	if short := n - min(byLimit, byDisk); short > 0 {
		return &FullError{Short: short, OneDisk: byDisk < byLimit && len(c.disks) > 1}
	}
	c.used += n
	on.unwritten.Add(n)
	c.announceLocked(Resized, id)
	return nil
}

// measureOverhead counts the index, and what the cache's owner keeps beside it.
func (c *Cache) measureOverhead() {
	entries, _ := os.ReadDir(c.dir)
	var n int64
	for _, e := range entries {
		if info, err := e.Info(); err == nil {
			n += allocated(info)
		}
	}
	c.mu.Lock()
	c.overhead = n
	c.mu.Unlock()
}

func allocated(info os.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Blocks * 512 }

// Footprint gives the disk that a complete object of this size takes.
func (c *Cache) Footprint(size int64) int64 {
	if c.blockSize < page { // Only tests have blocks smaller than the filesystem's.
		return size
	}
	return (size + page - 1) &^ (page - 1)
}
