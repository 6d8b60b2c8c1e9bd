package cache

// A cache folder:
//
//	FORMAT          "stoke cache 1\n"; locked by the daemon that uses the folder
//	index.db        each blob's block hashes (see index.go)
//	blobs/ID.blob   the bytes

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"

	"golang.org/x/sys/unix"
)

const (
	formatVersion = 1
	formatFile    = "FORMAT"
	formatLine    = "stoke cache %d\n"
	indexFile     = "index.db"
	blobDir       = "blobs"
	blobSuffix    = ".blob"
)

// blobName matches the files that Stoke made, and so the only ones it deletes.
var blobName = regexp.MustCompile(`^([0-9a-f]{32})\.blob$`)

// claimFolder locks dir and checks its format. The lock ends with the file.
func claimFolder(dir string) (*os.File, error) {
	unusable := func(err error) error {
		return fmt.Errorf("cannot use the cache folder: %w; choose a writable --cache-dir", err)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, unusable(err)
	}
	f, err := os.OpenFile(filepath.Join(dir, formatFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, unusable(err)
	}
	if err = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = fmt.Errorf("the cache folder %s is in use by another daemon; stop that one, or choose another --cache-dir", dir)
	} else if err != nil {
		err = unusable(err)
	} else if err = checkFormat(f); err == nil {
		if err = os.MkdirAll(filepath.Join(dir, blobDir), 0o700); err == nil {
			return f, nil
		}
		err = unusable(err)
	}
	f.Close()
	return nil, err
}

func checkFormat(f *os.File) error {
	text, err := io.ReadAll(io.LimitReader(f, 100))
	if err != nil {
		return err
	}
	if len(text) == 0 {
		_, err := fmt.Fprintf(f, formatLine, formatVersion)
		return errors.Join(err, f.Sync())
	}
	var version int
	if _, err := fmt.Sscanf(string(text), formatLine, &version); err != nil {
		return fmt.Errorf("%s was not written by Stoke; choose an empty --cache-dir", f.Name())
	}
	if version != formatVersion {
		return fmt.Errorf("the cache folder %s has format %d, and this Stoke reads format %d; upgrade Stoke, or choose another --cache-dir",
			filepath.Dir(f.Name()), version, formatVersion)
	}
	return nil
}

// openElsewhere reports whether any descriptor or mapping but f has its file.
// A passthrough mapping outlives the FUSE handle that made it, and a refused
// lease is the only sign of it. Not every filesystem has leases, hence known.
func openElsewhere(f *os.File) (open, known bool) {
	_, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	if err == nil {
		_, _ = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK) // It cannot fail for the holder.
		return false, true
	}
	refused := errors.Is(err, unix.EAGAIN)
	return refused, refused
}

// A stamp changes whenever anyone writes, punches, cuts or replaces a file.
type stamp struct {
	inode   uint64
	changed int64
}

func stampOf(f *os.File) (s stamp, size int64, err error) {
	var st unix.Stat_t
	err = unix.Fstat(int(f.Fd()), &st)
	return stamp{st.Ino, st.Ctim.Nano()}, st.Size, err
}

func punch(f *os.File, off, n int64) error {
	return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, n)
}

// SampleFile names a file on the blobs' filesystem, for trials of what it supports.
func (c *Cache) SampleFile() string { return c.lock.Name() }
