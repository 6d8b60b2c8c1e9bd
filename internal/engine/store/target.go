package store

// How a name that a user gave becomes a revision and a set of its files.

import (
	"context"
	"errors"
	"fmt"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
)

// A target is what a pull or a pin is of.
type target struct {
	e      *entry
	choice model.Choice
	files  []model.File
	exact  bool
	unread error // Why an index or a header that it depends on could not be read.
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
	if want != withinTTL {
		s.catalog.Expire(name, want == forced)
	}
	e, rel, exact, err := s.findWhole(ctx, name, catalog.ToTake, want)
	if err != nil {
		return target{}, err
	}
	choice.File = rel
	if pattern := choice.Include.Unmatched(e.Files); pattern != "" {
		return target{}, &Refusal{NotFound, fmt.Sprintf("no file of %s matches %q; --dry-run --all lists its files", e.Name, pattern)}
	}
	t := target{e: e, choice: choice, exact: exact}
	if s.needsAll(e, choice) {
		return t, &Refusal{Ambiguous, e.Name + " only holds other models; name one of the models inside it, or take them all with --all"}
	}
	t.unread = s.readFacts(ctx, e, choice)
	if settled := s.settle(e, choice); settled != choice {
		t.choice = settled
		t.unread = s.readFacts(ctx, e, settled)
	}

	s.mu.Lock()
	selected := e.selection(t.choice)
	s.mu.Unlock()
	t.files = selected.Files
	if !exact && s.catalog.Unsettled(e.Manifest) && !s.describe(e, t.choice).Complete {
		return t, &Refusal{Unsettled, e.Name + " is being overwritten at the source, and its last revision is not cached; try again when the upload has ended"}
	}
	if len(t.files) == 0 && choice.IsFiltered() {
		return t, &Refusal{Invalid, "the patterns leave no file of " + e.Name + "; an --exclude beats an --include"}
	}
	return t, refusalOf(e, selected.Err())
}

func refusalOf(e *entry, err error) error {
	if _, incomplete := errors.AsType[*model.IncompleteError](err); incomplete {
		return &Refusal{Incomplete, fmt.Sprintf("%s is incomplete: %v", e.Name, err)}
	}
	if err != nil {
		return &Refusal{Ambiguous, fmt.Sprintf("%s is ambiguous: %v; or take them all with --all", e.Name, err)}
	}
	return nil
}

// findWhole is find with all of the tree. While some of its folders cannot be listed, a
// checkpoint in the others can still be attached or mounted. It can be pulled only if it
// is named in a folder with no marker, whose subfolders are none of its business.
func (s *Store) findWhole(ctx context.Context, name string, purpose catalog.Purpose, want freshness) (e *entry, rel string, exact bool, err error) {
	e, rel, exact, err = s.find(ctx, name, purpose)
	if !errors.Is(err, catalog.ErrTreeUnlisted) {
		return e, rel, exact, err
	}
	_, _, _, _ = s.find(ctx, name, catalog.ToReadAsNamed) // It records what can be listed, if nothing better is known.
	e, rel, exact, ok := s.recorded(name)
	if !ok {
		return nil, "", false, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	tree := e.arranged()
	_, named := tree.Containing(rel)
	if len(tree.Checkpoints) == 0 || want == forced && (tree.IsMarked() || !named) {
		return nil, "", false, err
	}
	return e, rel, exact, nil
}

// needsAll reports whether a choice is the bare name of a folder of other models. A
// Hub's repo with one checkpoint is that model, wherever in the repo it lies.
func (s *Store) needsAll(e *entry, c model.Choice) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.File != "" || c.All || c.Include != "" || !e.arranged().IsCollection() {
		return false
	}
	return e.Commit() == "" || e.selection(c).Ambiguous != nil
}

// settle gives the choice of the checkpoint last used, where a bare name could mean
// several. To load one into memory, only a pull or a pin counts as a use: what a
// replica gets must not depend on what others have read.
func (s *Store) settle(e *entry, c model.Choice) model.Choice {
	s.mu.Lock()
	defer s.mu.Unlock()
	bare := e.selection(c)
	if c.File != "" || c.All || c.Include != "" || bare.Ambiguous == nil {
		return c
	}
	var last model.Choice
	if !c.Load && bare.Err() != nil {
		last = e.selected()
	} else if c.Load && e.Named != nil {
		last = *e.Named
	}
	if last.File != "" && e.selection(last).alternative {
		c.File = last.File
	}
	return c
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

// Attachable gives the one checkpoint that an attach to the name loads.
func (s *Store) Attachable(ctx context.Context, name string) (Checkpoint, error) {
	defer s.handleEvents()
	t, err := s.recentTarget(ctx, name, model.Choice{Load: true})
	if err != nil {
		return Checkpoint{}, err
	}
	s.mu.Lock()
	selected := t.e.selection(t.choice)
	s.mu.Unlock()
	if selected.Ambiguous != nil {
		return Checkpoint{}, &Refusal{Ambiguous, fmt.Sprintf("%s is ambiguous: %v", t.e.Name, selected.Ambiguous)}
	}
	if t.unread != nil && !s.allCached(t.e, selected.Checkpoint.Weights) {
		return Checkpoint{}, t.unread
	}
	return s.checkpointOf(t), nil
}

// recentTarget is target within the metadata TTL, unless that finds it absent or incomplete.
func (s *Store) recentTarget(ctx context.Context, name string, choice model.Choice) (target, error) {
	t, err := s.target(ctx, name, choice, withinTTL)
	if isRefusal(err, NotFound) || isRefusal(err, Incomplete) { // Its upload may have just ended.
		return s.target(ctx, name, choice, fresh)
	}
	return t, err
}

func (s *Store) checkpointOf(t target) Checkpoint {
	s.mu.Lock()
	defer s.mu.Unlock()
	selected := t.e.selection(t.choice)
	return Checkpoint{s.describeLocked(t.e, t.choice), t.e.Dir, t.files, selected.Checkpoint.Weights}
}
