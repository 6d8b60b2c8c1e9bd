package store

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"
)

// A Model is the state of one checkpoint of one revision on this node.
type Model struct {
	Name, Revision string
	Checkpoint     string // Empty for the whole folder.
	TotalBytes     int64
	CachedBytes    int64
	Complete       bool
	Pinned         bool
	Outdated       bool // A newer revision has been seen.
	Volumes        int
	Confirmed      time.Time
	OpenFiles      int
	Fetching       bool
	LastUsed       time.Time
}

func (s *Store) describe(e *entry, c choice) Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.describeLocked(e, c)
}

func (s *Store) describeSelected(e *entry) Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.describeLocked(e, e.Choice)
}

func (s *Store) describeLocked(e *entry, c choice) Model {
	checkpoint, _ := e.checkpoint(c)
	m := Model{
		Name: e.Name, Revision: e.Revision, Checkpoint: checkpoint.Name, Outdated: e.Outdated,
		OpenFiles: e.opens, LastUsed: e.LastUsed, Confirmed: e.Confirmed,
	}
	for _, p := range s.pinsOf(e) {
		if m.Pinned = true; p.Volume != "" {
			m.Volumes++
		}
	}
	for _, f := range e.selection(c) {
		m.TotalBytes += f.Size
		m.CachedBytes += s.cache.Info(e.ids[f.Path]).CachedBytes
	}
	m.Complete = m.CachedBytes == m.TotalBytes
	for l := range e.loads {
		m.Fetching = m.Fetching || l.files != nil && !m.Complete
	}
	return m
}

// Models describes what is cached or pinned, by name. An outdated revision
// shows only if it is pinned.
func (s *Store) Models() []Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	var list []Model
	for _, e := range s.entries {
		if m := s.describeLocked(e, e.Choice); m.Pinned || !e.Outdated && (m.Fetching || s.holdsBytes(e)) {
			list = append(list, m)
		}
	}
	for _, p := range s.pins {
		if s.pinnedEntry(p) == nil {
			list = append(list, Model{Name: p.Model, Revision: p.Revision, Pinned: true})
		}
	}
	slices.SortFunc(list, func(a, b Model) int { return cmp.Or(cmp.Compare(a.Name, b.Name), b.LastUsed.Compare(a.LastUsed)) })
	return list
}

// Known describes every revision that has been seen here lately, cached or not.
func (s *Store) Known() []Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	var list []Model
	for _, key := range slices.Sorted(maps.Keys(s.entries)) {
		if e := s.entries[key]; len(e.Files) > 0 {
			list = append(list, s.describeLocked(e, e.Choice))
		}
	}
	return list
}

// Coverage gives how full each of n equal parts of a model's selected checkpoint is,
// from 0 to 1. It is nil for a revision that is not known here.
func (s *Store) Coverage(m Model, n int) []float64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entries[m.Name+"@"+m.Revision]
	if e == nil || m.TotalBytes == 0 {
		return nil
	}
	cells, base, scale := make([]float64, n), int64(0), float64(n)/float64(m.TotalBytes)
	for _, f := range e.selection(e.Choice) {
		s.cache.Extents(e.ids[f.Path], func(off, length int64) {
			from, to := float64(base+off)*scale, float64(base+off+length)*scale
			for i := int(from); i < n && float64(i) < to; i++ {
				cells[i] += min(to, float64(i+1)) - max(from, float64(i))
			}
		})
		base += f.Size
	}
	return cells
}

// Describe gives one model, cached or not, or the cached ones under a folder.
func (s *Store) Describe(ctx context.Context, name string) ([]Model, error) {
	below := slices.DeleteFunc(s.Models(), func(m Model) bool { return name != "" && !strings.HasPrefix(m.Name, name+"/") })
	e, rel, _, err := s.find(ctx, name)
	if refusal, ok := errors.AsType[*Refusal](err); ok && refusal.Kind == NotFound && name != "" { // It may have just been uploaded.
		s.catalog.Expire(name, false)
		e, rel, _, err = s.find(ctx, name)
	}
	if err != nil {
		if e, rel, _, _ = s.recorded(name); e == nil {
			if refusal, ok := errors.AsType[*Refusal](err); len(below) > 0 || name == "" || ok && refusal.Kind == Invalid {
				return below, nil
			}
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return append([]Model{s.describeLocked(e, e.choiceFor(rel))}, below...), nil
}
