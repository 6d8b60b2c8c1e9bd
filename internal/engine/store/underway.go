package store

// A load through the shared mount keeps the revision that it began with, whatever
// the catalog has learnt since. If that revision's bytes are gone it fails, rather
// than go on with another's.

import (
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// step moves e's load on, and does what that asks for. s.mu is held. The caller must
// call s.loads.flush once it has let go of that.
func (s *Store) step(e *entry, event load.Event) {
	now := time.Now()
	actions := e.load.Step(event, now)
	if e.load.Holds(now) {
		s.holders[e.Name] = e
	}
	for _, action := range actions {
		switch action {
		case load.CountStart:
			e.Starts++
		case load.ReportWeights:
			s.observer.Started(e.Name)
		case load.Save:
			s.save(e)
			if s.holders[e.Name] == e {
				s.loads.touch(e.Name)
			}
		}
	}
}

// holder gives the revision that a load keeps a name at, or nil. s.mu is held.
func (s *Store) holder(name string) *entry {
	e := s.holders[name]
	if e != nil && !e.load.Holds(time.Now()) {
		delete(s.holders, name)
		s.loads.touch(name)
		return nil
	}
	return e
}

// mayHold reports whether a reader of f keeps the plain name at its revision. s.mu is held.
func (s *Store) mayHold(f *File) bool {
	e := f.e
	if holder := s.holder(e.Name); holder != nil {
		return f.shared && holder == e
	}
	return f.shared && s.current[e.Name] == e && !e.Confirmed.Before(e.broken)
}

// noteOpen tells the load of an open, or with again of one that an earlier daemon made. s.mu is held.
func (s *Store) noteOpen(f *File, again bool) {
	e, now := f.e, time.Now()
	event := load.Opened{
		File: f.file.Path, Size: f.file.Size, Weights: e.isLoadOf(f.file), MayHold: s.mayHold(f), Again: again,
		Fresh: e.Starts == 0 || e.opens == 1 && now.Sub(e.LastUsed) > load.Gap,
	}
	if model.IsWeights(f.file) && !e.load.HasOpened(f.file.Path, now) {
		checkpoint, _ := e.arranged().Containing(f.file.Path)
		for _, shard := range checkpoint.Weights {
			event.Shards = append(event.Shards, shard.Path)
		}
	}
	e.LastUsed = now
	s.step(e, event)
}

// letGo ends the hold of a load that has failed, so that the very next open sees the
// new revision. s.mu is held.
func (s *Store) letGo(e *entry) {
	e.broken = time.Now()
	s.step(e, load.Failed{})
}

// heldEntry gives the revision that a load under way has for p, and p in it; or nil.
func (s *Store) heldEntry(p string) (e *entry, rel string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name := p; name != ""; name = model.Parent(name) {
		if e := s.holder(name); e != nil {
			rel = strings.TrimPrefix(p[len(e.Dir):], "/")
			if !e.owns(rel) {
				return nil, ""
			}
			return e, rel
		}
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
	defer s.loads.flush(e.Name)
	s.mu.Lock()
	defer s.mu.Unlock()
	if holder := s.holder(e.Name); holder != nil && holder != e {
		s.step(holder, load.Superseded{})
	}
}
