package fusefs

// A view is a descriptor that the mount's own process has opened on one of its files. Advice given
// through it has the kernel send ordinary READs, which fill the pages that every reader of that file shares.
//
// It is opened by a hidden name in the top folder, which exists only for the thread that opens it.
// So it leads to exactly the node that was meant, and its open asks the Backend nothing.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// A viewOpening is a view's handle, while the kernel is being asked for its descriptor.
type viewOpening struct {
	handle *handle
	taken  atomic.Bool // The kernel has it, and will release it.
}

// OpenView opens one version of a file that is not empty, in the mode that uses the mount's pages. It
// fails while the file is open by passthrough. The Backend gets an OpenRequest with Own set.
//
// The process that serves the mount must not touch a mapping of the result, and should read only pages
// that are in memory. Another process may do with it what it likes.
func (m *Mount) OpenView(ctx context.Context, path, version string) (*os.File, error) {
	k := m.handlers
	attr, err := m.backend.Lookup(ctx, path)
	if err != nil {
		return nil, err
	}
	if attr.Dir || attr.Version != version {
		return nil, ErrStale
	}
	n := k.findOrAdd(path, attr)
	if !n.isOpen() { // An open one is where its reader looks, even if it is of an earlier epoch.
		k.Forget(n.id, 1)
		n = k.lookUpNode(path, attr)
	}
	defer k.Forget(n.id, 1)
	file, err := m.backend.Open(ctx, OpenRequest{Path: path, Version: version, Own: true})
	if err != nil {
		return nil, err
	}
	return k.openView(n, &sharedFile{File: file, own: true})
}

var errNotOurs = errors.New("something else is mounted there")

// openView gives a descriptor of n whose READs go to file.
func (k *kernel) openView(n *node, file *sharedFile) (*os.File, error) {
	h, err := k.join(n, file, false)
	if err != nil {
		return nil, err
	}
	opening := &viewOpening{handle: h}
	view, err := k.openApart(filepath.Join(k.dir, viewName(n)), func(thread uint32) (done func()) {
		k.views.Store(thread, opening)
		return func() { k.views.Delete(thread) }
	})
	if opening.taken.Load() {
		return view, err
	}
	k.Release(nil, &fuse.ReleaseIn{Fh: h.reply.Fh})
	if err == nil {
		view.Close()
		err = errNotOurs
	}
	return nil, fmt.Errorf("open a file of the mount %s: %w", k.dir, err)
}

// viewName differs for each node. The kernel drops an inode, with its pages, when its last name leads elsewhere.
func viewName(n *node) string { return fmt.Sprint(".stoke-view-", n.id) }

// viewBeingOpened gives the view that a thread is opening, or nil.
func (k *kernel) viewBeingOpened(thread uint32) *viewOpening {
	found, _ := k.views.Load(thread)
	opening, _ := found.(*viewOpening)
	return opening
}
