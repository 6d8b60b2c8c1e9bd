package store

// Which of a revision's files a choice means, and which choice is the model's own.

import (
	"context"
	"io"
	"slices"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/weights"
)

const (
	maxSelections = 512 // Remembered for one entry.
	largeTree     = 500 // In files.
	factsAtOnce   = 8
	maxRefBytes   = 256
)

// A selection is the answer to a choice, without the files that it leaves out.
type selection struct {
	model.Selection
	digest       string
	alternative  bool // Its checkpoint is the model's weights, in some format or precision.
	lacksWeights bool // The folder has weights, but none that the choice could mean.
}

// arranged and the other methods of an entry in this file are called with s.mu held.
func (e *entry) arranged() *model.Tree {
	if e.tree == nil {
		e.tree = model.Arrange(e.Files, e.Facts)
	}
	return e.tree
}

func (e *entry) selection(c model.Choice) *selection {
	if known := e.selections[c]; known != nil {
		return known
	}
	if len(e.selections) >= maxSelections {
		clear(e.selections)
	}
	picked := &selection{}
	// A large tree may hold thousands of small checkpoints, such as a data set's. To
	// judge every file at the read of each would cost far more than the read.
	own, isCheckpoint := e.arranged().Containing(c.File)
	if c.Load && isCheckpoint && len(e.Files) > largeTree && !e.arranged().IsAlternative(own) {
		picked.Selection = model.Selection{Checkpoint: own, Files: slices.Concat(own.Weights, own.Indexes), Missing: own.Missing()}
	} else {
		picked.Selection = e.selectIn(e.arranged(), c)
	}
	picked.Omitted = nil
	picked.digest = picked.Digest(func(f model.File) string { return string(e.ids[f.Path]) })
	picked.alternative = e.arranged().IsAlternative(picked.Checkpoint)
	picked.lacksWeights = picked.Ambiguous != nil && !slices.ContainsFunc(picked.Files, model.IsWeights)
	e.selections[c] = picked
	return picked
}

// selectIn is Select of e's tree. A file at the top of a source is a whole model, whatever
// it is named like. It needs no lock.
func (e *entry) selectIn(tree *model.Tree, c model.Choice) model.Selection {
	if e.Dir == e.Name {
		return tree.Select(c)
	}
	c.File = e.Files[0].Path
	selected := tree.Select(c)
	selected.Missing, selected.Ambiguous = nil, nil
	return selected
}

// selected gives the choice that `ls` and the hints go by: the one last used, if that
// is the model's weights.
func (e *entry) selected() model.Choice {
	if e.Choice.File != "" && !e.selection(e.Choice).alternative {
		return model.Choice{Load: e.Choice.Load}
	}
	return e.Choice
}

// choiceFor gives the choice that describes a file or folder of the model, or the model itself.
func (e *entry) choiceFor(rel string) model.Choice {
	selected := e.selected()
	if rel == "" || e.selection(selected).Checkpoint.Has(rel) {
		return selected
	}
	return model.Choice{File: rel}
}

// noteRead selects the checkpoint that has a file which is being loaded. s.mu is held.
func (s *Store) noteRead(e *entry, file string) {
	now := e.selected()
	if e.selection(now).Checkpoint.Has(file) && (now.Load || e.Named != nil) {
		return
	}
	read := model.Choice{File: file, Load: true}
	if _, isCheckpoint := e.arranged().Containing(file); isCheckpoint && e.selection(read).alternative {
		e.Choice = read
		s.save(e)
	}
}

// noteNamed selects what has been pulled or pinned, if that is the model's weights. s.mu is held.
func (s *Store) noteNamed(e *entry, c model.Choice) {
	picked := e.selection(c)
	switch {
	case c.IsFiltered() && picked.alternative && !slices.ContainsFunc(picked.Checkpoint.Weights, picked.lacks):
		c = model.Choice{File: e.arranged().FileOf(picked.Checkpoint), Load: true}
	case c.IsFiltered() || c.File != "" && !picked.alternative:
		s.save(e)
		return
	}
	e.Choice = c
	e.Named = &c
	s.save(e)
}

func (picked *selection) lacks(f model.File) bool { return !slices.Contains(picked.Files, f) }

// learn changes a copy of the facts, since the old ones may be being saved. s.mu is held.
func (s *Store) learn(e *entry, change func(model.Facts)) {
	facts := e.Facts.Clone()
	change(facts)
	e.Facts = facts
	e.tree = nil
	clear(e.selections)
	s.reservePins(e.Name)
	s.save(e)
}

// readFacts reads the indexes and headers that the answer to a choice depends on.
func (s *Store) readFacts(ctx context.Context, e *entry, c model.Choice) error {
	for e.Dir == e.Name {
		s.mu.Lock()
		tree := e.arranged()
		s.mu.Unlock()
		unread := tree.Unread(c)
		if len(unread) == 0 {
			return nil
		}
		var group errgroup.Group
		group.SetLimit(factsAtOnce)
		for _, f := range unread {
			group.Go(func() error { return s.readFact(ctx, e, f) })
		}
		if err := group.Wait(); err != nil {
			return err
		}
	}
	return nil
}

// readFact learns from a shard index, a GGUF header or a ref, unless that is known.
// It fails only if the bytes cannot be had. A bad file leaves it to the names.
func (s *Store) readFact(ctx context.Context, e *entry, f model.File) error {
	s.mu.Lock()
	if e.Facts.Knows(f.Path) {
		s.mu.Unlock()
		return nil
	}
	o, err := s.acquire(e, f)
	s.mu.Unlock()
	if err != nil {
		return err
	}
	defer s.release(o)

	var record func(model.Facts)
	fetchErr, err := s.scan(ctx, o, func(in *scanner) (err error) {
		record, err = parseFact(in, f)
		return err
	})
	if fetchErr != nil {
		return fetchErr
	}
	if err != nil && model.IsIndex(f.Path) {
		s.log.Warn("a shard index is bad; shards are grouped by their names", "file", e.pathOf(f), "cause", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.learn(e, record)
	return nil
}

// parseFact gives the change to the facts that f makes, even with an error.
func parseFact(in io.Reader, f model.File) (func(model.Facts), error) {
	switch {
	case model.IsIndex(f.Path):
		shards, err := weights.ParseIndex(in)
		return func(facts model.Facts) { facts.Indexes[f.Path] = shards }, err
	case model.IsWeights(f):
		header, err := weights.Parse(weights.GGUF, in, f.Size)
		return func(facts model.Facts) { facts.Unsplit[f.Path] = err == nil && header.Parts == 1 }, err
	}
	text, err := io.ReadAll(io.LimitReader(in, maxRefBytes))
	return func(facts model.Facts) { facts.Refs[f.Path] = string(text) }, err
}
