package store

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/model"
)

// closeLag is how long Evict waits for a model to fall idle. The kernel reports
// a close only after it has returned to the reader.
const closeLag = time.Second

var errEvicted = errors.New("the model was evicted")

// Evict removes a model from the cache: every revision and checkpoint, unless the
// name picks one. It refuses what is pinned, open or mapped, and ends prefetches
// and pulls. It returns the disk bytes freed.
func (s *Store) Evict(ctx context.Context, name string) (Model, int64, error) {
	e, rel, exact, err := s.known(ctx, name)
	if err != nil {
		return Model{}, 0, err
	}
	var freed int64
	err = whenIdle(func() (wait bool, err error) {
		freed, wait, err = s.tryEvict(e, rel, exact)
		return wait, err
	})
	return s.describeSelected(e), freed, err
}

// whenIdle repeats try for as long as a model may only seem to be in use.
func whenIdle(try func() (wait bool, err error)) error {
	for deadline := time.Now().Add(closeLag); ; time.Sleep(5 * time.Millisecond) {
		if wait, err := try(); !wait || time.Now().After(deadline) {
			return err
		}
	}
}

func (s *Store) tryEvict(named *entry, rel string, exact bool) (freed int64, wait bool, err error) {
	s.room.Lock()
	defer s.room.Unlock()
	ids, wait, err := s.claim(named, rel, exact)
	if err != nil {
		return 0, wait, err
	}
	if slices.ContainsFunc(ids, s.cache.InUse) {
		return 0, true, errInUse(named)
	}
	return s.remove(ids, 1<<62), false, nil
}

func errInUse(e *entry) error {
	return &Refusal{Conflict, fmt.Sprintf("%s is in use: a process has its files open or mapped; stop that process first", e.Name)}
}

// claim gives the blobs to evict, and stops the work that would refill them.
func (s *Store) claim(named *entry, rel string, exact bool) (ids []cache.ID, wait bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	doomed, spared := map[cache.ID]bool{}, map[cache.ID]bool{}
	var entries []*entry
	for _, e := range s.entries {
		if e.Name != named.Name {
			continue
		}
		if exact && e.Revision != named.Revision {
			for _, id := range e.ids {
				spared[id] = true
			}
			continue
		}
		files := e.Files
		if rel != "" {
			checkpoint, _ := e.arranged().Containing(rel)
			files = slices.Concat(checkpoint.Weights, checkpoint.Indexes)
			if f, ok := model.Find(e.Files, rel); ok {
				files = append(files, f)
			}
		}
		for _, p := range s.pinsOf(e) {
			if p.Volume != "" {
				return nil, false, &Refusal{Conflict, fmt.Sprintf("%s is in use: a pod has it as a volume; delete that pod first", e.Name)}
			}
			if p.Listed != "" && rel == "" {
				return nil, false, errListed(p)
			}
			if slices.ContainsFunc(e.selection(p.choice), func(f model.File) bool { return rel == "" || slices.Contains(files, f) }) {
				return nil, false, &Refusal{Conflict, fmt.Sprintf("%s is pinned; run `stoke unpin %s` first", e.Name, p.path())}
			}
		}
		for _, f := range files {
			if o := s.objects[e.ids[f.Path]]; o != nil && o.readers > 0 {
				return nil, true, errInUse(e)
			}
			doomed[e.ids[f.Path]] = true
			delete(s.suspects, suspectKey(e.pathOf(f), f.Version))
		}
		entries = append(entries, e)
	}
	for _, other := range s.entries { // What another repo shares stays, if that has more than this.
		ids := slices.Collect(maps.Values(other.ids))
		if other.Name != named.Name && other.Commit() != "" && slices.ContainsFunc(ids, func(id cache.ID) bool { return doomed[id] }) &&
			(len(s.pinsOf(other)) > 0 || slices.ContainsFunc(ids, func(id cache.ID) bool { return !doomed[id] && s.cache.Info(id).CachedBytes > 0 })) {
			for _, id := range ids {
				spared[id] = true
			}
		}
	}
	maps.DeleteFunc(doomed, func(id cache.ID, _ bool) bool { return spared[id] })
	for _, e := range entries {
		for l := range e.loads {
			if l.files == nil || slices.ContainsFunc(l.files, func(f model.File) bool { return doomed[e.ids[f.Path]] }) {
				l.cancel(errEvicted)
				err = errInUse(e)
			}
		}
		e.loadEnds, e.index = time.Time{}, ""
		delete(s.underWay, e.Name)
	}
	for id := range doomed {
		if o := s.objects[id]; o != nil {
			o.job.Abort()
		}
	}
	return slices.Collect(maps.Keys(doomed)), true, err
}
