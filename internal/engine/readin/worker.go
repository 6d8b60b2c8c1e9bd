package readin

// One goroutine steers a load's reading in. It never waits for a read: it advises the kernel, and looks later.

import (
	"context"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/space"
)

const (
	// A block is under way from its advice until its pages are there. These bound how many are, for each disk.
	mostUnderWay = 32
	mostSwept    = 16 // Blocks from the disk leave room for those that land.

	// mostViews bounds a load's descriptors.
	mostViews = 256

	// pollEvery is how often the worker looks while it waits for what sends no signal. A block that
	// has held the others up for that long is given up: the kernel may have dropped its pages again.
	pollEvery = 100 * time.Millisecond

	// stopGrace is how long a daemon that is stopping waits for the disk to take the blocks that are lent.
	stopGrace = 10 * time.Second
)

// A view is one file that is being read in.
type view struct {
	handle   *object.Handle
	pages    Pages
	follower *cache.Follower
	landed   []int // Blocks to read in.
	swept    int   // The sweep's next block. It is blocks unless there is a sweep to finish.
	blocks   int
	disk     int
	hasLent  bool
}

func (v *view) extent(block int) (off, n int64) {
	size := v.handle.Blob().BlockSize()
	off = int64(block) * size
	return off, min(size, v.handle.File.Size-off)
}

func (v *view) close() {
	v.follower.Close()
	v.pages.Close()
	v.handle.Close()
}

// A span is bytes of a view that are under way.
type span struct {
	view   *view
	off, n int64
}

// A lane is what is under way of one disk's files.
type lane struct {
	underWay []span
	advanced time.Time // When a span last left it.
}

// A worker lasts while its load has views.
type worker struct {
	*load
	ctx   context.Context
	views []*view

	// The kernel finds and clears the pages within the advice, which takes longer than to fill them.
	advisers errgroup.Group
	lanes    map[int]*lane // By disk.

	spare int64 // How far the reading in may be ahead of the loader,
	most  int64 // and how much of it there may be in all.
	ahead int64
}

func (l *load) work() {
	ctx, use := l.m.Space.Begin(l.m.Background.Context(), l.revision, space.Quiet)
	defer use.End()
	w := &worker{load: l, ctx: ctx, lanes: map[int]*lane{}}
	w.advisers.SetLimit(min(2*runtime.GOMAXPROCS(0), mostSwept))
	w.spare, w.most = l.m.Spare()
	for ctx.Err() == nil {
		if !w.turn() {
			return
		}
	}
	if l.m.Background.Context().Err() != nil {
		w.awaitLent()
	}
	w.closeViews(func(*view) bool { return true })
	l.m.mu.Lock()
	defer l.m.mu.Unlock()
	l.working = false
	l.requests = nil
	clear(l.followed)
}

// turn does what can be done now, and waits for more. It reports whether the worker goes on.
func (w *worker) turn() bool {
	m := w.m
	m.mu.Lock()
	requests, hasReaders, isOver := w.requests, w.readers > 0, w.isOverLocked()
	w.requests = nil
	isIdle := len(requests) == 0 && len(w.views) == 0
	w.working = !isIdle
	m.mu.Unlock()
	if isIdle {
		return false
	}

	// With no file open, only a fetch that is still under way is worth following.
	isWanted := !isOver && !w.revision.History().Windowed && (hasReaders || m.Space.Activity(w.revision).Fetching)
	for _, req := range requests {
		if isWanted && w.isAlive() {
			w.open(req)
		} else {
			w.unfollow(req.file.ID)
		}
		w.readIn(isWanted, false) // Blocks keep landing while a large checkpoint's views are opened.
	}
	w.readIn(isWanted, hasReaders)
	w.closeViews(func(v *view) bool { return !v.hasLent && (!isWanted || w.isDone(v)) })
	if len(w.views) > 0 {
		w.wait(!hasReaders)
	}
	return true
}

// isAlive is asked before each open, which would make an evicted file again. A load may end and be evicted within one turn.
func (w *worker) isAlive() bool {
	w.m.mu.Lock()
	hasReaders := w.readers > 0
	w.m.mu.Unlock()
	return hasReaders || w.m.Space.Activity(w.revision).Fetching
}

// open acts on a request. A file that gets no view is read when its reader asks.
func (w *worker) open(req request) {
	m, f := w.m, req.file
	if i := slices.IndexFunc(w.views, func(v *view) bool { return v.handle.File.ID == f.ID }); i >= 0 {
		if v := w.views[i]; req.sweep && v.swept == v.blocks {
			v.swept = 0
		}
		return
	}
	mount := m.mount.Load()
	info := m.Cache.Info(f.ID)
	willPassThrough := info.Sealable && !req.isOpen && mount.Passthrough()
	if willPassThrough || info.Sealable && !req.sweep || len(w.views) == mostViews {
		w.unfollow(f.ID)
		return
	}
	h, err := m.Objects.Open(f)
	if err != nil {
		return
	}
	if m.MustCheck(h) {
		h.Close()
		return
	}
	pages, err := mount.Open(w.ctx, w.pathOf(f), f.File)
	if err != nil {
		h.Close()
		m.Log.Debug("cannot read a file in ahead of its loader", "file", w.pathOf(f), "cause", err)
		return
	}
	size := h.Blob().BlockSize()
	v := &view{handle: h, pages: pages, blocks: int((f.Size + size - 1) / size), disk: h.Info().Disk}
	v.follower = h.Blob().Follow(pages, w.wake)
	if !req.sweep {
		v.swept = v.blocks
	}
	w.views = append(w.views, v)
}

// unfollow lets the next fetch of a file ask for a view again.
func (w *worker) unfollow(id cache.ID) {
	w.m.mu.Lock()
	defer w.m.mu.Unlock()
	delete(w.followed, id)
}

// readIn lends what has been read in, and advises the kernel of more: first the blocks that have landed.
func (w *worker) readIn(isWanted, maySweep bool) {
	if w.waited.Swap(false) {
		w.ahead = 0
	}
	for _, v := range w.views {
		v.hasLent = v.follower.Lend(min(w.spare, w.most))
		v.landed = append(v.landed, v.follower.Landed()...)
		if !isWanted || !w.hasMemory() {
			v.landed = nil
			v.swept = v.blocks
		}
		for len(v.landed) > 0 && w.hasMemory() && w.hasRoom(mostUnderWay, v.disk) {
			w.advise(v, v.landed[0])
			v.landed = v.landed[1:]
		}
	}
	for maySweep && w.sweep() {
		continue
	}
}

// sweep reads in the next block that each disk has, and reports whether there may be more to do at once.
func (w *worker) sweep() (again bool) {
	var disks []int
	for _, v := range w.views {
		if v.swept == v.blocks || slices.Contains(disks, v.disk) {
			continue
		}
		disks = append(disks, v.disk)
		if !w.hasMemory() || !w.hasRoom(mostSwept, v.disk) {
			continue
		}
		if v.handle.Blob().Sum(v.swept) != 0 {
			w.advise(v, v.swept)
		}
		v.swept++
		again = true
	}
	return again
}

func (w *worker) hasMemory() bool { return w.ahead < w.spare && w.total < w.most }

// hasRoom reports whether fewer than most spans of a disk's files are under way.
func (w *worker) hasRoom(most, disk int) bool {
	l := w.lane(disk)
	before := len(l.underWay)
	if before >= most {
		l.underWay = slices.DeleteFunc(l.underWay, func(s span) bool { return s.view.pages.Has(s.off+s.n-1, 1) })
	}
	switch {
	case len(l.underWay) < before:
		l.advanced = time.Now()
	case before >= most && time.Since(l.advanced) >= pollEvery:
		l.underWay = l.underWay[1:]
		l.advanced = time.Now()
	}
	return len(l.underWay) < most
}

func (w *worker) lane(disk int) *lane {
	if w.lanes[disk] == nil {
		w.lanes[disk] = &lane{advanced: time.Now()}
	}
	return w.lanes[disk]
}

func (w *worker) advise(v *view, block int) {
	off, n := v.extent(block)
	if v.pages.Has(off, n) {
		return
	}
	w.advisers.Go(func() error {
		v.pages.ReadIn(off, n)
		return nil
	})
	w.ahead += n
	w.total += n
	l := w.lane(v.disk)
	l.underWay = append(l.underWay, span{v, off, n})
}

// isDone reports whether a view has nothing more to read in, and no block left that it could be lent.
func (w *worker) isDone(v *view) bool {
	if len(v.landed) > 0 || v.swept < v.blocks || !v.handle.Info().Sealable {
		return false
	}
	v.landed = v.follower.Landed()
	return len(v.landed) == 0
}

func (w *worker) closeViews(isOver func(*view) bool) {
	w.views = slices.DeleteFunc(w.views, func(v *view) bool {
		if !isOver(v) {
			return false
		}
		l := w.lane(v.disk)
		l.underWay = slices.DeleteFunc(l.underWay, func(s span) bool { return s.view == v })
		w.unfollow(v.handle.File.ID)
		_ = w.advisers.Wait() // None fails.
		v.close()
		return true
	})
}

// wait takes no turns by the clock while a reader merely keeps a file open.
func (w *worker) wait(poll bool) {
	var timeout <-chan time.Time
	isHeldUp := func(v *view) bool { return len(v.landed) > 0 || v.swept < v.blocks || v.hasLent }
	if poll || slices.ContainsFunc(w.views, isHeldUp) {
		timeout = time.After(pollEvery)
	}
	select {
	case <-w.wake:
	case <-timeout:
	case <-w.ctx.Done():
	}
}

// awaitLent gives the disk time to take what is lent.
func (w *worker) awaitLent() {
	ctx, cancel := context.WithTimeout(context.Background(), stopGrace)
	defer cancel()
	for _, v := range w.views {
		if v.hasLent {
			_ = v.handle.Blob().Flush(ctx) // What does not get there is fetched again.
		}
	}
}
