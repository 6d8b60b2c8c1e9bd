package bundle

// Each entry is made by its own name, in the descriptor of a folder that was made just before. So no
// path is ever followed, and a file costs no lookup.

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

const folderFlags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC

// An unpacker has the folders that lead to the last entry open.
type unpacker struct {
	folders []madeFolder
	buffer  []byte
}

type madeFolder struct {
	Entry
	fd int
}

// Unpack fills an empty folder, and reads in to its end. After an error, the folder is not to be used.
func Unpack(in io.Reader, dir string) ([]Entry, error) {
	root, err := unix.Open(dir, folderFlags, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", dir, err)
	}
	u := &unpacker{folders: []madeFolder{{fd: root}}, buffer: make([]byte, bufferBytes)}
	defer u.close()

	var made []Entry
	for entries := newReader(in); ; {
		e, err := entries.next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, err
		}
		if err := u.add(e, entries); err != nil {
			return nil, fmt.Errorf("write %.80q: %w", e.Path, err)
		}
		made = append(made, e)
	}
	if err := u.climbTo(0); err != nil {
		return nil, err
	}
	_, err = io.Copy(io.Discard, in) // A stream that was cut between two entries says so only here.
	return made, err
}

func (u *unpacker) close() {
	for _, folder := range u.folders {
		unix.Close(folder.fd)
	}
}

// climbTo finishes the folders below a depth. Their times are set last, since each entry changes them.
func (u *unpacker) climbTo(depth int) error {
	for last := len(u.folders) - 1; last > depth; last-- {
		folder := u.folders[last]
		unix.Close(folder.fd)
		u.folders = u.folders[:last]
		if err := setTime(u.folders[last-1].fd, folder.Entry); err != nil {
			return err
		}
	}
	return nil
}

func (u *unpacker) add(e Entry, content io.Reader) error {
	if err := u.climbTo(e.depth()); err != nil {
		return err
	}
	parent := u.folders[e.depth()].fd
	var err error
	switch e.Mode.Type() {
	case fs.ModeDir:
		return u.addFolder(parent, e)
	case fs.ModeSymlink:
		err = unix.Symlinkat(e.Link, parent, path.Base(e.Path))
	default:
		err = u.addFile(parent, e, content)
	}
	if err != nil {
		return err
	}
	return setTime(parent, e)
}

// addFolder leaves the folder writable whatever its mode was, so that it can be filled and removed.
func (u *unpacker) addFolder(parent int, e Entry) error {
	if err := unix.Mkdirat(parent, path.Base(e.Path), uint32(e.Mode.Perm())|0o700); err != nil {
		return err
	}
	fd, err := unix.Openat(parent, path.Base(e.Path), folderFlags, 0)
	if err == nil {
		u.folders = append(u.folders, madeFolder{e, fd})
	}
	return err
}

func (u *unpacker) addFile(parent int, e Entry, content io.Reader) error {
	fd, err := unix.Openat(parent, path.Base(e.Path), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, uint32(e.Mode.Perm()))
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), e.Path)
	_, err = io.CopyBuffer(struct{ io.Writer }{file}, content, u.buffer) // The file's own ReadFrom would make a buffer for each.
	return errors.Join(err, file.Close())
}

func setTime(parent int, e Entry) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(e.ModTime)}
	return unix.UtimesNanoAt(parent, path.Base(e.Path), times, unix.AT_SYMLINK_NOFOLLOW)
}
