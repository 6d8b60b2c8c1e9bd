package file

import (
	"context"
	"errors"
	"io/fs"
	"iter"
	"os"
	"path"
	"syscall"

	"stoke.dev/stoke/internal/origin"
)

// entriesAhead is how far a listing's thread may run ahead of its caller.
const entriesAhead = 64

// List implements origin.Source.
func (s *Source) List(ctx context.Context, dir string) iter.Seq2[origin.Entry, error] {
	return func(yield func(origin.Entry, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		entries := make(chan origin.Entry, entriesAhead)
		var listErr error // It may be read once entries is closed.
		err := s.listers.start(ctx, func() {
			defer close(entries)
			listErr = s.list(ctx, dir, entries)
		})
		for err == nil {
			select {
			case e, more := <-entries:
				if !more && listErr == nil {
					return
				}
				if !more {
					err = listErr
				} else if !yield(e, nil) {
					return
				}
			case <-ctx.Done():
				err = context.Cause(ctx)
			}
		}
		yield(origin.Entry{}, err)
	}
}

// list sends the children of dir to entries. It may hang.
func (s *Source) list(ctx context.Context, dir string, entries chan<- origin.Entry) error {
	root, err := s.root()
	if err != nil {
		return err
	}
	defer root.Close()
	names, err := readNames(root, dir)
	if err != nil {
		return explain(err, fs.ErrNotExist)
	}
	for _, name := range names {
		key := path.Join(dir, name)
		info, err := root.Stat(key)
		e := origin.Entry{Name: name}
		switch {
		case err != nil && isLink(root, key):
			s.log.Warn("skipped a link that is broken, absolute, or leaves the source", "path", key)
			continue
		case errors.Is(err, fs.ErrNotExist): // Deleted since it was listed.
			continue
		case err != nil:
			return explain(err, err)
		case info.IsDir():
			e.Dir = true
			e.Loop = isLink(root, key) && isAbove(root, info, dir)
		case info.Mode().IsRegular():
			e.Size = info.Size()
			e.Version = version(info)
			e.ModTime = info.ModTime().Unix()
		default:
			continue
		}
		select {
		case entries <- e:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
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
