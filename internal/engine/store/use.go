package store

// `stoke use`: a plain name that means one revision, which is pinned.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/choice"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/util/backoff"
)

// awaitNameEvery is how often a choice looks whether a load has ended. Most end by time alone, which is no event.
const awaitNameEvery = 50 * time.Millisecond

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
		return Model{}, errNoRevision(name, r)
	}
	if len(s.ChosenModels()) >= choice.Max && s.choices.now.Load().revisionOf(r.Name) == "" {
		const text = "%d models are held at a revision, which is the limit; release one with --latest"
		return Model{}, refusal.New(refusal.Conflict, text, choice.Max)
	}
	targets, err := s.targetsToUse(ctx, place)
	if refusal.Is(err, refusal.Ambiguous) {
		const text = "%s has several checkpoints, and this node has used none; name one, like %[1]s/FILE, or first pull them with --all"
		return Model{}, refusal.New(refusal.Ambiguous, text, r.Key())
	}
	if err == nil {
		err = s.fetchToUse(ctx, targets)
	}
	if err == nil {
		err = s.changeChoices(func(st *standing) { st.Own[r.Name] = r.Revision }, false)
	}
	if err == nil {
		err = s.fetchToUse(ctx, targets) // Another `stoke use` may have dropped its pins meanwhile, as stale.
	}
	if err := errors.Join(err, s.dropStaleUsePins(r.Name)); err != nil {
		return Model{}, err
	}
	return s.describe(r, targets[0].choice), s.awaitName(ctx, r)
}

func errNoRevision(name string, found *revision.Revision) error {
	if _, commit := model.CutRevision(found.Name); commit != "" {
		const text = "%s is a model of its own, since this node never saw that commit under the plain name; load it by that whole name"
		return refusal.New(refusal.Invalid, text, found.Name)
	}
	const fix = "`stoke ls --all` lists the revisions; or follow the source with --latest"
	return refusal.New(refusal.Invalid, "%s names no revision; write it like MODEL@REVISION, where %s", name, fix)
}

// awaitName returns once no load keeps the plain name at a revision that is not the current one. A replica that
// began sooner would join that load. Unlike a pull, it cuts no load short: one may have read only its config so far.
func (s *Store) awaitName(ctx context.Context, r *revision.Revision) error {
	for {
		held, _ := s.loads.Held(r.Name)
		if other := held.Revision; other == nil || other.Name != r.Name || other == s.revisions.Current(r.Name) {
			return nil
		}
		if !backoff.Sleep(ctx, awaitNameEvery) {
			return context.Cause(ctx)
		}
	}
}

// targetsToUse gives the checkpoint that is named, or else the one that the model has been used by; and then
// the others that are whole here. The first comes with an Ambiguous refusal too.
func (s *Store) targetsToUse(ctx context.Context, place revision.Place) ([]target, error) {
	r := place.Revision
	used := model.Choice{File: place.Rel}
	if place.Rel == "" {
		used = s.lastUsedChoice(r)
	}
	first, err := s.target(ctx, r.ExactPath(used.File), model.Choice{All: used.All}, withinTTL)
	if err != nil && !refusal.Is(err, refusal.Ambiguous) {
		return nil, err
	}
	var targets []target
	if err == nil {
		targets = append(targets, first)
	}
	tree := r.Tree()
	for _, c := range tree.Checkpoints {
		file := tree.FileOf(c)
		hasIt := func(t target) bool {
			return slices.ContainsFunc(t.files, func(f model.File) bool { return f.Path == file })
		}
		if len(targets) == maxHeld || file == "" || !s.allCached(r, c.Weights) || slices.ContainsFunc(targets, hasIt) {
			continue
		}
		t, err := s.target(ctx, r.ExactPath(file), model.Choice{Load: true}, withinTTL)
		if err == nil && s.allCached(r, t.files) {
			targets = append(targets, t)
		}
	}
	if len(targets) == 0 {
		return []target{first}, err
	}
	return targets, nil
}

// lastUsedChoice goes by r, or else by the model's latest other revision that has bytes here.
func (s *Store) lastUsedChoice(r *revision.Revision) model.Choice {
	if own := r.Selected(); own.File != "" || own.All {
		return own
	}
	others := slices.DeleteFunc(slices.Clone(s.revisions.Family(r.Name).Revisions), func(other *revision.Revision) bool {
		return other == r || !s.space.HoldsBytes(other)
	})
	if len(others) == 0 {
		return model.Choice{}
	}
	latest := slices.MaxFunc(others, func(a, b *revision.Revision) int { return a.History().Confirmed.Compare(b.History().Confirmed) })
	if used := latest.Selected(); r.Has(used.File) {
		return used
	}
	return model.Choice{}
}

// pinToUse pins the first target last, since the last pin selects a revision's checkpoint.
func (s *Store) pinToUse(targets []target) error {
	for _, t := range slices.Backward(targets) {
		if err := s.pin(t, space.Pin{Use: true}); err != nil {
			return err
		}
	}
	return nil
}

// fetchToUse has only the first target to fetch.
func (s *Store) fetchToUse(ctx context.Context, targets []target) error {
	if err := s.pinToUse(targets); err != nil {
		return err
	}
	return s.pullWhole(ctx, targets[0])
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
	if refused, ok := errors.AsType[*refusal.Error](err); ok { // A caller is told only a refusal's own text.
		return Model{}, refusal.New(refused.Kind, "%s follows its source, which does not give it: %v", name, err)
	}
	if err != nil {
		return Model{}, fmt.Errorf("%s follows its source, which does not give it: %w", name, err)
	}
	if place.Chosen {
		return Model{}, refusal.New(refusal.Conflict, "%s is a part of %s; run `stoke use %[2]s --latest`", name, place.Revision.Name)
	}
	return s.describeSelected(place.Revision), s.awaitName(ctx, place.Revision)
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
	defer func() { _ = s.dropStaleUsePins(name) }() // In case another was chosen meanwhile.
	if err := s.keepChosen(ctx, place.Revision, isHeld); err != nil {
		return namedOf(place), err
	}
	return namedOf(place), s.awaitName(ctx, place.Revision)
}

func (s *Store) keepChosen(ctx context.Context, r *revision.Revision, toFetch bool) error {
	targets, err := s.targetsToUse(ctx, revision.Place{Revision: r})
	switch {
	case refusal.Is(err, refusal.Ambiguous): // No checkpoint has been used here, so only the name is kept.
		return s.pin(targets[0], space.Pin{Use: true, Loose: true})
	case err != nil:
		return err
	case toFetch:
		return s.fetchToUse(ctx, targets)
	}
	err = s.pinToUse(targets)
	if refusal.Is(err, refusal.NoSpace) { // The model may never come here.
		return s.pin(targets[0], space.Pin{Use: true, Loose: true})
	}
	return err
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
	return namedOf(place), s.awaitName(ctx, place.Revision)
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
