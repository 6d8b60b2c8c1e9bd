package store

import (
	"context"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/integrity"
	"stoke.dev/stoke/internal/engine/revision"
)

// OnCondemned is integrity.Checker.OnCondemned. The function must not call the store.
func (s *Store) OnCondemned(drop func(name, revision string)) { s.checker.OnCondemned(drop) }

// Verify reads the cached bytes of one model, or of all if name is empty, from
// the disk and hashes them. It fetches what differs again.
func (s *Store) Verify(ctx context.Context, name string) ([]integrity.Verdict, error) {
	revisions, err := s.toVerify(ctx, name)
	if err != nil {
		return nil, err
	}
	slices.SortFunc(revisions, func(a, b *revision.Revision) int { return strings.Compare(a.Key(), b.Key()) })
	var verdicts []integrity.Verdict
	for _, r := range revisions {
		verdicts = append(verdicts, s.verify(ctx, r))
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
	}
	return verdicts, s.cache.Commit()
}

// verify drops a damaged start cache, which has no source to be repaired from. The next start makes it again.
func (s *Store) verify(ctx context.Context, r *revision.Revision) integrity.Verdict {
	v := s.checker.Verify(ctx, r)
	if c := r.StartCache; c != nil {
		if v.DamagedBytes > 0 {
			s.dropStartCache(r)
		}
		v.Name = c.Model + " (start cache)"
		v.Revision = c.Revision
		v.Err = nil
	}
	return v
}

// toVerify gives the revision that is named and, unless that was by its id, the model's others that hold
// bytes, and its start caches.
func (s *Store) toVerify(ctx context.Context, name string) ([]*revision.Revision, error) {
	if name == "" {
		return slices.DeleteFunc(s.revisions.Under(""), func(r *revision.Revision) bool { return !s.space.HoldsBytes(r) }), nil
	}
	place, err := s.resolver.Known(ctx, name)
	if err != nil {
		return nil, err
	}
	revisions := []*revision.Revision{place.Revision}
	for _, other := range slices.Concat(s.revisions.Family(place.Revision.Name).Revisions, s.revisions.StartCaches(place.Revision.Name)) {
		if !place.Exact && other != place.Revision && s.space.HoldsBytes(other) {
			revisions = append(revisions, other)
		}
	}
	return revisions, nil
}
