package fusefs

// A mapping with MADV_RANDOM gets no read-ahead from the kernel, so each page costs a round trip
// to the daemon. llama.cpp's NUMA mode maps that way, and then reads in order. When single pages
// come in order, the mount has the kernel read the following ones in, as if for the same reader.

import (
	"os"
	"slices"
	"sync"

	"stoke.dev/stoke/internal/util/pagecache"
)

var pageSize = int64(os.Getpagesize())

// pageRuns are what a handle's READs of single pages have shown.
type pageRuns struct {
	mu     sync.Mutex // Guards the fields below, and is held while the view is opened.
	next   [8]int64   // For each of the latest runs, where its next READ would be.
	view   *pagecache.View
	failed bool // There can be no view.
}

// followRun notes a READ of the single page at off, and reads on if it continues a run.
func (k *kernel) followRun(h *handle, off int64) {
	runs := &h.runs
	from := off + pageSize
	runs.mu.Lock()
	defer runs.mu.Unlock()
	run := slices.Index(runs.next[:], off)
	if run < 0 || off == 0 { // An unused entry is 0 too.
		copy(runs.next[1:], runs.next[:])
		runs.next[0] = from
		return
	}
	end := from - from%readAhead + readAhead
	runs.next[run] = end
	if runs.view == nil && !runs.failed {
		runs.view = k.viewFor(h)
		runs.failed = runs.view == nil
	}
	if runs.view != nil {
		runs.view.ReadIn(from, end-from)
	}
}

// viewFor gives a view whose READs go to a reader's own File, or nil.
func (k *kernel) viewFor(h *handle) *pagecache.View {
	file, err := k.openView(h.node, h.file)
	var view *pagecache.View
	if err == nil {
		view, err = pagecache.Of(file, h.node.size)
	}
	if err != nil {
		k.log.Debug("cannot read ahead of single pages", "path", "/"+h.node.path, "cause", err)
	}
	return view
}

// close comes after the handle's last READ.
func (r *pageRuns) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.view != nil {
		r.view.Close()
	}
}
