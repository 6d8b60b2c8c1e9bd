package store

// What a Hub's clients see of a model.

import (
	"cmp"
	"context"
	"slices"
)

// Shown is Snapshot of the revision that the mount shows: a load under way keeps the name at its own.
func (s *Store) Shown(ctx context.Context, name string) (Snapshot, error) {
	place, isHeld := s.loads.Held(name)
	if isHeld && place.Revision.Name == name && !place.Revision.Partial {
		return Snapshot{place.Revision.Manifest, place.Revision}, nil
	}
	return s.Snapshot(ctx, name)
}

// Snapshots gives the revisions of a model that are known here, and then those of its branches. It asks no source.
func (s *Store) Snapshots(name string) (list []Snapshot) {
	for _, r := range slices.Concat(s.revisions.Family(name).Revisions, s.revisions.OfBranches(name)) {
		list = append(list, Snapshot{r.Manifest, r})
	}
	return list
}

// HubCommit is the Hub's own commit where there is one, and otherwise the revision.
func (s Snapshot) HubCommit() string { return cmp.Or(s.Commit(), s.Revision) }
