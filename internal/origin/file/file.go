// Package file is the file:// source: a folder, usually a slow network share.
package file

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"log/slog"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"stoke.dev/stoke/internal/origin"
)

// Source serves the regular files under one folder. It follows symbolic links
// as long as they stay inside.
type Source struct {
	dir string
	log *slog.Logger
}

// New returns the source rooted at dir, which need not be reachable yet.
func New(dir string, log *slog.Logger) *Source {
	return &Source{dir: filepath.Clean(dir), log: log}
}

// ID implements origin.Source.
func (s *Source) ID() string { return "file://" + s.dir }

// root opens the folder anew each time, so that a share can be remounted. A
// missing root is an outage, never proof that its files were deleted.
func (s *Source) root() (*os.Root, error) {
	root, err := os.OpenRoot(s.dir)
	if err != nil {
		return nil, &origin.Error{Final: true, Cause: fmt.Sprintf("%v; check the path in --source, and that the share is mounted", err)}
	}
	return root, nil
}

// List implements origin.Source.
func (s *Source) List(_ context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return func(yield func(origin.Entry, error) bool) {
		root, err := s.root()
		if err != nil {
			yield(origin.Entry{}, err)
			return
		}
		defer root.Close()
		names, err := readNames(root, dir)
		if err != nil {
			yield(origin.Entry{}, explain(err, fs.ErrNotExist))
			return
		}
		for _, name := range names {
			key := path.Join(dir, name)
			info, err := root.Stat(key)
			switch {
			case err != nil && isLink(root, key):
				s.log.Warn("skipped a link that is broken, absolute, or leaves the source", "path", key)
			case errors.Is(err, fs.ErrNotExist): // Deleted since it was listed.
			case err != nil:
				yield(origin.Entry{}, explain(err, err))
				return
			case info.IsDir():
				if !yield(origin.Entry{Name: name, Dir: true, Loop: isLink(root, key) && isAbove(root, info, dir)}, nil) {
					return
				}
			case info.Mode().IsRegular():
				if !yield(origin.Entry{Name: name, Size: info.Size(), Version: version(info), ModTime: info.ModTime().Unix()}, nil) {
					return
				}
			}
		}
	}
}

func readNames(root *os.Root, dir string) ([]string, error) {
	f, err := root.OpenFile(path.Join(".", dir), os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.Readdirnames(-1)
}

// isAbove reports whether a child of dir leads back to dir, or to a folder above it.
func isAbove(root *os.Root, child fs.FileInfo, dir string) bool {
	for dir = path.Join(".", dir); ; dir = path.Dir(dir) {
		if info, err := root.Stat(dir); err == nil && os.SameFile(info, child) {
			return true
		}
		if dir == "." {
			return false
		}
	}
}

func isLink(root *os.Root, key string) bool {
	info, err := root.Lstat(key)
	return err == nil && info.Mode()&fs.ModeSymlink != 0
}

// Read implements origin.Source.
func (s *Source) Read(_ context.Context, obj origin.Object, off, n int64) (io.ReadCloser, error) {
	root, err := s.root()
	if err != nil {
		return nil, err
	}
	defer root.Close()
	f, err := root.OpenFile(obj.Key, os.O_RDONLY|syscall.O_NONBLOCK, 0) // It may have become a pipe.
	if err != nil {
		return nil, explain(err, origin.ErrChanged)
	}
	b := &body{f, obj.Version, off}
	if err := b.check(); err != nil {
		f.Close()
		return nil, err
	}
	return origin.Exactly(b, n), nil
}

// Checksum implements origin.Source. A folder has none.
func (s *Source) Checksum(context.Context, origin.Object) (*origin.Checksum, error) { return nil, nil }

// explain turns a missing path into gone, and a refusal into a final error.
func explain(err, gone error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		return gone
	case errors.Is(err, fs.ErrPermission):
		return &origin.Error{Final: true, Cause: fmt.Sprintf("%v; let the daemon's user read it", err)}
	}
	return err
}

// version includes the change time, because `cp -p` and rsync can replace the
// bytes while keeping the size and the modification time. A chmod or a new hard link
// moves it too, and nothing short of reading the file tells those apart.
func version(info fs.FileInfo) string {
	changed := info.Sys().(*syscall.Stat_t).Ctim
	return fmt.Sprintf("%x-%x-%x", info.Size(), info.ModTime().UnixNano(), changed.Nano())
}

type body struct {
	f       *os.File
	version string
	off     int64
}

// Read checks the version after it reads, since a file can be overwritten in
// place. A writer moves the times before it moves the bytes.
func (b *body) Read(p []byte) (int, error) {
	n, err := b.f.ReadAt(p, b.off)
	if err := b.check(); err != nil {
		return 0, err
	}
	b.off += int64(n)
	return n, err
}

func (b *body) check() error {
	info, err := b.f.Stat()
	if err != nil {
		return err
	}
	now := version(info)
	if now == b.version {
		return nil
	}
	sizeAndModTime := now[:strings.LastIndex(now, "-")+1]
	if strings.HasPrefix(b.version, sizeAndModTime) {
		return fmt.Errorf("only its change time has moved, as after a chmod, a new hard link or `cp -p`: %w", origin.ErrChanged)
	}
	return origin.ErrChanged
}

func (b *body) Close() error { return b.f.Close() }
