// Package revision knows the revisions that have been used on this node.
//
// A Revision is a manifest that never changes, the blobs of its files, and a history
// that does. The Registry says which revisions a name has and which is current, and
// keeps their record on disk. The Resolver turns a path into a revision, and asks the
// catalog where the record cannot say.
package revision

import (
	"hash/crc32"
	"iter"
	"path"
	"slices"
	"sort"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// A Revision is one revision of one model. It is safe for concurrent use.
type Revision struct {
	*catalog.Manifest
	Traffic Traffic
	// PlainReaders counts the open files whose readers rely on the page cache of the cache's files.
	PlainReaders atomic.Int32
	// PeersOnly counts the pulls that must not race a slow peer with the source.
	PeersOnly atomic.Int32

	registry *Registry
	key      string
	ids      []cache.ID // Of Files, in their order.
	made     time.Time

	mu        sync.Mutex // Guards the fields below.
	history   History
	view      *view    // Of Files and the history's facts, or nil.
	summary   *Summary // Of the selected choice, or nil.
	changes   int      // Of what summary depends on.
	forgotten bool
}

// A History is the part of a revision that changes and is saved.
type History struct {
	Choice    model.Choice  `json:"choice"`          // The one last read, pulled or pinned.
	Named     *model.Choice `json:"named,omitempty"` // The one last pulled or pinned.
	Facts     model.Facts   `json:"facts"`           // Replaced, never changed in place.
	Starts    int           `json:"starts"`
	LastUsed  time.Time     `json:"last_used"`
	Confirmed time.Time     `json:"confirmed,omitzero"` // When the source last showed this revision.
	Scrubbed  time.Time     `json:"scrubbed,omitzero"`  // When its bytes were last read back from the disk.
	Outdated  bool          `json:"outdated,omitempty"` // It is not its name's current revision.
	Windowed  bool          `json:"windowed,omitempty"` // It did not fit when last loaded.
	Fragment  bool          `json:"fragment,omitempty"` // It has only some of its folder's tree, and stands for no model.
	// Suspects are the files whose last copy failed its checksum. Replaced, never changed in place.
	Suspects []string   `json:"suspects,omitempty"`
	Engine   EngineTime `json:"engine,omitzero"`
}

// Traffic counts what has been fetched for a revision since the daemon started.
type Traffic struct {
	OriginBytes, PeerBytes atomic.Int64
	LastByte               atomic.Int64 // In Unix nanoseconds.
	WeightsOpened          atomic.Int64 // The same, of the last open of a file of weights.
	Blocked                atomic.Int64 // The nanoseconds in which any reader waited.

	// These count what is under way now.
	Waiting                   Gauge // Reads that wait for their bytes.
	AtSource, AtPeers, AtDisk Gauge // Ranges, by what they wait for.
	Reading                   Gauge // Reads of the disk that bypass the page cache.
}

// A Gauge counts those that are at a stage.
type Gauge struct{ atomic.Int32 }

// Enter counts one more, until Leave.
func (g *Gauge) Enter() *Gauge {
	g.Add(1)
	return g
}

// Leave counts one fewer.
func (g *Gauge) Leave() { g.Add(-1) }

// A File is a file as one revision has it. Several revisions may share its blob, under other paths.
type File struct {
	model.File
	Revision *Revision
	ID       cache.ID
}

// MountPath is the file's path under the mount.
func (f File) MountPath() string { return path.Join(f.Revision.Dir, f.Path) }

// Turn is consecutive for a checkpoint's shards, which spreads them over the cache's disks. Models begin on different ones.
func (f File) Turn() uint {
	i, _ := f.Revision.search(f.Path)
	return uint(crc32.ChecksumIEEE([]byte(f.Revision.Name))) + uint(i)
}

// BlobID names the bytes of one version of a source's object. A digest stands in for the
// version, so that a Hub's commits share what has not changed. What a SHA-256 names is one
// blob in whichever repo, and is checked against it.
func BlobID(source, key, version string, size int64, digest model.Digest) cache.ID {
	if digest.Hex == "" {
		return cache.NewID(source, key, version, size)
	}
	if digest.Algorithm == origin.SHA256 {
		key = ""
	}
	return cache.NewID(source, key, digest.Algorithm+":"+digest.Hex+"@", size) // As the first release wrote it.
}

func keyOf(m *catalog.Manifest) string { return m.Name + "@" + m.Revision }

// Key is MODEL@REVISION.
func (r *Revision) Key() string { return r.key }

// ModelName is Name, or for a start cache that of its model.
func (r *Revision) ModelName() string {
	name, _, _ := strings.Cut(r.Name, "//")
	return name
}

// Made is when this daemon first knew of the revision.
func (r *Revision) Made() time.Time { return r.made }

// IsOneFile reports whether the model is a single file at the top of its source.
func (r *Revision) IsOneFile() bool { return r.Dir != r.Name }

// ExactPath gives the path under the mount that is always this revision of a file.
func (r *Revision) ExactPath(file string) string {
	if r.IsOneFile() {
		return r.key
	}
	return path.Join(r.key, file)
}

// IDs gives the blobs of Files, in their order. The caller must not change them.
func (r *Revision) IDs() []cache.ID { return r.ids }

// Find looks a file up by its path in the revision.
func (r *Revision) Find(rel string) (File, bool) {
	i, ok := r.search(rel)
	if !ok {
		return File{}, false
	}
	return File{r.Files[i], r, r.ids[i]}, true
}

func (r *Revision) search(rel string) (i int, ok bool) {
	return sort.Find(len(r.Files), func(i int) int { return strings.Compare(rel, r.Files[i].Path) })
}

// File completes one of Files.
func (r *Revision) File(f model.File) File {
	found, _ := r.Find(f.Path)
	return found
}

// ID gives the blob of one of Files.
func (r *Revision) ID(f model.File) cache.ID { return r.File(f).ID }

// All yields every file.
func (r *Revision) All() iter.Seq[File] {
	return func(yield func(File) bool) {
		for i, f := range r.Files {
			if !yield(File{f, r, r.ids[i]}) {
				return
			}
		}
	}
}

// Has reports whether rel is the revision's root, or a file or folder in it.
func (r *Revision) Has(rel string) bool {
	_, isFile := r.Find(rel)
	return isFile || len(model.Under(r.Files, rel)) > 0
}

// History gives the history as it is now.
func (r *Revision) History() History {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.history
}

// update changes the history, and saves it.
func (r *Revision) update(change func(*History)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.history)
	if !r.forgotten {
		r.registry.saveHistory(r.key, r.history)
	}
}

// Save records the history as it is.
func (r *Revision) Save() { r.update(func(*History) {}) }

// Touch notes a use now, and gives the time of the one before. That is saved with the next change.
func (r *Revision) Touch() (before time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before = r.history.LastUsed
	r.history.LastUsed = time.Now()
	return before
}

// CountStart counts one more start.
func (r *Revision) CountStart() { r.update(func(h *History) { h.Starts++ }) }

// NoteScrubbed records that the revision's bytes have just been read back from the disk.
func (r *Revision) NoteScrubbed() { r.update(func(h *History) { h.Scrubbed = time.Now() }) }

// SetSuspect records whether the file's last copy failed its checksum.
func (f File) SetSuspect(suspect bool) {
	if slices.Contains(f.Revision.History().Suspects, f.Path) == suspect {
		return
	}
	f.Revision.update(func(h *History) {
		h.Suspects = slices.DeleteFunc(slices.Clone(h.Suspects), func(path string) bool { return path == f.Path })
		if suspect {
			h.Suspects = append(h.Suspects, f.Path)
		}
	})
}

// SetWindowed records whether the revision is read through a sliding window, and reports whether that is a change.
func (r *Revision) SetWindowed(on bool) (changed bool) {
	if r.History().Windowed == on {
		return false
	}
	r.update(func(h *History) {
		changed = h.Windowed != on
		h.Windowed = on
	})
	return changed
}
