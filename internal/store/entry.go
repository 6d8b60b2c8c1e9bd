package store

import (
	"context"
	"encoding/json"
	"maps"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/catalog"
	"stoke.dev/stoke/internal/model"
	"stoke.dev/stoke/internal/origin"
)

// A choice picks one of a model's checkpoints. The zero choice is the default one.
type choice struct {
	File string `json:"file,omitempty"` // One of the checkpoint's files.
	All  bool   `json:"all,omitempty"`  // The whole folder.
}

// A history is the part of an entry that changes and is saved.
type history struct {
	Choice    choice      `json:"choice"`
	Facts     model.Facts `json:"facts"` // Replaced, never changed in place.
	Starts    int         `json:"starts"`
	LastUsed  time.Time   `json:"last_used"`
	Confirmed time.Time   `json:"confirmed,omitzero"` // When the source last showed this revision.
	Scrubbed  time.Time   `json:"scrubbed,omitzero"`  // When its bytes were last read back from the disk.
	Outdated  bool        `json:"outdated,omitempty"`
	Windowed  bool        `json:"windowed,omitempty"` // It did not fit when last loaded.
}

// An entry is one revision of one model that has been used on this node.
type entry struct {
	*catalog.Manifest
	history
	ids        map[string]cache.ID // By path. Never changes.
	made       time.Time
	layout     *model.Layout // Of Files and Facts, or nil.
	selections map[choice][]model.File

	// These last while the entry is busy.
	opens    int
	loads    map[*load]bool
	promised map[cache.ID]int64 // Files that have been given room, and their sizes.
	warming  bool
	planned  map[string]bool // Paths whose checkpoint has been dealt with.

	// These last for one load.
	loadEnds time.Time
	opened   map[string]bool
	index    string // A shard index that was opened, and no shard yet.

	uncounted bool      // Its start has not reached the weights yet.
	vetAfter  time.Time // Its checksums are not asked for again before this.
	broken    time.Time // When a reader last found that the source had lost it.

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
		Manifest: m, made: time.Now(), ids: make(map[string]cache.ID, len(m.Files)), selections: map[choice][]model.File{},
		loads: map[*load]bool{}, promised: map[cache.ID]int64{}, planned: map[string]bool{}, opened: map[string]bool{},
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

// fetching reports whether a load is at work on more than the disk.
func (e *entry) fetching() bool {
	for l := range e.loads {
		if !l.warms {
			return true
		}
	}
	return false
}

func (e *entry) busy() bool { return e.fetching() || e.opens > 0 }

// settle lets go of what an idle entry was promised.
func (e *entry) settle() {
	if !e.busy() {
		clear(e.promised)
		clear(e.planned)
	}
}

func (e *entry) arranged() *model.Layout {
	if e.layout == nil {
		layout := model.Arrange(e.Files, e.Facts)
		e.layout = &layout
	}
	return e.layout
}

// learn changes a copy of the facts, since the old ones may be being saved.
func (e *entry) learn(change func(model.Facts)) {
	facts := model.Facts{Indexes: map[string][]string{}, Unsplit: map[string]bool{}}
	maps.Copy(facts.Indexes, e.Facts.Indexes)
	maps.Copy(facts.Unsplit, e.Facts.Unsplit)
	change(facts)
	e.Facts, e.layout = facts, nil
	clear(e.selections)
}

// checkpoint gives what c picks. The zero Checkpoint is the whole folder.
func (e *entry) checkpoint(c choice) (model.Checkpoint, error) {
	if c.All {
		return model.Checkpoint{}, nil
	}
	if checkpoint, ok := e.arranged().Containing(c.File); ok {
		return checkpoint, nil
	}
	return e.arranged().Default()
}

// selection gives the files that c picks; if that is ambiguous, all of them.
func (e *entry) selection(c choice) []model.File {
	if e.selections[c] == nil {
		checkpoint, _ := e.checkpoint(c)
		e.selections[c] = e.arranged().Files(checkpoint)
	}
	return e.selections[c]
}

// entryFor gives the entry of a manifest fresh from the catalog, and makes it the
// current one. s.mu is held.
func (s *Store) entryFor(m *catalog.Manifest) *entry {
	e, old := s.entries[entryKey(m)], s.current[m.Name]
	if e == nil {
		e = s.newEntry(m)
		if e.Scrubbed = e.made; old != nil {
			e.Choice, e.Starts, e.Scrubbed = old.Choice, old.Starts, old.Scrubbed
		}
		s.entries[entryKey(m)] = e
		s.saved.Set(manifestKey+entryKey(m), m)
	}
	if e != old {
		if s.current[m.Name], e.Outdated = e, false; old != nil {
			old.Outdated = true
			s.save(old)
		}
		s.save(e)
	}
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
	if delete(s.entries, key); s.current[e.Name] == e {
		delete(s.current, e.Name)
	}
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

// resolve gives the entry that p belongs to, and p relative to its folder. A path
// that names a revision is exact, and gives that one or fs.ErrNotExist.
func (s *Store) resolve(ctx context.Context, p string) (e *entry, rel string, exact bool, err error) {
	if e, rel := s.resolveRevision(ctx, p); e != nil {
		return e, rel, true, nil
	}
	m, rel, err := s.catalog.Model(ctx, p)
	if err != nil {
		return nil, "", false, err
	}
	return s.confirm(m), rel, false, nil
}

// confirm is entryFor, and notes when the source showed the manifest.
func (s *Store) confirm(m *catalog.Manifest) *entry {
	listed := s.catalog.Listed(m)
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entryFor(m)
	if listed.After(e.Confirmed) {
		e.Confirmed = listed
		s.save(e)
	}
	return e
}

// resolveRevision gives nil unless p is in a MODEL@REVISION that is known here,
// or current at the source. On a Hub, the commit names a revision too.
func (s *Store) resolveRevision(ctx context.Context, p string) (e *entry, rel string) {
	parts := strings.Split(p, "/")
	at := slices.IndexFunc(parts, func(part string) bool { _, revision := model.CutRevision(part); return revision != "" })
	if at < 0 {
		return nil, ""
	}
	key := path.Join(parts[:at+1]...)
	s.mu.Lock()
	name, revision := model.CutRevision(key)
	e = s.entries[key]
	for _, other := range s.entries {
		if e != nil {
			break
		} else if other.Name == name && other.Commit() == revision {
			e = other
		}
	}
	ownModel := s.current[key] != nil // A commit that was asked of the Hub by its id.
	s.mu.Unlock()
	if e == nil && ownModel {
		return nil, ""
	} else if e == nil {
		m, _, err := s.catalog.Model(ctx, name)
		if err != nil || m.Name != name || m.Revision != revision && m.Commit() != revision {
			return nil, ""
		}
		e = s.confirm(m)
	}
	rel = path.Join(parts[at+1:]...)
	if e.Dir != e.Name { // The model is one file.
		rel = path.Join(e.Files[0].Path, rel)
	}
	return e, rel
}
