package hfcache

// The files that no source has: refs, and the marks of absence. Each has its text for a version.

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/fusefs"
)

func textFile(text string) fusefs.Attr {
	return fusefs.Attr{Size: int64(len(text)), Version: text}
}

// A text is such a file while it is open. A keeper reads it by its descriptor.
type text struct {
	local *os.File
	size  int64
}

func openText(version string) (fusefs.File, error) {
	fd, err := unix.MemfdCreate("hf-cache", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make a file in memory: %w; raise the limit on open files", err)
	}
	local := os.NewFile(uintptr(fd), "hf-cache")
	if _, err := local.WriteString(version); err != nil {
		local.Close()
		return nil, err
	}
	return text{local, int64(len(version))}, nil
}

func (t text) Local() *os.File { return t.local }
func (t text) Size() int64     { return t.size }
func (t text) Close()          { t.local.Close() }

func (text) Await(context.Context, int64, int64) (fusefs.Hold, error) { return inPlace{}, nil }

// Sums has none, so behind a keeper a read waits for a daemon, as the lookup before it did.
func (text) Sums() (*os.File, int64, error) { return nil, 0, errors.ErrUnsupported }

// inPlace is the hold of bytes that never move.
type inPlace struct{}

func (inPlace) Intact(error) bool { return true }
func (inPlace) Release()          {}
