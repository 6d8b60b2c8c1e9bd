package store

// Which pins a user's name means.

import (
	"cmp"
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
)

// Pin protects the named checkpoint, or with all its whole folder, from eviction.
// It fetches no weights, and refuses a pin that the cache could not honour.
func (s *Store) Pin(ctx context.Context, name string, all bool) (Model, error) {
	t, err := s.target(ctx, name, model.Choice{All: all}, forced)
	if err != nil {
		return Model{}, err
	}
	if !t.exact {
		s.loads.ShowLatest(t.revision)
	}
	if err := s.pin(t, space.Pin{}); err != nil {
		return Model{}, err
	}
	return s.describe(t.revision, t.choice), nil
}

// pin completes p for t, and adds it. The records that say what it means are on disk when it returns.
func (s *Store) pin(t target, p space.Pin) error {
	p.Model = t.revision.Name
	p.Choice = t.choice
	if t.exact {
		p.Revision = t.revision.Revision
	}
	if err := s.space.AddPin(t.revision, t.files, p); err != nil {
		return err
	}
	return errors.Join(s.catalog.Flush(), s.revisions.Flush())
}

// Unpin releases a model's pins, or only that of the checkpoint or revision
// named. It needs no source, and is no error where there is no pin.
func (s *Store) Unpin(ctx context.Context, name string) (Model, error) {
	place, findErr := s.resolver.Known(ctx, name)
	removed, err := s.space.RemovePins(func(p space.Pin) bool {
		return isUsers(p) && (isNamed(p, name) || isPinOf(p, place))
	})
	if err == nil && !removed {
		err = cmp.Or(s.errPinnedByOther(place), findErr, s.errPinnedAround(name))
	}
	if err != nil {
		return Model{}, err
	}
	if place.Revision == nil {
		return Model{Name: name}, nil
	}
	return s.describeSelected(place.Revision), nil
}

// isUsers reports whether `stoke unpin` may release a pin.
func isUsers(p space.Pin) bool { return p.Volume == "" && p.Listed == "" && !p.Use }

// isNamed goes by the pin's text alone, so it serves for a model that is not known here.
func isNamed(p space.Pin, name string) bool {
	if p.Model == name || p.Path() == name {
		return true
	}
	return model.Inside(name, p.Model) && model.Inside(path.Join(p.Model, p.File), name)
}

// isPinOf reports whether a pin is for a revision, or for the file or folder of it that was named.
func isPinOf(p space.Pin, place revision.Place) bool {
	r, rel := place.Revision, place.Rel
	switch {
	case r == nil || p.Model != r.Name:
		return false
	case place.Exact && p.Revision != r.Revision:
		return false
	case rel == "" || p.File == rel:
		return true
	}
	pinned := r.Select(p.Choice).Checkpoint
	if _, isFile := r.Find(rel); isFile {
		return pinned.Has(rel) || len(r.Tree().Checkpoints) == 0
	}
	return anyInside(pinned.Weights, rel)
}

func anyInside(files []model.File, dir string) bool {
	return slices.ContainsFunc(files, func(f model.File) bool { return model.Inside(f.Path, dir) })
}

func (s *Store) errPinnedByOther(place revision.Place) error {
	if place.Revision == nil {
		return nil
	}
	for _, p := range s.space.PinsOfModel(place.Revision.Name) {
		if p.Listed != "" {
			return errListed(p)
		}
		if p.Use {
			return errUsed(p)
		}
	}
	return nil
}

// errPinnedAround explains a pin of a larger model that keeps some of what a name means, or is nil.
func (s *Store) errPinnedAround(name string) error {
	for _, r := range s.revisions.Around(name) {
		rel := strings.TrimPrefix(name, r.Name+"/")
		for _, p := range s.space.Activity(r).Pins {
			if isUsers(p) && anyInside(r.Select(p.Choice).Files, rel) {
				return refusal.New(refusal.Conflict, "%s has no pin of its own, and is kept by that of %s; run `stoke unpin %[2]s`", name, p.Path())
			}
		}
	}
	return nil
}
