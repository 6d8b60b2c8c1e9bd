package cache

// What a start makes of the index and the files. Nothing here is shared yet, so it takes no lock.

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/util/kvfile"
)

const (
	repairsAtOnce = 16
	accessSamples = 256
)

// load matches the index to the files, and deletes either without the other.
func (c *Cache) load() error {
	var files map[ID]foundFile
	var listing errgroup.Group
	listing.Go(func() (err error) {
		files, err = c.listFiles()
		return err
	})
	index, records, err := kvfile.Open(filepath.Join(c.dir, indexFile), c.log)
	listErr := listing.Wait()
	if err != nil {
		return err
	}
	c.index = index
	c.loadEpochs(records)
	if listErr == nil {
		listErr = c.recoverAll(files, records)
	}
	if listErr != nil {
		index.Close()
		return listErr
	}
	for id := range records {
		if c.blobs[ID(id)] == nil {
			c.dirty[ID(id)] = true
		}
	}
	return nil
}

// A foundFile is what a disk has under a blob's name.
type foundFile struct {
	disk      *disk
	isRegular bool
}

// listFiles finds the blobs' files. Two disks have the same one if the first was once set aside, and the older goes.
func (c *Cache) listFiles() (map[ID]foundFile, error) {
	files := map[ID]foundFile{}
	for _, d := range c.disks {
		if d.isSetAside() {
			continue
		}
		entries, err := listUnsorted(filepath.Join(d.dir, blobDir))
		if d.mayFail && isFault(err) {
			c.setAside(d, err)
			continue
		}
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			id, isOwn := idOf(entry.Name())
			if !isOwn {
				continue
			}
			found := foundFile{d, entry.Type().IsRegular()}
			if other, isTwin := files[id]; isTwin {
				found = keepNewer(id, found, other)
			}
			files[id] = found
		}
	}
	return files, nil
}

// keepNewer may choose wrongly and do no harm: a file that does not match its record must prove each block.
func keepNewer(id ID, newer, older foundFile) foundFile {
	var first, second unix.Stat_t
	_ = unix.Lstat(newer.disk.path(id), &first)
	_ = unix.Lstat(older.disk.path(id), &second)
	if second.Ctim.Nano() > first.Ctim.Nano() {
		newer, older = older, newer
	}
	_ = os.Remove(older.disk.path(id)) // The next start tries again.
	return newer
}

func listUnsorted(dir string) ([]fs.DirEntry, error) {
	folder, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	return folder.ReadDir(-1)
}

// recoverAll brings the records in line with the files. One that was complete and synced costs
// no system call: each open compares a file with its record, before any of it is read.
func (c *Cache) recoverAll(files map[ID]foundFile, records map[string][]byte) error {
	c.blobs = make(map[ID]*Blob, len(files))
	var repairs errgroup.Group
	repairs.SetLimit(repairsAtOnce)
	for id, file := range files {
		b := c.decode(id, records[string(id)], file.disk)
		if !file.isRegular {
			b = nil
		}
		if b != nil {
			c.blobs[id] = b
		}
		if b != nil && b.stamp != (stamp{}) {
			b.believe()
			continue
		}
		// A crash may have lost blocks that were read and never checked, and the kernel may still have those.
		c.newEpochLocked(id)
		repairs.Go(func() error { return c.repair(id, b, file.disk) })
	}
	if err := repairs.Wait(); err != nil {
		return err
	}
	for _, b := range c.blobs {
		b.epoch = c.epochs[b.id]
		b.counted = b.diskBytes
		c.used += b.diskBytes
		b.countOnDiskLocked(b.diskBytes, 0)
	}
	return c.checkAccess()
}

// believe takes a file that was recorded after its sync for what its record says.
func (b *Blob) believe() {
	b.sealed = true
	if b.cachedBytes < b.size {
		return
	}
	for i, value := range b.blocks.hashed() {
		value.state = readable
		b.putLocked(i, value)
	}
}

// repair deals with a file that has no record, and so no blob, or that was not synced.
// Only a lack of permission stops the start.
func (c *Cache) repair(id ID, b *Blob, on *disk) (err error) {
	if b == nil {
		err = os.Remove(on.path(id))
	} else {
		err = b.recoverUnsynced()
	}
	if err != nil && !errors.Is(err, fs.ErrPermission) { // Its blocks stay unchecked, and the other files are still good.
		c.log.Error("cannot open a cache file; "+on.advice(), "cause", err)
		return nil
	}
	return err
}

// checkAccess tries some of the files, which finds a folder that another user has filled.
func (c *Cache) checkAccess() error {
	tried := 0
	for _, b := range c.blobs {
		err := unix.Faccessat(unix.AT_FDCWD, b.path(), unix.R_OK|unix.W_OK, unix.AT_EACCESS)
		if errors.Is(err, fs.ErrPermission) {
			return &fs.PathError{Op: "open", Path: b.path(), Err: err}
		}
		tried++
		if tried == accessSamples {
			break
		}
	}
	return nil
}

// recoverUnsynced frees, or else counts, whatever the file has beyond its recorded blocks.
func (b *Blob) recoverUnsynced() error {
	f, err := os.OpenFile(b.path(), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	// It may even have been completed and mapped, in the second before a crash.
	b.sealed = info.Mode()&mayBeMapped != 0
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
