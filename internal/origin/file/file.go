// Package file is the file:// source: a folder, usually a slow network share.
package file

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"

	"stoke.dev/stoke/internal/origin"
)

// Source serves the regular files under one folder. It follows symbolic links
// as long as they stay inside. Its calls end with their contexts, even if the share hangs.
type Source struct {
	dir string
	log *slog.Logger

	readers, listers threads
}

// New returns the source rooted at dir, which need not be reachable yet.
func New(dir string, log *slog.Logger) *Source {
	return &Source{dir: filepath.Clean(dir), log: log, readers: make(threads, readThreads), listers: make(threads, listThreads)}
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
