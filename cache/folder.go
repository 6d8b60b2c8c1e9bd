package cache

// A cache folder:
//
//	FORMAT          "stoke cache 1\n"; locked by the daemon that uses the folder
//	index.db        each blob's block hashes (see index.go)
//	blobs/ID.blob   the bytes; the sticky bit marks a file that may be mapped

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"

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

// ownName matches what a daemon keeps in the folder itself.
var ownName = regexp.MustCompile(`^(FORMAT|blobs|usage|lost\+found|stoke\.sock|(pins\.json|\w+\.db)(\.\w+)?)$`)

// claimFolder locks dir and checks its format. The lock ends with the file.
func claimFolder(dir string) (*os.File, error) {
	unusable := func(err error) error {
		return fmt.Errorf("cannot use the cache folder: %w; choose a writable --cache-dir", err)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, unusable(err)
	}
	if err := makePrivate(dir); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(filepath.Join(dir, formatFile), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, unusable(err)
	}
	if err = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = fmt.Errorf("the cache folder %s is in use by another daemon; stop that one, or choose another --cache-dir", dir)
	} else if err != nil {
		err = unusable(err)
	} else if err = checkFormat(f); err == nil {
		if err = makeBlobDir(dir); err == nil {
			return f, nil
		}
		err = unusable(err)
	}
	f.Close()
	return nil, err
}

// makePrivate closes the folder to other users, if it is Stoke's alone. One that also
// holds other things keeps its mode, unless others could replace Stoke's files in it.
func makePrivate(dir string) error {
	var st unix.Stat_t
	if err := unix.Stat(dir, &st); err != nil {
		return err
	}
	entries, _ := os.ReadDir(dir) // If it cannot be read, the next step says so.
	shared := slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return !ownName.MatchString(e.Name()) })
	planted := st.Mode&0o002 != 0 && slices.ContainsFunc(entries, func(e fs.DirEntry) bool {
		info, err := e.Info()
		return err == nil && ownName.MatchString(e.Name()) && !slices.Contains([]int{0, os.Geteuid()}, int(info.Sys().(*syscall.Stat_t).Uid))
	})
	closed := !planted && (st.Mode&0o077 == 0 || !shared && os.Chmod(dir, 0o700) == nil)
	if closed || !planted && (st.Mode&0o002 == 0 || st.Mode&unix.S_ISVTX != 0) {
		return nil
	}
	return fmt.Errorf("anyone may write in the cache folder %s; choose an empty --cache-dir, or run `chmod 700` on it", dir)
}

func makeBlobDir(dir string) error {
	blobs := filepath.Join(dir, blobDir)
	if err := os.MkdirAll(blobs, 0o700); err != nil {
		return err
	}
	if info, err := os.Lstat(blobs); err != nil || !info.IsDir() {
		return cmp.Or(err, fmt.Errorf("%s is a link, which could lead outside it", blobs))
	}
	return os.Chmod(blobs, 0o700)
}

// create opens a blob's file. It replaces a link, and a folder that was deleted.
func (c *Cache) create(id ID) (*os.File, error) {
	const flags = os.O_RDWR | os.O_CREATE | unix.O_NOFOLLOW
	f, err := os.OpenFile(c.path(id), flags, 0o600)
	if errors.Is(err, unix.ELOOP) && os.Remove(c.path(id)) == nil || errors.Is(err, fs.ErrNotExist) && makeBlobDir(c.dir) == nil {
		return os.OpenFile(c.path(id), flags, 0o600)
	}
	return f, err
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
// lease is the only sign of it. Not every filesystem has leases.
func openElsewhere(f *os.File) bool {
	_, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	if err == nil {
		_, _ = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK) // It cannot fail for the holder.
	}
	return errors.Is(err, unix.EAGAIN)
}

func punch(f *os.File, off, n int64) error {
	return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, n)
}

// SampleFile names a file on the blobs' filesystem, for trials of what it supports.
func (c *Cache) SampleFile() string { return c.lock.Name() }
