// Package cache keeps object bytes on disk.
//
// Each object version is a Blob: one sparse file at the object's own offsets,
// and a map of its blocks. A Writer reserves space, then fills blocks and hashes
// them as they arrive. A Hold waits for bytes and keeps them in place. Every
// second the maps are recorded in the index and, unless a load is rushing, the files synced.
//
// A Direct Writer fills memory instead, from which the bytes are read at once, and written
// with O_DIRECT a little later. So they never enter the page cache of the file.
//
// A hole reads as zeros, and zeros are plausible weights, so no byte may be
// read except under a filled Hold or from a sealed Blob.
//
// The package has no network and no policy. When space runs out it says by how
// much, and its owner removes or trims what it can spare.
package cache

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/internal/util/kvfile"
)

const defaultBlockSize = 1 << 20

// An ID names a blob. It is also its file's name, so no key reaches a path.
type ID string

// NewID gives the ID of one version of one object.
func NewID(source, key, version string, size int64) ID {
	text := make([]byte, 0, 256)
	for _, part := range []string{source, key, version} {
		text = append(strconv.AppendQuote(text, part), ' ')
	}
	sum := sha256.Sum256(strconv.AppendInt(text, size, 10))
	return ID(hex.EncodeToString(sum[:16]))
}

// Options configure a Cache.
type Options struct {
	// Limit gives the most disk that the folder may use, from its filesystem's size.
	Limit func(filesystemBytes int64) int64
	// MinFree gives what to leave free on a filesystem of that size. Nil means 2%, and at most 256 MiB.
	MinFree func(filesystemBytes int64) int64
	// Disks are folders, one on each disk, for new blobs in place of the cache's own. Limit then gets the sum of their sizes.
	Disks []string
	// BlockSize is the unit of hashing and of space. Zero means 1 MiB.
	BlockSize int64
	// Direct allows Writers that leave no copy in the page cache. It takes up to 160 blocks of memory.
	Direct bool
	Log    *slog.Logger
}

// A Cache is one cache folder, safe for concurrent use.
type Cache struct {
	dir       string
	limit     int64
	minFree   func(filesystemBytes int64) int64
	blockSize int64
	log       *slog.Logger
	opened    time.Time
	home      *disk          // The cache's own folder.
	disks     []*disk        // All that may have files, by number.
	given     []*disk        // Those for new files.
	ring      *ring          // Nil unless Options.Direct is set.
	tasks     sync.WaitGroup // Flushers, and the warming of the ring.
	index     *kvfile.File
	stop      chan struct{}
	stopped   chan struct{}

	eventsWaiting chan struct{}
	diskLost      chan struct{}

	landed     atomic.Int64  // Bytes of loads written since the last turn of the commit loop.
	damaged    atomic.Int64  // Bytes found damaged since Open.
	clock      atomic.Uint32 // Ticks at each use of a block.
	pins       atomic.Int64
	lentBlocks atomic.Int64
	lendFrom   atomic.Int64 // The time after opened from which blocks may be lent unpinned again.
	committing sync.Mutex   // Held for a whole commit, which keeps them in order.

	// mu guards the fields below. It comes after a blob's locks, and is never held across a system call.
	mu        sync.Mutex
	blobs     map[ID]*Blob
	dirty     map[ID]bool // Blobs, present or removed, that the index is behind on.
	used      int64       // Disk bytes that blobs occupy or have reserved.
	overhead  int64       // Disk bytes of everything else in the folder.
	epochs    map[ID]int
	newEpochs map[ID]bool // Those that the index is behind on.
	lastEpoch int
	events    map[EventKind]map[ID]bool // Nil until Watch.
}

// Open takes the cache folder dir for this process, and makes it if need be.
func Open(dir string, opts Options) (*Cache, error) {
	c := &Cache{
		dir: dir, blockSize: cmp.Or(opts.BlockSize, defaultBlockSize), log: cmp.Or(opts.Log, slog.Default()), opened: time.Now(),
		stop: make(chan struct{}), stopped: make(chan struct{}), dirty: map[ID]bool{},
		epochs: map[ID]int{}, newEpochs: map[ID]bool{}, eventsWaiting: make(chan struct{}, 1), diskLost: make(chan struct{}, 1),
	}
	if err := c.open(opts); err != nil {
		c.release()
		return nil, err
	}
	c.measureOverhead()
	go c.commitLoop()
	for _, d := range c.disks {
		if d.mayFail {
			go c.watch(d)
		}
	}
	return c, nil
}

func (c *Cache) open(opts Options) (err error) {
	if opts.Direct && c.blockSize%page == 0 {
		c.ring, err = newRing(c.blockSize)
		if err != nil {
			return fmt.Errorf("make the cache's buffers: %w", err)
		}
	}
	c.minFree = opts.MinFree
	if c.minFree == nil {
		c.minFree = defaultMinFree
	}
	if err := c.openDisks(opts.Disks); err != nil {
		return err
	}
	total, _ := c.space()
	c.limit = opts.Limit(total)
	if err := c.load(); err != nil {
		return fmt.Errorf("open the cache folder %s: %w; check its permissions and free space, or choose another --cache-dir", c.dir, err)
	}
	return nil
}

// release gives up whatever open has taken, but for the index.
func (c *Cache) release() {
	if c.ring != nil {
		c.ring.close()
	}
	for _, d := range c.disks {
		d.lock.Close() // It has nothing unwritten.
	}
}

// Close records all that is readable and gives the folder up.
func (c *Cache) Close() error {
	close(c.stop)
	<-c.stopped
	c.tasks.Wait()
	defer c.release()
	return errors.Join(c.Commit(), c.index.Close())
}

func (c *Cache) find(id ID) *Blob {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.blobs[id]
}

// Info is a blob's state at one moment. An unknown blob has only an Epoch.
type Info struct {
	CachedBytes int64 // Of the object.
	DiskBytes   int64 // Occupied or reserved.
	LostBytes   int64 // Withdrawn so far because the file was cut or deleted from outside.
	Complete    bool  // Every block is readable.
	Unwritten   bool  // Some readable blocks are not in its file yet.
	Trailing    bool  // Its disk is so far behind that some of those have been lent.
	Sealable    bool  // Complete, all in its file, and not a window.
	Sealed      bool
	Open        bool
	Vetted      bool // See MarkVetted.
	Disk        int  // A number that the blobs of one disk share.
	Epoch       int  // It rises when the blob is removed or found damaged, and outlasts a restart. Earlier copies should go.
}

// Info describes a blob without opening it. It never waits for the disk.
func (c *Cache) Info(id ID) Info {
	c.mu.Lock()
	b := c.blobs[id]
	if b == nil {
		defer c.mu.Unlock()
		return Info{Epoch: c.epochs[id]}
	}
	c.mu.Unlock()
	return b.Info()
}

// Damaged counts the bytes that have been withdrawn as cut, unreadable or wrong.
func (c *Cache) Damaged() int64 { return c.damaged.Load() }

// Extents calls f for each run of a blob's bytes that is cached. f must not call the cache.
func (c *Cache) Extents(id ID, f func(off, n int64)) {
	b := c.find(id)
	if b == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.cachedBytes == b.size {
		f(0, b.size)
		return
	}
	for i := range b.blocks.hashed() {
		f(b.extent(i))
	}
}

// IDs lists every blob.
func (c *Cache) IDs() []ID {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.AppendSeq(make([]ID, 0, len(c.blobs)), maps.Keys(c.blobs))
}
