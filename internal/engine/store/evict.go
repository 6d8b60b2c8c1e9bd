package store

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/model"
)

// closeLag is how long Evict waits for a model to fall idle. The kernel reports
// a close only after it has returned to the reader.
const closeLag = time.Second

var errEvicted = errors.New("the model was evicted")

// An eviction is what a user has asked to be removed.
type eviction struct {
	path     string // Every revision of all that lies under this path,
	model    string // or only of this model's checkpoint
	file     string // that has this file;
	revision *entry // and if this is set, only this revision.
}

// Evict removes a model from the cache: every revision and checkpoint, and all that is
// nested in it, unless the name picks one. It refuses what is pinned, open or mapped,
// and ends prefetches and pulls. It returns the disk bytes freed.
func (s *Store) Evict(ctx context.Context, name string) (Model, int64, error) {
	e, rel, exact, err := s.known(ctx, name)
	if err != nil && !isRefusal(err, Invalid) && !s.knowsModelsUnder(name) {
		return Model{}, 0, err
	}
	what := eviction{path: name}
	if e != nil {
		what.path = path.Join(e.Name, rel)
		if _, isFile := model.Find(e.Files, rel); isFile {
			what.model, what.file = e.Name, rel
		}
		if exact {
			what.revision = e
		}
	}
	defer s.loads.flushAll()
	var freed int64
	err = whenIdle(func() (bool, error) {
		more, wait, err := s.tryEvict(what)
		freed += more
		return wait, err
	})
	if e == nil {
		return Model{Name: name}, freed, err
	}
	return s.describeSelected(e), freed, err
}

func (s *Store) knowsModelsUnder(dir string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name := range s.current {
		if model.Inside(name, dir) {
			return true
		}
	}
	return false
}

// filesOf gives those of e's files that are to go. s.mu is held.
func (what eviction) filesOf(e *entry) []model.File {
	switch {
	case what.revision != nil && entryKey(e.Manifest) != entryKey(what.revision.Manifest):
		return nil
	case what.file != "" && e.Name != what.model:
		return nil
	case what.file != "":
		checkpoint, _ := e.arranged().Containing(what.file)
		files := slices.Concat(checkpoint.Weights, checkpoint.Indexes)
		if f, ok := model.Find(e.Files, what.file); ok {
			files = append(files, f)
		}
		return files
	case model.Inside(e.Name, what.path):
		return e.Files
	case model.Inside(what.path, e.Name):
		return model.Under(e.Files, what.path[len(e.Name)+1:])
	}
	return nil
}

// whenIdle repeats try for as long as a model may only seem to be in use.
func whenIdle(try func() (wait bool, err error)) error {
	for deadline := time.Now().Add(closeLag); ; time.Sleep(5 * time.Millisecond) {
		if wait, err := try(); !wait || time.Now().After(deadline) {
			return err
		}
	}
}

// tryEvict makes every check before it stops any work, so that a refusal harms nothing.
func (s *Store) tryEvict(what eviction) (freed int64, wait bool, err error) {
	s.room.Lock()
	defer s.room.Unlock()
	c, wait, err := s.claim(what)
	if err != nil {
		return 0, wait, err
	}
	if slices.ContainsFunc(c.unused, s.cache.InUse) { // Another process has it mapped.
		return 0, true, errInUse(what.path)
	}
	ids := slices.Collect(maps.Keys(c.doomed))
	if s.stopWorkOn(c) || slices.ContainsFunc(ids, s.cache.InUse) {
		return 0, true, errInUse(what.path)
	}
	freed = s.remove(ids, 1<<62)
	if slices.ContainsFunc(ids, func(id cache.ID) bool { return s.cache.Info(id).DiskBytes > 0 }) {
		return freed, true, errInUse(what.path) // It was opened again, as by the check of its checksum.
	}
	return freed, false, nil
}

func errInUse(name string) error {
	return &Refusal{Conflict, fmt.Sprintf("%s is in use: a process has its files open or mapped; stop that process first", name)}
}

// A claim is the blobs that an eviction removes.
type claim struct {
	doomed  map[cache.ID]bool
	unused  []cache.ID // Those of doomed that the daemon itself does not have open.
	touched map[*entry][]model.File
}

// claim finds the blobs to evict, and refuses those that are pinned or open.
func (s *Store) claim(what eviction) (c claim, wait bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	doomed := map[cache.ID]bool{}
	touched := map[*entry][]model.File{}
	for _, e := range s.entries {
		for _, f := range what.filesOf(e) {
			touched[e] = append(touched[e], f)
			doomed[e.ids[f.Path]] = true
		}
	}
	for _, other := range s.entries {
		if touched[other] == nil && s.keepsShared(other, what, doomed) {
			for _, id := range other.ids {
				delete(doomed, id)
			}
		}
	}
	for _, p := range s.pins {
		if err := s.forbids(p, what, touched, doomed); err != nil {
			return c, false, err
		}
	}
	for e, files := range touched {
		for _, f := range files {
			if o := s.objects[e.ids[f.Path]]; o != nil && o.readers > 0 {
				return c, true, errInUse(what.path)
			}
		}
	}
	c = claim{doomed: doomed, touched: touched}
	for id := range doomed {
		if s.objects[id] == nil {
			c.unused = append(c.unused, id)
		}
	}
	return c, false, nil
}

// stopWorkOn ends the work that would refill a claim's blobs, and reports whether there was any.
func (s *Store) stopWorkOn(c claim) (found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for e, files := range c.touched {
		for _, f := range files {
			delete(s.suspects, suspectKey(e.pathOf(f), f.Version))
		}
		for l := range e.tasks {
			if l.files == nil || e.hasAny(l.files, c.doomed) {
				l.cancel(errEvicted)
				found = true
			}
		}
		if e.owns(model.Parent(files[0].Path)) || len(files) == len(e.Files) {
			e.index = ""
			s.step(e, load.Evicted{})
		}
	}
	for id := range c.doomed {
		if o := s.objects[id]; o != nil {
			o.job.Abort()
		}
	}
	return found
}

func (e *entry) hasAny(files []model.File, ids map[cache.ID]bool) bool {
	return slices.ContainsFunc(files, func(f model.File) bool { return ids[e.ids[f.Path]] })
}

// keepsShared reports whether a revision that was not named keeps the blobs that it
// shares with the doomed ones. Another revision of the model does, unless it is only
// remembered. So does another repo of a Hub, if it is pinned or has other bytes cached.
// s.mu is held.
func (s *Store) keepsShared(other *entry, what eviction, doomed map[cache.ID]bool) bool {
	if what.revision != nil && other.Name == what.revision.Name {
		return !other.Outdated || len(s.pinsOf(other)) > 0 || s.holdsBytes(other)
	}
	if other.Commit() == "" || !other.hasAny(other.Files, doomed) {
		return false
	}
	return len(s.pinsOf(other)) > 0 || slices.ContainsFunc(other.Files, func(f model.File) bool {
		id := other.ids[f.Path]
		return !doomed[id] && s.cache.Info(id).CachedBytes > 0
	})
}

// forbids gives the refusal that a pin causes, or nil. It may be the pin of a folder
// around the model, or of one inside it. s.mu is held.
func (s *Store) forbids(p pin, what eviction, touched map[*entry][]model.File, doomed map[cache.ID]bool) error {
	e := s.pinnedEntry(p)
	if e == nil {
		return nil
	}
	whole := len(touched[e]) == len(e.Files) && what.file == ""
	shown := p.Volume != "" && touched[e] != nil // A pod may read any of a volume's tree.
	switch {
	case !whole && !shown && !e.hasAny(e.selection(p.Choice).Files, doomed):
		return nil
	case p.Volume != "":
		return &Refusal{Conflict, fmt.Sprintf("%s is in use: a pod has it as a volume; delete that pod first", e.Name)}
	case p.Listed != "":
		return errListed(p)
	}
	return &Refusal{Conflict, fmt.Sprintf("%s is pinned; run `stoke unpin %s` first", e.Name, p.path())}
}
