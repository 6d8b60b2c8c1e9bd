package store

import (
	"encoding/json"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/origin"
)

// A history is the part of an entry that changes and is saved.
type history struct {
	Choice    model.Choice  `json:"choice"`          // The one last read, pulled or pinned.
	Named     *model.Choice `json:"named,omitempty"` // The one last pulled or pinned.
	Facts     model.Facts   `json:"facts"`           // Replaced, never changed in place.
	Starts    int           `json:"starts"`
	LastUsed  time.Time     `json:"last_used"`
	Confirmed time.Time     `json:"confirmed,omitzero"` // When the source last showed this revision.
	Scrubbed  time.Time     `json:"scrubbed,omitzero"`  // When its bytes were last read back from the disk.
	Outdated  bool          `json:"outdated,omitempty"`
	Windowed  bool          `json:"windowed,omitempty"` // It did not fit when last loaded.
	Fragment  bool          `json:"fragment,omitempty"` // It has only some of its folder's tree, and stands for no model.
}

// An entry is one revision of one model that has been used on this node.
type entry struct {
	*catalog.Manifest
	history
	ids        map[string]cache.ID // By path. Never changes.
	made       time.Time
	owner      *tenant.Tenant
	tree       *model.Tree // Of Files and Facts, or nil.
	selections map[model.Choice]*selection

	// These last while the entry is busy.
	opens    int
	tasks    map[*task]bool
	promised map[cache.ID]int64 // Files that have been given room, and their sizes.
	warming  bool
	planned  map[string]bool // Paths whose checkpoint has been dealt with.

	load  load.Load
	index string // A shard index that was opened, and no shard yet.

	vetAfter time.Time // Its checksums are not asked for again before this.
	broken   time.Time // When a reader last found that the source had lost it.

	// What cold starts are measured by.
	cold, loadSeen                   bool
	waiters                          int
	waitedTo                         time.Time
	blocked                          time.Duration
	originBytes, peerBytes, lastByte atomic.Int64
}

func entryKey(m *catalog.Manifest) string { return m.Name + "@" + m.Revision }

func (s *Store) newEntry(m *catalog.Manifest) *entry {
	e := &entry{
		Manifest: m, made: time.Now(), ids: make(map[string]cache.ID, len(m.Files)), selections: map[model.Choice]*selection{},
		tasks: map[*task]bool{}, promised: map[cache.ID]int64{}, planned: map[string]bool{},
	}
	for _, f := range m.Files {
		_, key := s.catalog.Locate(e.pathOf(f))
		e.ids[f.Path] = blobID(m.Source, key, f.Version, f.Size)
	}
	return e
}

// blobID leaves the commit out of a Hub's version, so that revisions share what has not
// changed. What a SHA-256 names is one blob in whichever repo, and is checked against it.
func blobID(source, key, version string, size int64) cache.ID {
	if content, commit := origin.SplitVersion(version); commit != "" && content.Algorithm != origin.Opaque {
		if version = content.At(""); content.Algorithm == origin.SHA256 {
			key = ""
		}
	}
	return cache.NewID(source, key, version, size)
}

func (e *entry) pathOf(f model.File) string { return path.Join(e.Dir, f.Path) }

// fetching reports whether a task is at work on more than the disk.
func (e *entry) fetching() bool {
	for l := range e.tasks {
		if !l.warms {
			return true
		}
	}
	return false
}

func (e *entry) busy() bool { return e.fetching() || e.opens > 0 }

// entryFor gives the entry of a manifest fresh from the catalog, and makes it the
// current one. A partial manifest is that only if it has weights, and nothing better is
// known. s.mu is held.
func (s *Store) entryFor(m *catalog.Manifest) *entry {
	old := s.current[m.Name]
	if m.Partial && (old != nil || !slices.ContainsFunc(m.Files, model.IsWeights)) {
		return s.fragmentFor(m)
	}
	e := s.entries[entryKey(m)]
	if e == nil {
		e = s.addEntry(m, old)
	}
	if e == old {
		return e
	}
	s.current[m.Name] = e
	e.Outdated = false
	e.Fragment = false
	s.save(e)
	s.reservePins(m.Name)
	if old != nil {
		old.Outdated = true
		s.doubtful[old] = true
		s.save(old)
	}
	return e
}

// fragmentFor gives the entry of a manifest that is not to become the current one. s.mu is held.
func (s *Store) fragmentFor(m *catalog.Manifest) *entry {
	e := s.entries[entryKey(m)]
	if e == nil {
		e = s.addEntry(m, nil)
		e.Outdated = true
		e.Fragment = true
		s.save(e)
	}
	return e
}

// addEntry records a revision, with the history of the one that it replaces, if any.
func (s *Store) addEntry(m *catalog.Manifest, replaced *entry) *entry {
	e := s.newEntry(m)
	e.Scrubbed = e.made
	if replaced != nil {
		e.Choice, e.Named, e.Starts, e.Scrubbed = replaced.Choice, replaced.Named, replaced.Starts, replaced.Scrubbed
		e.Facts = replaced.Facts.Carry(replaced.Files, m.Files)
	}
	s.entries[entryKey(m)] = e
	s.index(e)
	s.saved.Set(manifestKey+entryKey(m), m)
	return e
}

// adopt undoes the forgetting of an entry that its user had already got hold of.
func (s *Store) adopt(e *entry) *entry {
	if known := s.entries[entryKey(e.Manifest)]; known != nil {
		return known
	}
	s.entries[entryKey(e.Manifest)] = e
	if s.current[e.Name] == nil && !e.Outdated {
		s.current[e.Name] = e
	} else {
		e.Outdated = true
	}
	s.index(e)
	s.saved.Set(manifestKey+entryKey(e.Manifest), e.Manifest)
	s.save(e)
	return e
}

// Each entry is two records, since its history changes far more often.
const (
	manifestKey = "manifest "
	historyKey  = "history "
)

func (s *Store) save(e *entry) {
	s.saved.Set(historyKey+entryKey(e.Manifest), e.history)
	s.Notify()
}

func (s *Store) forget(e *entry) {
	key := entryKey(e.Manifest)
	delete(s.entries, key)
	if s.current[e.Name] == e {
		delete(s.current, e.Name)
	}
	s.unindex(e)
	s.saved.Set(manifestKey+key, nil)
	s.saved.Set(historyKey+key, nil)
}

// loadEntries passes over the models of sources that are no longer configured.
// Their bytes stay until the space is needed, and count again if they return.
func (s *Store) loadEntries(records map[string][]byte) {
	for key, record := range records {
		m := &catalog.Manifest{}
		if !strings.HasPrefix(key, manifestKey) || json.Unmarshal(record, m) != nil {
			continue
		}
		if src, _ := s.catalog.Locate(m.Name); src == nil || src.ID() != m.Source {
			continue
		}
		e := s.newEntry(m)
		_ = json.Unmarshal(records[historyKey+entryKey(m)], &e.history) // Without one it is merely cold.
		s.entries[entryKey(m)] = e
		if other := s.current[m.Name]; !e.Outdated && (other == nil || other.LastUsed.Before(e.LastUsed)) {
			s.current[m.Name] = e
		}
	}
	for _, e := range s.entries {
		e.Outdated = s.current[e.Name] != e
		s.index(e)
	}
}

func (s *Store) manifests() []*catalog.Manifest {
	s.mu.Lock()
	defer s.mu.Unlock()
	var list []*catalog.Manifest
	for _, e := range s.current {
		list = append(list, e.Manifest)
	}
	return list
}
