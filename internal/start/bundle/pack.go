package bundle

import (
	"archive/tar"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

const bufferBytes = 256 << 10

// ErrChanged means that a folder is no longer as it was listed.
var ErrChanged = errors.New("the start cache changed while it was read")

// A Listing is a folder's entries at one moment, in a bundle's order.
type Listing struct {
	Entries []Entry
	LeftOut []string // Links that lead out of the folder, and paths that are past the limits.
}

// List walks a folder. It passes over sockets and their like, and whatever keep refuses.
func List(dir string, keep func(path string, isFolder bool) bool) (listing Listing, err error) {
	var bytes int64
	err = filepath.WalkDir(dir, func(full string, found fs.DirEntry, err error) error {
		if err != nil || full == dir {
			return err
		}
		rel := full[len(dir)+1:]
		canBePacked := found.IsDir() || found.Type().IsRegular() || found.Type() == fs.ModeSymlink
		if !canBePacked || !keep(rel, found.IsDir()) {
			return skip(found)
		}
		e, err := entryOf(dir, rel, found)
		if err != nil {
			return err
		}
		if e.check() != nil {
			listing.LeftOut = append(listing.LeftOut, rel)
			return skip(found)
		}
		listing.Entries = append(listing.Entries, e)
		bytes += e.Size
		if len(listing.Entries) > MaxEntries {
			return ErrTooMany
		}
		if bytes > MaxBytes {
			return ErrTooLarge
		}
		return nil
	})
	return listing, asChange(err)
}

func skip(found fs.DirEntry) error {
	if found.IsDir() {
		return fs.SkipDir
	}
	return nil
}

func asChange(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return ErrChanged
	}
	return err
}

// entryOf makes a link relative, since engines write absolute ones into their own folders.
func entryOf(dir, rel string, found fs.DirEntry) (Entry, error) {
	info, err := found.Info()
	if err != nil {
		return Entry{}, err
	}
	e := Entry{Path: rel, Mode: info.Mode() & (fs.ModeType | fs.ModePerm), ModTime: info.ModTime().UnixNano()}
	if e.Mode.IsRegular() {
		e.Size = info.Size()
	}
	if e.Mode.Type() != fs.ModeSymlink {
		return e, nil
	}
	full := filepath.Join(dir, rel)
	e.Link, err = os.Readlink(full)
	if err == nil && filepath.IsAbs(e.Link) {
		e.Link, err = filepath.Rel(filepath.Dir(full), e.Link)
	}
	e.Link = plainLink(e.Link)
	return e, err
}

// plainLink drops each "." and spare slash. Unlike path.Clean it leaves "..", whose meaning depends on the links before it.
func plainLink(relative string) string {
	names := slices.DeleteFunc(strings.Split(relative, "/"), func(name string) bool { return name == "" || name == "." })
	return cmp.Or(strings.Join(names, "/"), ".")
}

// Pack writes the entries of a folder as a bundle. The same entries give the same bytes.
func Pack(w io.Writer, dir string, entries []Entry) error {
	out := tar.NewWriter(w)
	buffer := make([]byte, bufferBytes)
	for _, e := range entries {
		if err := out.WriteHeader(headerOf(e)); err != nil {
			return err
		}
		if !e.Mode.IsRegular() {
			continue
		}
		if err := packFile(out, filepath.Join(dir, e.Path), e, buffer); err != nil {
			return asChange(err)
		}
	}
	return out.Close()
}

func headerOf(e Entry) *tar.Header {
	header := &tar.Header{
		Typeflag: tar.TypeReg, Name: e.Path, Linkname: e.Link, Size: e.Size, Mode: int64(e.Mode.Perm()), ModTime: time.Unix(0, e.ModTime),
		Format: tar.FormatPAX, // The others drop the fraction of a second.
	}
	switch e.Mode.Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
	}
	return header
}

func packFile(out io.Writer, full string, e Entry, buffer []byte) error {
	file, err := os.OpenFile(full, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	copied, err := io.CopyBuffer(out, io.LimitReader(file, e.Size), buffer)
	if err != nil {
		return err
	}
	after, err := file.Stat()
	if err == nil && (copied != e.Size || after.Size() != e.Size || after.ModTime().UnixNano() != e.ModTime) {
		return ErrChanged
	}
	return err
}
