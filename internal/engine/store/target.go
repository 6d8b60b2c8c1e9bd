package store

// How a name that a user gave becomes a revision and a set of its files.

import (
	"context"
	"errors"
	"time"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/util/backoff"
)

// A target is what a pull or a pin is of.
type target struct {
	revision *revision.Revision
	choice   model.Choice
	files    []model.File
	exact    bool
	chosen   bool  // `stoke use` has set its revision.
	unread   error // Why an index or a header that it depends on could not be read.

	peersOnly bool
}

// A freshness says how new a target must be.
type freshness int

const (
	withinTTL freshness = iota
	fresh               // Ask the source, but let an overwrite under way settle.
	forced              // Take what it has now: an operator has often just uploaded.
)

// target finds what a name means. The choice's File is taken from the name. The target
// comes with an Ambiguous refusal too.
func (s *Store) target(ctx context.Context, name string, choice model.Choice, want freshness) (target, error) {
	name, err := s.Expand(ctx, name) // The lists of a config and of a pod come here as they were written.
	if err != nil {
		return target{}, err
	}
	place, err := s.find(ctx, name, want)
	if err != nil {
		return target{}, err
	}
	r := place.Revision
	choice.File = place.Rel
	if pattern := choice.Include.Unmatched(r.Files); pattern != "" {
		return target{}, refusal.New(refusal.NotFound, "no file of %s matches %q; --dry-run --all lists its files", r.Name, pattern)
	}
	t := target{revision: r, choice: choice, exact: place.Exact, chosen: place.Chosen}
	if r.NeedsAll(choice) {
		const fix = "name one of the models inside it, or take them all with --all"
		return t, refusal.New(refusal.Ambiguous, "%s only holds other models; %s", r.Name, fix)
	}
	t.unread = s.planner.ReadFacts(ctx, r, choice)
	t.choice = r.Settle(choice)
	if t.choice != choice {
		t.unread = s.planner.ReadFacts(ctx, r, t.choice)
	}
	selected := r.Select(t.choice)
	t.files = selected.Files
	return t, s.refuse(t, selected)
}

// find looks a name up. The catalog lets the last listing stand at a source's first failure,
// since a reader may be waiting. An operator can wait for a retry or two.
func (s *Store) find(ctx context.Context, name string, want freshness) (revision.Place, error) {
	const tries = 3
	began := time.Now()
	if want != withinTTL {
		s.catalog.Expire(name, want == forced)
	}
	if known, isKnown := s.revisions.Recorded(name); isKnown && want == forced && !known.Exact {
		s.catalog.Expire(known.Revision.Name, true) // Else a new part and old listings of the rest would make a revision.
	}
	for try := 1; ; try++ {
		place, err := s.resolver.FindWhole(ctx, name, catalog.ToTake, want == forced)
		if err != nil || want != forced || try == tries || !isStale(place.Revision, place.Exact || place.Chosen, began) {
			return place, err
		}
		if !backoff.Sleep(ctx, backoff.Source.Pause(try+2)) { // Longer than the catalog's own pause.
			return place, context.Cause(ctx)
		}
	}
}

// isStale reports whether a plain name's revision has not been shown by its source since a moment.
func isStale(r *revision.Revision, exact bool, since time.Time) bool {
	return !exact && r.History().Confirmed.Before(since)
}

// refuse says why a target cannot be taken, or is nil.
func (s *Store) refuse(t target, selected *revision.Selection) error {
	r := t.revision
	if !t.exact && !t.chosen && s.catalog.Unsettled(r.Manifest) && !s.describe(r, t.choice).Complete {
		const fix = "try again when the upload has ended"
		return refusal.New(refusal.Unsettled, "%s is being overwritten at the source, and its last revision is not cached; %s", r.Name, fix)
	}
	if len(t.files) == 0 && t.choice.IsFiltered() {
		return refusal.New(refusal.Invalid, "the patterns leave no file of %s; an --exclude beats an --include", r.Name)
	}
	err := selected.Err()
	if _, incomplete := errors.AsType[*model.IncompleteError](err); incomplete {
		return refusal.New(refusal.Incomplete, "%s is incomplete: %v", r.Name, err)
	}
	if err != nil {
		return refusal.New(refusal.Ambiguous, "%s is ambiguous: %v; or take them all with --all", r.Name, err)
	}
	return nil
}

// recentTarget is target within the metadata TTL, unless that finds it absent or incomplete.
func (s *Store) recentTarget(ctx context.Context, name string, choice model.Choice) (target, error) {
	t, err := s.target(ctx, name, choice, withinTTL)
	if refusal.Is(err, refusal.NotFound) || refusal.Is(err, refusal.Incomplete) { // Its upload may have just ended.
		return s.target(ctx, name, choice, fresh)
	}
	return t, err
}

// A Checkpoint is the files that a name means.
type Checkpoint struct {
	Model
	Dir     string
	Files   []model.File
	Weights []model.File // Those of Files that hold tensors, in load order.
}

// Checkpoint gives the files that a pull of the name would bring. It may fetch a shard index.
func (s *Store) Checkpoint(ctx context.Context, name string) (Checkpoint, error) {
	t, err := s.recentTarget(ctx, name, model.Choice{})
	if err != nil {
		return Checkpoint{}, err
	}
	return s.checkpointOf(t), nil
}

// Attachable gives the one checkpoint that an attach to the name loads. By then, the
// function of OnCondemned has been told of all that was found wrong.
func (s *Store) Attachable(ctx context.Context, name string) (Checkpoint, error) {
	defer s.checker.HandleEvents()
	t, err := s.recentTarget(ctx, name, model.Choice{Load: true})
	if err != nil {
		return Checkpoint{}, err
	}
	selected := t.revision.Select(t.choice)
	if selected.Ambiguous != nil {
		return Checkpoint{}, refusal.New(refusal.Ambiguous, "%s is ambiguous: %v", t.revision.Name, selected.Ambiguous)
	}
	if t.unread != nil && !s.allCached(t.revision, selected.Checkpoint.Weights) {
		return Checkpoint{}, t.unread
	}
	return s.checkpointOf(t), nil
}

func (s *Store) checkpointOf(t target) Checkpoint {
	r := t.revision
	return Checkpoint{s.describe(r, t.choice), r.Dir, t.files, r.Select(t.choice).Checkpoint.Weights}
}

// ModelOf gives the model that a name is part of, or the name itself if there is none.
func (s *Store) ModelOf(ctx context.Context, name string) string {
	if place, err := s.resolver.Find(ctx, name, catalog.ToReadAsNamed); err == nil {
		return place.Revision.Name
	}
	if place, ok := s.revisions.Recorded(name); ok {
		return place.Revision.Name
	}
	return name
}
