package store

// What `stoke prune` removes.

import (
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/revision"
)

// A Pruning says what is to go.
type Pruning struct {
	UnusedSince time.Time // What has not been used since goes too. Zero is nothing.
	DryRun      bool
	May         func(tenant string) bool // Whether the caller may remove what that one has.
	Orphans     bool
}

// Prune removes outdated revisions and their start caches, and what has lain unused. A file
// that anything else has stays.
func (s *Store) Prune(how Pruning) api.Pruned {
	out := api.Pruned{Removed: []api.Removal{}, Kept: []api.Removal{}}
	var doomed []*revision.Revision
	reasons := map[*revision.Revision]string{}
	for _, r := range s.revisions.Under("") {
		reason := s.reasonToPrune(r, how.UnusedSince)
		row := removalOf(r)
		if reason == "" || !how.May(r.Owner(s.opts.Tenants()).Name) {
			continue
		}
		row.Reason = s.reasonToKeep(r)
		if row.Reason == "" {
			doomed = append(doomed, r)
			reasons[r] = reason
		} else if s.space.HoldsBytes(r) {
			row.Bytes = s.diskOf(r.IDs())
			out.Kept = append(out.Kept, row)
		}
	}

	taken := map[cache.ID]bool{}
	remove := func(row api.Removal, ids []cache.ID) (freed bool) {
		row.Bytes = s.diskOf(ids)
		if !how.DryRun {
			row.Bytes = s.removeWhenIdle(ids)
		}
		if row.Bytes > 0 {
			out.Removed = append(out.Removed, row)
			out.FreedBytes += row.Bytes
		}
		return row.Bytes > 0
	}
	for _, r := range doomed {
		row := removalOf(r)
		row.Reason = reasons[r]
		if remove(row, s.filesToPrune(r, reasons, taken)) && !how.DryRun {
			s.starts.Evicted(r, api.Eviction{Reason: api.EvictedByPrune})
		}
	}
	if how.Orphans {
		remove(api.Removal{Reason: "orphaned"}, s.space.Orphans())
	}
	return out
}

func removalOf(r *revision.Revision) api.Removal {
	if c := r.StartCache; c != nil {
		return api.Removal{Model: c.Model, Revision: c.Revision, StartCache: c.ID}
	}
	return api.Removal{Model: r.Name, Revision: r.Revision}
}

func (s *Store) diskOf(ids []cache.ID) (bytes int64) {
	for _, id := range ids {
		bytes += s.cache.Info(id).DiskBytes
	}
	return bytes
}

// removeWhenIdle waits for the daemon's own checks to let go of the files.
func (s *Store) removeWhenIdle(ids []cache.ID) (freed int64) {
	_ = whenIdle(func() error { // What a reader has opened meanwhile stays.
		freed += s.space.RemoveLoose(ids)
		if s.diskOf(ids) > 0 && s.space.StopQuietWork(nil, errEvicted) {
			return errInUse("it")
		}
		return nil
	})
	return freed
}

// reasonToPrune is empty for what stays.
func (s *Store) reasonToPrune(r *revision.Revision, unusedSince time.Time) string {
	current := s.revisions.Current(r.Name)
	switch {
	case r.StartCache != nil && (!s.isUsable(r) || s.isOfOutdatedModel(r.StartCache)):
		return "outdated"
	case current != nil && current != r: // With none, it is a part of a tree that nothing has replaced.
		return "outdated"
	case unusedSince.IsZero():
		return ""
	}
	// A new revision has the files of the last, and so its use.
	isUsed := func(other *revision.Revision) bool { return other.History().LastUsed.After(unusedSince) }
	if slices.ContainsFunc(s.revisions.Family(r.Name).Revisions, isUsed) {
		return ""
	}
	return "unused"
}

func (s *Store) isOfOutdatedModel(c *api.StartCache) bool {
	current := s.revisions.Current(c.Model)
	if current == nil || current.Revision == c.Revision {
		return false
	}
	own := s.revisions.Get(c.Model + "@" + c.Revision)
	return own == nil || s.reasonToKeep(own) == ""
}

func (s *Store) reasonToKeep(r *revision.Revision) string {
	activity := s.space.Activity(r)
	current := s.revisions.Current(r.Name)
	isMapped := func(f revision.File) bool {
		if current != nil && current != r && slices.Contains(s.space.Users(f.ID), current) {
			return false
		}
		return s.cache.Mapped(f.ID)
	}
	switch {
	case len(activity.Pins) > 0 || r.IsChosen():
		return "pinned"
	case activity.OpenFiles > 0 || activity.Fetching || s.loads.IsUnfinished(r):
		return "in use"
	case slices.ContainsFunc(slices.Collect(r.All()), isMapped):
		return "in use"
	}
	return ""
}

// filesToPrune gives those of a revision's blobs that only doomed revisions have, and that no other has taken.
func (s *Store) filesToPrune(r *revision.Revision, doomed map[*revision.Revision]string, taken map[cache.ID]bool) (ids []cache.ID) {
	stays := func(user *revision.Revision) bool { return doomed[user] == "" && !user.IsUnusedCollection() }
	for _, id := range r.IDs() {
		if !taken[id] && s.space.IsLoose(id) && !slices.ContainsFunc(s.space.Users(id), stays) {
			taken[id] = true
			ids = append(ids, id)
		}
	}
	return ids
}
