package store

import (
	"context"
	"fmt"
	"path"
	"strings"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
)

// A Snapshot is all the files of one revision.
type Snapshot struct {
	*catalog.Manifest
	ids map[string]cache.ID
}

// Snapshot gives the whole tree under a folder, within the metadata TTL.
func (s *Store) Snapshot(ctx context.Context, name string) (Snapshot, error) {
	purpose := catalog.ToTake
	if !strings.Contains(name, "/") { // If it has no files, it is an organisation and no repo.
		purpose = catalog.ToDescribe
	}
	e, rel, _, err := s.findWhole(ctx, name, purpose, withinTTL)
	if err != nil {
		return Snapshot{}, err
	} else if rel != "" {
		return Snapshot{}, &Refusal{NotFound, fmt.Sprintf("%s is only a part of the model %s", name, e.Name)}
	}
	return Snapshot{e.Manifest, e.ids}, nil
}

// Path gives a path for Open that is this revision of f, or an error.
func (s Snapshot) Path(f model.File) string { return revisionPath(s.Manifest, f.Path) }

// ID is hex digits that no other content has.
func (s Snapshot) ID(f model.File) string { return string(s.ids[f.Path]) }

func revisionPath(m *catalog.Manifest, file string) string {
	if m.Dir != m.Name { // The model is that one file.
		return entryKey(m)
	}
	return path.Join(entryKey(m), file)
}
