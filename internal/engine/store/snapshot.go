package store

import (
	"context"
	"strings"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
)

// A Snapshot is all the files of one revision.
type Snapshot struct {
	*catalog.Manifest
	revision *revision.Revision
}

// Snapshot gives the whole tree under a folder, within the metadata TTL.
func (s *Store) Snapshot(ctx context.Context, name string) (Snapshot, error) {
	purpose := catalog.ToTake
	if !strings.Contains(name, "/") { // If it has no files, it is an organisation and no repo.
		purpose = catalog.ToDescribe
	}
	place, err := s.resolver.FindWhole(ctx, name, purpose, false)
	if err != nil {
		return Snapshot{}, err
	}
	if place.Rel != "" {
		return Snapshot{}, refusal.New(refusal.NotFound, "%s is only a part of the model %s", name, place.Revision.Name)
	}
	return Snapshot{place.Revision.Manifest, place.Revision}, nil
}

// Path gives a path for Open that is this revision of f, or an error.
func (s Snapshot) Path(f model.File) string { return s.revision.ExactPath(f.Path) }

// ID is hex digits that no other content has.
func (s Snapshot) ID(f model.File) string { return string(s.revision.ID(f)) }
