// Package readin puts a load's blocks into the mount's pages, before the loader asks for them.
//
// A block that is fetched for a load lies in the cache's memory for a moment, and is then written to
// the disk past the page cache. In that moment this package has the kernel read it from the mount. So
// the loader finds it in memory, in whatever order it reads, and that is the only copy there.
package readin

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/util/background"
	"stoke.dev/stoke/internal/util/backoff"
)

const (
	// MinSize is the size below which a file is left to the page cache of the cache's disk.
	MinSize = 4 << 20

	// betweenFiles is how long a load may have no file open, and still be one.
	betweenFiles = 3 * time.Second
)

// Pages are the kernel's copy of one file of the mount. They are a *pagecache.View, except in tests.
type Pages interface {
	cache.Pages
	ReadIn(off, n int64)
	Drop() error
	Close()
}

// A Mount shows the files to their readers.
type Mount struct {
	// Open gives the pages of a version of the file at a path.
	Open func(ctx context.Context, path string, f model.File) (Pages, error)
	// Passthrough reports whether complete files are read without the mount's pages.
	Passthrough func() bool
}

// Options configure a Manager.
type Options struct {
	Cache   *cache.Cache
	Objects *object.Table
	Space   *space.Manager
	// MustCheck reports whether a read of all of a file would have to wait for its checksum.
	MustCheck func(*object.Handle) bool
	// Spare is pagecache.Spare.
	Spare      func() (machine, cgroup int64)
	Prefetch   bool // The rest of a checkpoint is wanted once it is being loaded.
	Background *background.Group
	Log        *slog.Logger
}

// A Manager has every load through the mount. It is safe for concurrent use.
type Manager struct {
	Options
	mount atomic.Pointer[Mount]

	mu    sync.Mutex // Guards loads, and the fields of each that say so. No read takes it.
	loads map[*revision.Revision][]*load
}

// New returns a manager, which does nothing until it has a mount.
func New(opts Options) *Manager {
	return &Manager{Options: opts, loads: map[*revision.Revision][]*load{}}
}

// SetMount names the mount.
func (m *Manager) SetMount(mount Mount) { m.mount.Store(&mount) }

// PassesThrough reports whether complete files are read from the cache files' own pages.
func (m *Manager) PassesThrough() bool {
	mount := m.mount.Load()
	return mount == nil || mount.Passthrough()
}

// A load is the readers of a revision under one name. Another name leads to other inodes, with pages of their own.
type load struct {
	m        *Manager
	revision *revision.Revision
	root     string // What comes before a file's path, in the name that its readers use.
	wake     chan struct{}
	loading  atomic.Bool // Its readers want more than headers, and read through the page cache.
	waited   atomic.Bool // One of them has had to wait for the source since this was last looked at.
	total    int64       // What has been read in. Only the worker uses it.

	// m.mu guards these.
	readers  int
	closed   time.Time // When the last reader did.
	requests []request // For the worker.
	followed map[cache.ID]bool
	working  bool
}

// A request asks for a file's blocks to be read in as they land.
type request struct {
	file   revision.File
	sweep  bool // Those that it has already too.
	isOpen bool // A reader has it open, and not by passthrough.
}

// A Reader is one open of a file through the mount.
type Reader struct {
	load   *load
	file   revision.File
	direct bool

	following, sweeping atomic.Bool
}

// Open notes that a file has been opened by a path, which may name its revision. It needs one Close.
// Nothing is read in for a reader that is direct, and so has no use for pages.
func (m *Manager) Open(f revision.File, path string, direct bool) *Reader {
	root := strings.TrimSuffix(path, f.Path)
	m.mu.Lock()
	defer m.mu.Unlock()
	loads := m.loads[f.Revision]
	i := slices.IndexFunc(loads, func(l *load) bool { return l.root == root })
	if i < 0 {
		i = len(loads)
		loads = append(loads, &load{m: m, revision: f.Revision, root: root, wake: make(chan struct{}, 1), followed: map[cache.ID]bool{}})
		m.loads[f.Revision] = loads
	}
	loads[i].readers++
	loads[i].poke()
	return &Reader{load: loads[i], file: f, direct: direct}
}

// pathOf gives the name that the load's readers have for a file.
func (l *load) pathOf(f revision.File) string {
	if l.root != "" && !strings.HasSuffix(l.root, "/") { // The model is that one file, and the name has its revision.
		return l.root
	}
	return l.root + f.Path
}

func (l *load) poke() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// Close ends the open.
func (r *Reader) Close() {
	l, m := r.load, r.load.m
	m.mu.Lock()
	defer m.mu.Unlock()
	l.readers--
	if l.readers == 0 {
		l.closed = time.Now()
		l.poke()
		time.AfterFunc(betweenFiles, l.endIfOver)
	}
}

func (l *load) isOverLocked() bool { return l.readers == 0 && time.Since(l.closed) >= betweenFiles }

func (l *load) endIfOver() {
	m := l.m
	m.mu.Lock()
	defer m.mu.Unlock()
	if !l.isOverLocked() {
		return
	}
	m.loads[l.revision] = slices.DeleteFunc(m.loads[l.revision], func(other *load) bool { return other == l })
	if len(m.loads[l.revision]) == 0 {
		delete(m.loads, l.revision)
	}
}

// Loading says that the file's checkpoint is being loaded. byReads says that reads through
// the daemon show it, which is the only sign that what is on the disk is wanted too.
func (r *Reader) Loading(byReads bool) {
	l, m := r.load, r.load.m
	if r.direct || r.sweeping.Load() {
		return
	}
	l.loading.Store(true)
	var requests []request
	switch {
	case byReads && m.Prefetch && !r.sweeping.Swap(true):
		requests = append(requests, request{file: r.file, sweep: true, isOpen: true})
		for _, shard := range shardsAfter(r.file) {
			requests = append(requests, request{file: l.revision.File(shard), sweep: true})
		}
	case !r.following.Swap(true):
		requests = append(requests, request{file: r.file})
	default:
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, req := range requests {
		l.requestLocked(req)
	}
}

// Settle returns when nothing more is being read in for the reader's load. A sweep goes on only while the load has a reader.
func (r *Reader) Settle(ctx context.Context) {
	isWorking := func() bool {
		r.load.m.mu.Lock()
		defer r.load.m.mu.Unlock()
		return r.load.working
	}
	for isWorking() && backoff.Sleep(ctx, pollEvery) {
		continue
	}
}

// shardsAfter gives the other shards of a file's checkpoint, in the order that a loader comes to them.
func shardsAfter(f revision.File) []model.File {
	checkpoint, _ := f.Revision.Tree().Containing(f.Path)
	i := slices.Index(checkpoint.Weights, f.File)
	if i < 0 {
		return nil
	}
	return slices.Concat(checkpoint.Weights[i+1:], checkpoint.Weights[:i])
}

// Waited says that the reader has had to wait for the source, so nothing that was read in lies unused before it.
func (r *Reader) Waited() { r.load.waited.Store(true) }

// BypassesCache reports whether the reader's bytes are best read from the disk past the
// cache file's pages: it asked for that, or something else reads ahead of it.
func (r *Reader) BypassesCache() bool { return r.direct || r.sweeping.Load() }

// Fetching is told that a range of a file is about to be fetched, and whether that is for a load. It
// reports whether the revision is being read through the mount.
func (m *Manager) Fetching(f revision.File, forLoad bool) (isMounted bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range m.loads[f.Revision] {
		if forLoad && l.loading.Load() && !l.followed[f.ID] {
			l.requestLocked(request{file: f})
		}
	}
	return len(m.loads[f.Revision]) > 0
}

func (l *load) requestLocked(req request) {
	if req.file.Size < MinSize || l.m.mount.Load() == nil {
		return
	}
	l.followed[req.file.ID] = true
	l.requests = append(l.requests, req)
	l.poke()
	if !l.working {
		l.working = l.m.Background.Go(l.work)
	}
}

// Drop removes the mount's pages of a file, under its plain name and under its revision's.
func (m *Manager) Drop(ctx context.Context, f revision.File) {
	mount := m.mount.Load()
	if mount == nil || f.Size == 0 {
		return
	}
	r := f.Revision
	exact := r.Name + "@" + r.Revision
	if r.Dir == r.Name {
		exact += "/" + f.Path
	}
	for _, path := range []string{f.MountPath(), exact} {
		if pages, err := mount.Open(ctx, path, f.File); err == nil { // Or else that name has no pages of it.
			_ = pages.Drop() // It is only advice.
			pages.Close()
		}
	}
}
