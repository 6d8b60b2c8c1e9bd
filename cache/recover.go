package cache

// What a start makes of the index and the files. Nothing here is shared yet, so it takes no lock.

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/util/kvfile"
)

const filesPerTask = 1024

// load matches the index to the files, and deletes either without the other.
func (c *Cache) load() error {
	folder, err := os.Open(filepath.Join(c.dir, blobDir))
	if err != nil {
		return err
	}
	defer folder.Close()
	var names []string
	var listing errgroup.Group
	listing.Go(func() (err error) {
		names, err = folder.Readdirnames(-1)
		return err
	})
	index, records, err := kvfile.Open(filepath.Join(c.dir, indexFile), c.log)
	listErr := listing.Wait()
	if err != nil {
		return err
	}
	c.index = index
	c.loadEpochs(records)
	blobs, err := c.recoverAll(folder, names, records)
	if err := errors.Join(listErr, err); err != nil {
		index.Close()
		return err
	}

	c.blobs = make(map[ID]*Blob, len(blobs))
	for i, b := range blobs {
		// A crash may have lost blocks that were read and never checked, and the kernel may still have those.
		if id, isOwn := idOf(names[i]); isOwn && (b == nil || b.stamp == stamp{}) {
			c.newEpochLocked(id)
		}
		if b != nil {
			b.epoch = c.epochs[b.id]
			b.counted = b.diskBytes
			c.used += b.diskBytes
			c.blobs[b.id] = b
		}
	}
	for id := range records {
		if c.blobs[ID(id)] == nil {
			c.dirty[ID(id)] = true
		}
	}
	return nil
}

// recoverAll gives the blob of each name, or nil where there is none.
func (c *Cache) recoverAll(folder *os.File, names []string, records map[string][]byte) ([]*Blob, error) {
	if len(names) == 0 {
		return nil, nil
	}
	blobs := make([]*Blob, len(names))
	at := place{folder: int(folder.Fd()), user: uint32(os.Geteuid())}
	var tasks errgroup.Group
	tasks.SetLimit(2 * runtime.GOMAXPROCS(0))
	for first := 0; first < len(names); first += filesPerTask {
		tasks.Go(func() error {
			for i := first; i < min(first+filesPerTask, len(names)); i++ {
				var err error
				blobs[i], err = c.recoverFile(at, names[i], records)
				if errors.Is(err, fs.ErrPermission) {
					return err
				}
				if err != nil { // Its blocks stay unchecked, and the other files are still good.
					c.log.Error("cannot open a cache file; check the disk under --cache-dir", "cause", err)
				}
			}
			return nil
		})
	}
	return blobs, tasks.Wait()
}

// A place is the open folder of blobs, and the user who opened it.
type place struct {
	folder int
	user   uint32
}

// recoverFile brings a record in line with its file. For a file that is as it was
// recorded, that costs one system call.
func (c *Cache) recoverFile(at place, name string, records map[string][]byte) (*Blob, error) {
	id, isOwn := idOf(name)
	if !isOwn {
		return nil, nil
	}
	b := c.decode(id, records[string(id)])
	var st unix.Stat_t
	if err := unix.Fstatat(at.folder, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return b, &fs.PathError{Op: "stat", Path: c.path(id), Err: err}
	}
	if b == nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, os.Remove(c.path(id))
	}
	if st.Uid != at.user {
		if err := unix.Faccessat(at.folder, name, unix.R_OK|unix.W_OK, unix.AT_EACCESS); err != nil {
			return b, &fs.PathError{Op: "open", Path: c.path(id), Err: err}
		}
	}
	if b.stamp == (stamp{}) {
		// The file may hold more than the index says, and may even have been
		// completed and mapped in the second before a crash.
		b.sealed = st.Mode&unix.S_ISVTX != 0
		return b, b.recoverUnsynced()
	}
	b.sealed = true
	unchanged := b.stamp == stamp{st.Ino, st.Ctim.Nano()} && st.Size == b.size
	if unchanged && b.cachedBytes == b.size {
		for i, value := range b.blocks.hashed() {
			value.state = readable
			b.putLocked(i, value)
		}
	}
	return b, nil
}

// recoverUnsynced frees, or else counts, whatever the file has beyond its recorded blocks.
func (b *Blob) recoverUnsynced() error {
	f, err := os.OpenFile(b.c.path(b.id), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	b.forgetHoles(f)
	next := 0
	for i := range b.blocks.hashed() {
		b.clearRun(f, next, i)
		next = i + 1
	}
	b.clearRun(f, next, b.blocks.count)
	return nil
}

func (b *Blob) clearRun(f *os.File, lo, hi int) {
	if lo == hi {
		return
	}
	size := b.c.blockSize
	if !b.sealed && punch(f, int64(lo)*size, int64(hi-lo)*size) == nil {
		return
	}
	for i := lo; i < hi; i++ {
		b.putLocked(i, block{state: reserved})
	}
}

// forgetHoles withdraws the blocks that a power cut kept from the disk, so that they
// do not count as cached until a read finds out.
func (b *Blob) forgetHoles(f *os.File) {
	hole := int64(-1)
	for i := range b.blocks.hashed() {
		off, n := b.extent(i)
		if hole < off {
			found, err := unix.Seek(int(f.Fd()), off, unix.SEEK_HOLE)
			switch {
			case errors.Is(err, unix.ENXIO): // The file ends before this block.
				hole = off
			case err != nil:
				return
			default:
				hole = found
			}
		}
		if hole < off+n {
			b.putLocked(i, block{})
			b.vetted = false
		}
	}
}
