package store

// `stoke use`: a plain name that means one revision, which is pinned.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/choice"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/origin"
)

// Expand gives a name with its revision in full.
func (s *Store) Expand(ctx context.Context, name string) (string, error) {
	return s.resolver.Expand(ctx, name)
}

// Use fetches a revision, and only then makes its plain name mean it. So a failure changes nothing.
func (s *Store) Use(ctx context.Context, name string) (Model, error) {
	place, err := s.find(ctx, name, withinTTL)
	if err != nil {
		return Model{}, err
	}
	r := place.Revision
	if !place.Exact {
		const fix = "`stoke ls --all` lists the revisions; or follow the source with --latest"
		return Model{}, refusal.New(refusal.Invalid, "%s names no revision; write it like MODEL@REVISION, where %s", name, fix)
	}
	if len(s.ChosenModels()) >= choice.Max && s.choices.now.Load().revisionOf(r.Name) == "" {
		const text = "%d models are held at a revision, which is the limit; release one with --latest"
		return Model{}, refusal.New(refusal.Conflict, text, choice.Max)
	}
	t, err := s.targetToUse(ctx, place)
	if err == nil && t.files != nil {
		err = s.fetchToUse(ctx, t)
	}
	if err == nil {
		err = s.changeChoices(func(st *standing) { st.Own[r.Name] = r.Revision }, false)
	}
	if err == nil && t.files == nil {
		err = s.pin(t, space.Pin{Use: true, Loose: true})
	}
	if err := errors.Join(err, s.dropStaleUsePins(r.Name)); err != nil {
		return Model{}, err
	}
	s.loads.ShowLatest(r)
	return s.describe(r, t.choice), nil
}

// targetToUse takes the checkpoint that is named, or else the one that the model has been used by. It has no files
// if that leaves several.
func (s *Store) targetToUse(ctx context.Context, place revision.Place) (target, error) {
	r := place.Revision
	file := place.Rel
	for _, other := range s.revisions.Family(r.Name).Revisions {
		used := other.Selected().File
		if _, hasIt := r.Find(used); file == "" && hasIt && (other == r || !other.History().Outdated) {
			file = used
		}
	}
	t, err := s.target(ctx, r.ExactPath(file), model.Choice{}, withinTTL)
	if refusal.Is(err, refusal.Ambiguous) {
		t.files = nil
		return t, nil
	}
	return t, err
}

func (s *Store) fetchToUse(ctx context.Context, t target) error {
	if err := s.pin(t, space.Pin{Use: true}); err != nil {
		return err
	}
	return s.pullWhole(ctx, t)
}

func explainLost(r *revision.Revision, err error) error {
	if errors.Is(err, origin.ErrChanged) {
		const text = "some of %s is gone: no peer has it, and its source keeps no old versions; upload it again"
		return refusal.New(refusal.NotFound, text, r.Key())
	}
	return err
}

func (s *Store) dropStaleUsePins(name string) error {
	_, err := s.space.RemovePins(func(p space.Pin) bool {
		return p.Use && (name == "" || p.Model == name) && p.Revision != s.choices.now.Load().revisionOf(p.Model)
	})
	return err
}

// UseLatest has a plain name follow its source again.
func (s *Store) UseLatest(ctx context.Context, name string) (Model, error) {
	if _, revision := model.CutRevision(name); revision != "" {
		return Model{}, refusal.New(refusal.Invalid, "--latest follows the source, and %s names a revision; give one of the two", name)
	}
	if s.choices.now.Load().revisionOf(name) != "" {
		err := s.changeChoices(func(st *standing) {
			delete(st.Own, name)
			if st.revisionOf(name) != "" {
				st.Own[name] = ""
			}
		}, false)
		if err := errors.Join(err, s.dropStaleUsePins(name)); err != nil {
			return Model{}, err
		}
	}
	place, err := s.find(ctx, name, forced)
	if err != nil {
		return Model{}, fmt.Errorf("%s follows its source, which does not give it: %w", name, err)
	}
	if place.Chosen {
		return Model{}, refusal.New(refusal.Conflict, "%s is a part of %s; run `stoke use %[2]s --latest`", name, place.Revision.Name)
	}
	s.loads.ShowLatest(place.Revision)
	return s.describeSelected(place.Revision), nil
}

// Honour finishes what a choice that is in force began: it finds the revision, and pins it. It fetches it only
// if the node has some of the model. It is safe to repeat.
func (s *Store) Honour(ctx context.Context, name string) (Named, error) {
	isHeld := slices.ContainsFunc(s.revisions.Family(name).Revisions, s.space.HoldsBytes)
	if err := s.dropStaleUsePins(name); err != nil {
		return Named{}, err
	}
	if src, _ := s.catalog.Locate(name); src == nil {
		return Named{}, nil // This node has no such source.
	}
	if s.choices.now.Load().revisionOf(name) == "" {
		return s.showSource(ctx, name, isHeld)
	}
	place, _, err := s.resolver.Chosen(ctx, name)
	if err != nil {
		return Named{}, err
	}
	s.loads.ShowLatest(place.Revision)
	t, err := s.targetToUse(ctx, revision.Place{Revision: place.Revision})
	if err != nil {
		return Named{}, err
	}
	defer func() { _ = s.dropStaleUsePins(name) }() // In case another was chosen meanwhile.
	if t.files != nil && isHeld {
		return namedOf(place), s.fetchToUse(ctx, t)
	}
	err = s.pin(t, space.Pin{Use: true, Loose: t.files == nil})
	if refusal.Is(err, refusal.NoSpace) { // The model may never come here.
		err = s.pin(t, space.Pin{Use: true, Loose: true})
	}
	return namedOf(place), err
}

// showSource has a node that holds a model look at its source, so that its reports name the latest revision.
func (s *Store) showSource(ctx context.Context, name string, isHeld bool) (Named, error) {
	if !isHeld {
		return Named{}, nil
	}
	place, err := s.resolver.FindWhole(ctx, name, catalog.ToTake, false)
	if err != nil {
		return Named{}, err
	}
	s.loads.ShowLatest(place.Revision)
	return namedOf(place), nil
}

func errUsed(p space.Pin) error {
	return refusal.New(refusal.Conflict, "%s is kept by `stoke use`; run `stoke use %s --latest` first", p.Path(), p.Model)
}

// ManifestForPeer gives that of a model's revision, or nil.
func (s *Store) ManifestForPeer(name, revision string) *catalog.Manifest {
	r := s.revisions.Get(name + "@" + revision)
	if r == nil || r.StartCache != nil || r.History().Fragment {
		return nil
	}
	return r.Manifest
}
