package store

// What `ls` says of the cache.

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/load"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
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
	Chosen         bool // By `stoke use`.
	Volumes        int
	Confirmed      time.Time
	OpenFiles      int
	Fetching       bool
	LastUsed       time.Time
	WeightsOpened  int64 // In Unix nanoseconds, or 0.

	unwritten bool // Some of its cached bytes are still on their way to the disk.
}

func (s *Store) describe(r *revision.Revision, c model.Choice) Model {
	return s.describeBy(r, r.Summarize(c))
}

func (s *Store) describeSelected(r *revision.Revision) Model { return s.describeBy(r, r.Summary()) }

func (s *Store) describeBy(r *revision.Revision, summary *revision.Summary) Model {
	activity := s.space.Activity(r)
	m := s.measure(r, summary, activity)
	m.Fetching = len(activity.Promised) > 0 && (m.CachedBytes < m.TotalBytes || m.unwritten)
	m.Pinned = len(activity.Pins) > 0
	m.Chosen = r.IsChosen()
	for _, p := range activity.Pins {
		if p.Volume != "" {
			m.Volumes++
		}
	}
	return m
}

// measure is describeBy without the pins and the fetches.
func (s *Store) measure(r *revision.Revision, summary *revision.Summary, activity space.Activity) Model {
	history := r.History()
	m := Model{
		Name: r.Name, Revision: r.Revision, Checkpoint: summary.Checkpoint, Digest: summary.WeightsDigest, Missing: summary.Missing,
		Outdated: history.Outdated, OpenFiles: activity.OpenFiles, LastUsed: history.LastUsed, Confirmed: history.Confirmed,
		WeightsOpened: r.Traffic.WeightsOpened.Load(),
	}
	trailing := false // The usual few blocks reach the disk in a moment, and are no reason to call a model partial.
	for f := range summary.Files() {
		m.TotalBytes += f.Size
		info := s.cache.Info(f.ID)
		m.CachedBytes += info.CachedBytes
		m.unwritten = m.unwritten || info.Unwritten
		trailing = trailing || info.Trailing
	}
	m.Complete = m.CachedBytes == m.TotalBytes && !trailing && m.Missing == "" && !summary.LacksWeights
	for f := range summary.Needed() {
		m.Complete = m.Complete && s.cache.Info(f.ID).CachedBytes == f.Size
	}
	return m
}

func (s *Store) allCached(r *revision.Revision, files []model.File) bool {
	return !slices.ContainsFunc(files, func(f model.File) bool { return s.cache.Info(r.ID(f)).CachedBytes < f.Size })
}

func (s *Store) progress(r *revision.Revision) load.Progress {
	m := s.describeSelected(r)
	return load.Progress{Tenant: s.opts.Tenants().Owner(r.Name).Name, CachedBytes: m.CachedBytes, Complete: m.Complete, Fetching: m.Fetching}
}

// Models describes what is cached or pinned, by name. An outdated revision shows only if it is pinned.
func (s *Store) Models() []Model { return s.modelsInside("") }

// modelsInside is Models for those that lie inside a folder.
func (s *Store) modelsInside(dir string) []Model {
	isInside := func(name string) bool { return dir == "" || strings.HasPrefix(name, dir+"/") }
	revisions := s.revisions.Under(dir)
	list := make([]Model, 0, len(revisions))
	for _, r := range revisions {
		if !isInside(r.Name) || r.StartCache != nil {
			continue
		}
		if m := s.describeSelected(r); s.isListed(r, m) {
			list = append(list, m)
		}
	}
	for _, p := range s.space.Pins() {
		if isInside(p.Model) && s.space.Pinned(p) == nil {
			list = append(list, Model{Name: p.Model, Revision: p.Revision, Pinned: true})
		}
	}
	slices.SortFunc(list, func(a, b Model) int {
		if a.Name != b.Name {
			return cmp.Compare(a.Name, b.Name)
		}
		return b.LastUsed.Compare(a.LastUsed)
	})
	return list
}

func (s *Store) isListed(r *revision.Revision, m Model) bool {
	if m.Pinned {
		return true
	}
	if m.Outdated || r.IsUnusedCollection() {
		return false
	}
	return m.Fetching || m.CachedBytes > 0 || s.space.HoldsBytes(r)
}

// Coverage gives how full each of n equal parts of a model's selected checkpoint is,
// from 0 to 1. It is nil for a revision that is not known here.
func (s *Store) Coverage(m Model, n int) []float64 {
	r := s.revisions.Get(m.Name + "@" + m.Revision)
	if r == nil || m.TotalBytes == 0 {
		return nil
	}
	cells := make([]float64, n)
	cellsPerByte := float64(n) / float64(m.TotalBytes)
	var base int64
	for f := range r.Summary().Files() {
		s.cache.Extents(f.ID, func(off, length int64) {
			from, to := float64(base+off)*cellsPerByte, float64(base+off+length)*cellsPerByte
			for i := int(from); i < n && float64(i) < to; i++ {
				cells[i] += min(to, float64(i+1)) - max(from, float64(i))
			}
		})
		base += f.Size
	}
	return cells
}

// Describe gives one model, cached or not, and the cached ones inside it.
func (s *Store) Describe(ctx context.Context, name string) ([]Model, error) {
	inside := s.modelsInside(name)
	if name == "" {
		return inside, nil
	}
	place, err := s.findToDescribe(ctx, name)
	r := place.Revision
	switch {
	case r == nil && len(inside) == 0 && !refusal.Is(err, refusal.Invalid):
		return nil, err
	case r == nil:
		return inside, nil
	}
	own := s.describe(r, r.ChoiceFor(place.Rel))
	if isOnlyAFolder := r.IsUnusedCollection() && r.Commit() == "" && !own.Pinned; isOnlyAFolder {
		return inside, nil
	}
	return append([]Model{own}, inside...), nil
}

// findToDescribe gives the source's error along with what is recorded, which may be nowhere.
func (s *Store) findToDescribe(ctx context.Context, name string) (revision.Place, error) {
	place, err := s.resolver.FindWhole(ctx, name, catalog.ToDescribe, false)
	if refusal.Is(err, refusal.NotFound) { // It may have just been uploaded.
		s.catalog.Expire(name, false)
		place, err = s.resolver.Find(ctx, name, catalog.ToDescribe)
	}
	if err != nil {
		place, _ = s.revisions.Recorded(name)
	}
	return place, err
}
