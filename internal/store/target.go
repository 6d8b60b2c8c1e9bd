package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/internal/catalog"
	"stoke.dev/stoke/internal/model"
	"stoke.dev/stoke/internal/origin"
)

// How a name that a user gave becomes a revision and a checkpoint.

// find resolves a name that a user gave, at the source. rel is the part of it
// inside the model, and exact says that it named a revision.
func (s *Store) find(ctx context.Context, name string) (e *entry, rel string, exact bool, err error) {
	e, rel, exact, err = s.resolve(ctx, name)
	switch _, explained := errors.AsType[*origin.Error](err); {
	case errors.Is(err, fs.ErrNotExist) && !explained:
		return nil, "", false, &Refusal{NotFound, fmt.Sprintf("the source has no model %q; a model is named by its path under the mount, and a revision by 40 hex digits after an @", name)}
	case err != nil:
		return nil, "", false, err
	case len(e.Files) == 0:
		return nil, "", false, &Refusal{Invalid, fmt.Sprintf("%s holds no files of its own; name one of the models inside it", name)}
	}
	if _, isFile := model.Find(e.Files, rel); rel != "" && !isFile && len(children(e.Files, rel)) == 0 {
		return nil, "", false, &Refusal{NotFound, fmt.Sprintf("the model %s has no file %q; list its folder to see what it has", e.Name, rel)}
	}
	if e.Dir != e.Name {
		rel = ""
	}
	return e, rel, exact, nil
}

// recorded is find for a model that is known here, whatever the source says now.
func (s *Store) recorded(name string) (e *entry, rel string, exact, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for root := name; root != ""; root = model.Parent(root) {
		if e = cmp.Or(s.entries[root], s.current[root]); e != nil && len(e.Files) > 0 {
			rel = strings.TrimPrefix(name[len(root):], "/")
			if _, isFile := model.Find(e.Files, rel); rel == "" || isFile {
				return e, rel, root != e.Name, true
			}
		}
	}
	return nil, "", false, false
}

// known prefers the record, so that what has left the source can still be
// unpinned, verified and evicted.
func (s *Store) known(ctx context.Context, name string) (e *entry, rel string, exact bool, err error) {
	if e, rel, exact, ok := s.recorded(name); ok {
		return e, rel, exact, nil
	}
	return s.find(ctx, name)
}

// choiceFor picks the checkpoint named by a file or folder in the model, else the
// one last selected.
func (e *entry) choiceFor(rel string) choice {
	for _, c := range e.arranged().Checkpoints {
		if rel != "" && (c.Has(rel) || strings.HasPrefix(c.Weights[0].Path, rel+"/")) {
			return choice{File: c.Weights[0].Path}
		}
	}
	return e.Choice
}

// A target is what a pull or a pin is of.
type target struct {
	e      *entry
	choice choice
	files  []model.File
	exact  bool
}

// A freshness says how new a target must be.
type freshness int

const (
	withinTTL freshness = iota
	fresh               // Ask the source, but let an overwrite under way settle.
	forced              // Take what it has now: an operator has often just uploaded.
)

func (s *Store) target(ctx context.Context, name string, all bool, want freshness) (target, error) {
	if want != withinTTL {
		s.catalog.Expire(name, want == forced)
	}
	e, rel, exact, err := s.find(ctx, name)
	if err != nil {
		return target{}, err
	} else if want == forced && !exact {
		s.showLatest(e)
	}
	pick := func() (target, model.Checkpoint, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		c := choice{File: e.choiceFor(rel).File}
		if all {
			c = choice{All: true}
		}
		checkpoint, err := e.checkpoint(c)
		files := e.selection(c)
		if named, ok := model.Find(e.Files, rel); ok && !slices.Contains(files, named) {
			files = append(slices.Clone(files), named)
		}
		return target{e, c, files, exact}, checkpoint, err
	}
	// Names give a first answer. The indexes of that format may give a better one.
	_, guess, ambiguous := pick()
	s.readIndexes(ctx, e, func(index model.File) bool {
		return guess.Has(index.Path) || (ambiguous != nil || len(guess.Indexes) == 0) && strings.Contains(index.Path, "."+cmp.Or(guess.Format, "safetensors")+".index")
	})
	t, _, err := pick()
	if !exact && s.catalog.Unsettled(e.Manifest) && !s.describe(e, t.choice).Complete {
		return t, &Refusal{Unsettled, e.Name + " is being overwritten at the source, and its last revision is not cached; try again when the upload has ended"}
	} else if err != nil {
		return t, &Refusal{Ambiguous, fmt.Sprintf("%s is ambiguous: %v; or take them all with --all", e.Name, err)}
	}
	return t, nil
}

// ModelOf gives the model that a name is part of, or the name itself if there is none.
func (s *Store) ModelOf(ctx context.Context, name string) string {
	if e, _, _, err := s.find(ctx, name); err == nil {
		return e.Name
	} else if e, _, _, ok := s.recorded(name); ok {
		return e.Name
	}
	return name
}

// A Snapshot is all the files of one revision.
type Snapshot struct {
	*catalog.Manifest
	ids map[string]cache.ID
}

// Snapshot gives the model of exactly this name, within the metadata TTL.
func (s *Store) Snapshot(ctx context.Context, name string) (Snapshot, error) {
	e, rel, _, err := s.find(ctx, name)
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

// A Checkpoint is the files that a pull of some name would bring.
type Checkpoint struct {
	Model
	Dir     string
	Files   []model.File
	Weights []model.File // Those of Files that hold tensors, in load order.
}

// Checkpoint gives the files of the named checkpoint. It may fetch a shard index.
func (s *Store) Checkpoint(ctx context.Context, name string) (Checkpoint, error) {
	t, err := s.target(ctx, name, false, withinTTL)
	if refusal, ok := errors.AsType[*Refusal](err); ok && refusal.Kind == NotFound { // It may have just been uploaded.
		t, err = s.target(ctx, name, false, fresh)
	}
	if err != nil {
		return Checkpoint{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	checkpoint, _ := t.e.checkpoint(t.choice) // target has refused an ambiguous one.
	return Checkpoint{s.describeLocked(t.e, t.choice), t.e.Dir, t.files, checkpoint.Weights}, nil
}
