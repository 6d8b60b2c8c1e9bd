package cache

// A cache folder:
//
//	FORMAT          "stoke cache 1\n"; locked by the daemon that uses the folder
//	index.db        each blob's block hashes (see index.go)
//	blobs/ID.blob   the bytes; the sticky bit marks a file that may be mapped
//
// The folder of another disk has only FORMAT and blobs.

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
	"strings"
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

// idOf gives the ID in the name of a file that Stoke made. It deletes no other files.
func idOf(name string) (id ID, ok bool) {
	digits, ok := strings.CutSuffix(name, blobSuffix)
	return ID(digits), ok && len(digits) == 32 && strings.Trim(digits, "0123456789abcdef") == ""
}

// ownName matches what a daemon keeps in the folder itself.
var ownName = regexp.MustCompile(`^(FORMAT|blobs|loads|usage|lost\+found|stoke\.sock|(pins\.json|\w+\.db)(\.\w+)?)$`)

func errUnusable(err error, flag string) error {
	return fmt.Errorf("cannot use the cache folder: %w; choose a writable %s", err, flag)
}

// claimFolder locks dir and checks its format. The lock ends with the file. flag is the setting that names dir.
func claimFolder(dir, flag string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, errUnusable(err, flag)
	}
	if err := makePrivate(dir, flag); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(filepath.Join(dir, formatFile), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, errUnusable(err, flag)
	}
	if err := lockAndPrepare(dir, flag, f); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func lockAndPrepare(dir, flag string, format *os.File) error {
	err := unix.Flock(int(format.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("the cache folder %s is in use by another daemon; stop that one, or choose another %s", dir, flag)
	}
	if err != nil {
		return errUnusable(err, flag)
	}
	if err := checkFormat(format, flag); err != nil {
		return err
	}
	if err := makeBlobDir(dir); err != nil {
		return errUnusable(err, flag)
	}
	return nil
}

// makePrivate closes the folder to other users, if it is Stoke's alone. One that also
// holds other things keeps its mode, unless others could replace Stoke's files in it.
func makePrivate(dir, flag string) error {
	var st unix.Stat_t
	if err := unix.Stat(dir, &st); err != nil {
		return errUnusable(err, flag)
	}
	entries, _ := os.ReadDir(dir) // If it cannot be read, the next step says so.
	refusal := fmt.Errorf("anyone may write in the cache folder %s; choose an empty %s, or run `chmod 700` on it", dir, flag)
	anyoneWrites := st.Mode&0o002 != 0
	if anyoneWrites && slices.ContainsFunc(entries, isPlanted) {
		return refusal
	}
	if st.Mode&0o077 == 0 {
		return nil
	}
	shared := slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return !ownName.MatchString(e.Name()) })
	if !shared && os.Chmod(dir, 0o700) == nil {
		return nil
	}
	if anyoneWrites && st.Mode&unix.S_ISVTX == 0 {
		return refusal
	}
	return nil
}

// isPlanted reports whether another user has made a file under one of Stoke's names.
func isPlanted(e fs.DirEntry) bool {
	info, err := e.Info()
	if err != nil || !ownName.MatchString(e.Name()) {
		return false
	}
	owner := int(info.Sys().(*syscall.Stat_t).Uid)
	return owner != 0 && owner != os.Geteuid()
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

func checkFormat(f *os.File, flag string) error {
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
		return fmt.Errorf("%s was not written by Stoke; choose an empty %s", f.Name(), flag)
	}
	if version != formatVersion {
		return fmt.Errorf("the cache folder %s has format %d, and this Stoke reads format %d; upgrade Stoke, or choose another %s",
			filepath.Dir(f.Name()), version, formatVersion, flag)
	}
	return nil
}

func punch(f *os.File, off, n int64) error {
	return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, n)
}

// SampleFile names a file on the blobs' filesystem, for trials of what it supports.
func (c *Cache) SampleFile() string { return append(c.inService(), c.home)[0].lock.Name() }
