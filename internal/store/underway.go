package store

// A load through the shared mount keeps the revision that it began with, whatever
// the catalog has learnt since. If that revision's bytes are gone it fails, rather
// than go on with another's.

import (
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/internal/model"
	"stoke.dev/stoke/internal/origin"
)

const (
	// loadGap is how long a loader may go without progress before its load counts as
	// over, and the model may switch to a new revision.
	loadGap = 3 * time.Second
	// slowLoader is the least speed, in bytes a second, at which a loader is taken to get
	// through a shard. Its reads cannot be seen, and it opens the next only afterwards.
	slowLoader = 50e6
)

type heldLoad struct {
	e     *entry
	until time.Time
}

// midway reports whether some of the shards of a checkpoint have been opened, and not all.
func (e *entry) midway() bool {
	opened := func(f model.File) bool { return e.opened[f.Path] }
	return slices.ContainsFunc(e.arranged().Checkpoints, func(c model.Checkpoint) bool {
		return slices.ContainsFunc(c.Weights, opened) && slices.ContainsFunc(c.Weights, func(f model.File) bool { return !opened(f) })
	})
}

// noteOpen counts starts, and moves the load on. Opening one file again and again
// does not, or a poller would hold an old revision for ever. s.mu is held.
func (s *Store) noteOpen(f *File) {
	e, file, now := f.e, f.file, time.Now()
	if now.After(e.loadEnds) {
		clear(e.opened)
		// A slow loader pauses between shards; that is still one start.
		if e.Starts == 0 || e.opens == 1 && now.Sub(e.LastUsed) > loadGap {
			e.Starts, e.uncounted = e.Starts+1, true
		}
	}
	if e.uncounted && e.isLoadOf(file) {
		e.uncounted = false
		s.observer.Started(e.Name)
	}
	first := !e.opened[file.Path]
	if e.opened[file.Path], e.LastUsed = true, now; first {
		if !e.midway() {
			e.loadEnds = now
		} else if until := now.Add(time.Duration(float64(file.Size) / slowLoader * float64(time.Second))); until.After(e.loadEnds) {
			e.loadEnds = until
		}
		s.progress(f)
		s.save(e)
	}
}

// progress keeps the model at its revision for a while longer. s.mu is held.
func (s *Store) progress(f *File) {
	e, now := f.e, time.Now()
	if until := now.Add(loadGap); until.After(e.loadEnds) {
		e.loadEnds = until
	}
	held := s.underWay[e.Name]
	if live := now.Before(held.until); f.shared && (live && held.e == e || !live && s.current[e.Name] == e && !e.Confirmed.Before(e.broken)) {
		s.underWay[e.Name] = heldLoad{e, e.loadEnds}
	}
}

// letGo ends the hold of a load that has failed, so that the very next open sees the
// new revision. s.mu is held.
func (s *Store) letGo(e *entry) {
	if e.broken = time.Now(); s.underWay[e.Name].e == e {
		delete(s.underWay, e.Name)
	}
}

// heldEntry gives the revision that a load under way has for p, and p in it; or nil.
func (s *Store) heldEntry(p string) (e *entry, rel string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name := p; name != ""; name = model.Parent(name) {
		if held, ok := s.underWay[name]; ok && time.Now().Before(held.until) {
			rel = strings.TrimPrefix(p[len(held.e.Dir):], "/")
			if !held.e.owns(rel) {
				return nil, ""
			}
			return held.e, rel
		}
		delete(s.underWay, name)
	}
	return nil, ""
}

// owns reports whether a file or folder in e's tree is loaded with e, and not with a
// model that is nested in it. s.mu is held.
func (e *entry) owns(rel string) bool {
	if _, isFile := model.Find(e.Files, rel); isFile {
		rel = model.Parent(rel)
	}
	return rel == "" || e.Commit() != "" || e.arranged().Owns(rel)
}

// heldFile is heldEntry for a file that the revision has.
func (s *Store) heldFile(p string) (*entry, model.File) {
	if e, rel := s.heldEntry(p); e != nil {
		if f, ok := model.Find(e.Files, rel); ok {
			return e, f
		}
	}
	return nil, model.File{}
}

// heldListing gives a folder's entries with the files of the load under way in it, if any.
func (s *Store) heldListing(dir string, entries []origin.Entry) []origin.Entry {
	e, rel := s.heldEntry(dir)
	if e == nil {
		return entries
	}
	held := children(e.Files, rel)
	if len(held) == 0 {
		return entries
	}
	for _, other := range entries { // Folders that are no part of the model.
		if other.Dir && !slices.ContainsFunc(held, func(h origin.Entry) bool { return h.Name == other.Name }) {
			held = append(held, other)
		}
	}
	slices.SortFunc(held, func(a, b origin.Entry) int { return strings.Compare(a.Name, b.Name) })
	return held
}

// showLatest lets the mount show what an operator has just pulled, unless a loader is between shards.
func (s *Store) showLatest(e *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if held := s.underWay[e.Name].e; held != nil && held != e && !held.midway() {
		delete(s.underWay, e.Name)
	}
}
