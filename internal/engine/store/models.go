package store

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
)

// A Model is the state of one checkpoint of one revision on this node.
type Model struct {
	Name, Revision string
	Checkpoint     string // Empty for the whole folder.
	Digest         string // Of its weights. See model.Selection.Digest.
	TotalBytes     int64
	CachedBytes    int64
	Complete       bool   // All of it is here, and it can be loaded.
	Missing        string // The first file that it needs, and its source lacks.
	Pinned         bool
	Outdated       bool // A newer revision has been seen.
	Volumes        int
	Confirmed      time.Time
	OpenFiles      int
	Fetching       bool
	LastUsed       time.Time
}

func (s *Store) describe(e *entry, c model.Choice) Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.describeLocked(e, c)
}

func (s *Store) describeSelected(e *entry) Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.describeLocked(e, e.selected())
}

func (s *Store) describeLocked(e *entry, c model.Choice) Model {
	m := s.measure(e, c)
	for _, p := range s.pinsOf(e) {
		m.Pinned = true
		if p.Volume != "" {
			m.Volumes++
		}
	}
	for l := range e.tasks {
		m.Fetching = m.Fetching || l.files != nil && m.CachedBytes < m.TotalBytes
	}
	return m
}

// measure is describeLocked without the pins and the fetches.
func (s *Store) measure(e *entry, c model.Choice) Model {
	selected := e.selection(c)
	m := Model{
		Name: e.Name, Revision: e.Revision, Checkpoint: selected.Checkpoint.Name, Digest: selected.digest, Outdated: e.Outdated,
		OpenFiles: e.opens, LastUsed: e.LastUsed, Confirmed: e.Confirmed,
	}
	for _, f := range selected.Files {
		m.TotalBytes += f.Size
		m.CachedBytes += s.cache.Info(e.ids[f.Path]).CachedBytes
	}
	if len(selected.Missing) > 0 {
		m.Missing = selected.Missing[0]
	}
	loadable := m.Missing == "" && !selected.lacksWeights && s.allCached(e, selected.Needed)
	m.Complete = m.CachedBytes == m.TotalBytes && loadable
	return m
}

func (s *Store) allCached(e *entry, files []model.File) bool {
	return !slices.ContainsFunc(files, func(f model.File) bool { return s.cache.Info(e.ids[f.Path]).CachedBytes < f.Size })
}

// isUnusedCollection reports whether e is a folder of other models that has only been
// looked at. Their bytes are no reason to show it, or to keep it. s.mu is held.
func (e *entry) isUnusedCollection() bool { return e.LastUsed.IsZero() && e.arranged().IsCollection() }

// eachEntry calls f with s.mu held, but lets go of that in between, so that no open
// waits for a whole listing.
func (s *Store) eachEntry(f func(*entry)) {
	s.mu.Lock()
	entries := slices.AppendSeq(make([]*entry, 0, len(s.entries)), maps.Values(s.entries))
	s.mu.Unlock()
	for _, e := range entries {
		s.mu.Lock()
		f(e)
		s.mu.Unlock()
	}
}

// Models describes what is cached or pinned, by name. An outdated revision
// shows only if it is pinned.
func (s *Store) Models() []Model {
	var list []Model
	s.eachEntry(func(e *entry) {
		m := s.describeLocked(e, e.selected())
		shown := !e.Outdated && !e.isUnusedCollection() && (m.Fetching || s.holdsBytes(e))
		if shown || m.Pinned {
			list = append(list, m)
		}
	})
	s.mu.Lock()
	for _, p := range s.pins {
		if s.pinnedEntry(p) == nil {
			list = append(list, Model{Name: p.Model, Revision: p.Revision, Pinned: true})
		}
	}
	s.mu.Unlock()
	slices.SortFunc(list, func(a, b Model) int { return cmp.Or(cmp.Compare(a.Name, b.Name), b.LastUsed.Compare(a.LastUsed)) })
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
	for _, f := range e.selection(e.selected()).Files {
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
	if name == "" {
		return below, nil
	}
	e, rel, _, err := s.findWhole(ctx, name, catalog.ToDescribe, withinTTL)
	if isRefusal(err, NotFound) { // It may have just been uploaded.
		s.catalog.Expire(name, false)
		e, rel, _, err = s.find(ctx, name, catalog.ToDescribe)
	}
	if err != nil {
		e, rel, _, _ = s.recorded(name)
	}
	if e == nil && len(below) == 0 && !isRefusal(err, Invalid) {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if e == nil || e.isUnusedCollection() && e.Commit() == "" && len(s.pinsOf(e)) == 0 {
		return below, nil
	}
	return append([]Model{s.describeLocked(e, e.choiceFor(rel))}, below...), nil
}
