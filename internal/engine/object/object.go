// Package object is the one owner of "wait for these bytes".
//
// An object is one version of one file while anyone reads or fetches it. Each user has a
// Handle. All of them share the object's blob and its job in the queue, which is how each
// byte is fetched once. A handle's wants end with it, and the object ends with its last fetch.
package object

import (
	"context"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

// Sources is what the table needs of the catalog.
type Sources interface {
	revision.Locator
	// Changed says that the source no longer has this version of the file at a path.
	Changed(path, version string, force bool)
}

// Options configure a Table. Its functions are called with no lock held.
type Options struct {
	Cache   *cache.Cache
	Queue   *prefetch.Queue
	Sources Sources
	// FromPeer streams a range from another node, or gives nil to have it read from the source.
	FromPeer func(context.Context, revision.File, prefetch.Request) io.ReadCloser
	// Fill reserves blocks [lo, hi) of a file's blob, and makes room for them.
	Fill func(f revision.File, blob *cache.Blob, lo, hi int, class prefetch.Class) (*cache.Writer, error)
	// Arrived is told of bytes as they come, by the end of their range at the latest.
	Arrived func(r *revision.Revision, bytes int64, fromPeer bool)
}

// A Table has every object. It is safe for concurrent use.
type Table struct {
	Options
	fetches     fetchLog
	originBytes atomic.Int64
	progress    atomic.Uint64
	troubles    sync.Map // By source.

	mu      sync.Mutex // Guards objects, and comes before an object's lock. It is never held across a system call.
	objects map[cache.ID]*object
}

type object struct {
	id   cache.ID
	blob *cache.Blob
	job  *prefetch.Job

	mu      sync.Mutex    // Guards the fields below.
	handles []*Handle     // The one to fetch through is last.
	last    revision.File // That of the handle which closed last.
}

// NewTable returns an empty table.
func NewTable(opts Options) *Table { return &Table{Options: opts, objects: map[cache.ID]*object{}} }

// Open gives a handle for the daemon's own work.
func (t *Table) Open(f revision.File) (*Handle, error) { return t.open(&Handle{File: f, table: t}) }

// OpenForReader gives a handle that IsBeingRead counts.
func (t *Table) OpenForReader(f revision.File) (*Handle, error) {
	return t.open(&Handle{File: f, table: t, forReader: true})
}

func (t *Table) open(h *Handle) (*Handle, error) {
	// Each user opens the blob, which makes the cache look the file over.
	blob, err := t.Cache.BlobInTurn(h.File.ID, h.File.Size, h.File.Turn())
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	o, existed := t.objects[h.File.ID]
	if !existed {
		o = t.newObject(h.File, blob)
		t.objects[o.id] = o
	}
	o.add(h)
	t.mu.Unlock()
	if existed {
		blob.Close()
	}
	o.followWindow(h.File.Revision)
	return h, nil
}

// newObject takes over blob. f is the file that it is first opened as.
func (t *Table) newObject(f revision.File, blob *cache.Blob) *object {
	o := &object{id: f.ID, blob: blob}
	o.job = t.Queue.NewJob(o.blob, prefetch.Source{
		Origin: f.Revision.Source,
		Read: func(ctx context.Context, r prefetch.Request) (io.ReadCloser, error) {
			return t.streamFromAny(ctx, o, r)
		},
		Fill: func(lo, hi int, class prefetch.Class) (*cache.Writer, error) {
			place := o.place()
			defer place.Revision.Traffic.AtDisk.Enter().Leave()
			return t.Fill(place, o.blob, lo, hi, class)
		},
		Fetched: func(transfer prefetch.Transfer) {
			t.fetches.add(Fetch{o.place().MountPath(), transfer})
			t.progress.Add(1)
		},
	})
	return o
}

func (o *object) add(h *Handle) {
	o.mu.Lock()
	defer o.mu.Unlock()
	h.object = o
	o.handles = append(o.handles, h)
}

// remove reports whether h was the object's last handle.
func (o *object) remove(h *Handle) (wasLast bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.handles = slices.DeleteFunc(o.handles, func(other *Handle) bool { return other == h })
	o.last = h.File
	return len(o.handles) == 0
}

// release ends a handle. The object stays until its fetches have ended, so that they are
// not lost, and a new reader joins them.
func (t *Table) release(h *Handle) {
	o := h.object
	if !o.remove(h) {
		return
	}
	o.job.WhenIdle(func() {
		if t.retire(o) {
			o.blob.Close()
		}
	})
}

// retire takes an object out of the table, unless it has been taken up again.
func (t *Table) retire(o *object) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	o.mu.Lock()
	unused := len(o.handles) == 0
	o.mu.Unlock()
	if !unused || t.objects[o.id] != o || !o.job.Idle() {
		return false
	}
	delete(t.objects, o.id)
	return true
}

func (t *Table) find(id cache.ID) *object {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.objects[id]
}

// followWindow reads the revision under the object's lock, so that the latest value is set last.
func (o *object) followWindow(r *revision.Revision) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.blob.SetWindow(r.History().Windowed)
}

// FollowWindow tells a revision's open blobs whether it is read through a sliding window now.
func (t *Table) FollowWindow(r *revision.Revision) {
	for _, id := range r.IDs() {
		if o := t.find(id); o != nil {
			o.followWindow(r)
		}
	}
}

// Has reports whether anyone reads or fetches a blob.
func (t *Table) Has(id cache.ID) bool { return t.find(id) != nil }

// IsBeingRead reports whether a reader has a blob open.
func (t *Table) IsBeingRead(id cache.ID) bool {
	o := t.find(id)
	if o == nil {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.ContainsFunc(o.handles, func(h *Handle) bool { return h.forReader })
}

// Abort cancels a blob's fetches in flight. Wants that remain start new ones.
func (t *Table) Abort(id cache.ID) {
	if o := t.find(id); o != nil {
		o.job.Abort()
	}
}

// Len counts the objects.
func (t *Table) Len() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.objects)
}

// PausedUntil gives the latest end of a delay that a source has stated, and that holds up a
// fetch of one of the revisions that match.
func (t *Table) PausedUntil(matches func(*revision.Revision) bool) (until time.Time) {
	t.mu.Lock()
	objects := slices.Collect(maps.Values(t.objects))
	t.mu.Unlock()
	for _, o := range objects {
		if !matches(o.place().Revision) {
			continue
		}
		if paused := o.job.PausedUntil(); paused.After(until) {
			until = paused
		}
	}
	return until
}

// Locate gives a file's source, and its name there.
func (t *Table) Locate(f revision.File) (origin.Source, origin.Object) {
	src, key := revision.Locate(t.Sources, f.Revision.Manifest, f.Path)
	return src, origin.Object{Key: key, Version: f.Version, Size: f.Size}
}
