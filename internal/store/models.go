package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/internal/model"
	"stoke.dev/stoke/prefetch"
)

// A Model is the state of one checkpoint of one revision on this node.
type Model struct {
	Name, Revision string
	Checkpoint     string // Empty for the whole folder.
	TotalBytes     int64
	CachedBytes    int64
	Complete       bool
	Pinned         bool
	Outdated       bool // A newer revision has been seen.
	Volumes        int
	Confirmed      time.Time
	OpenFiles      int
	Fetching       bool
	LastUsed       time.Time
}

func (s *Store) describe(e *entry, c choice) Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.describeLocked(e, c)
}

func (s *Store) describeSelected(e *entry) Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.describeLocked(e, e.Choice)
}

func (s *Store) describeLocked(e *entry, c choice) Model {
	checkpoint, _ := e.checkpoint(c)
	m := Model{
		Name: e.Name, Revision: e.Revision, Checkpoint: checkpoint.Name, Outdated: e.Outdated,
		OpenFiles: e.opens, LastUsed: e.LastUsed, Confirmed: e.Confirmed,
	}
	for _, p := range s.pinsOf(e) {
		if m.Pinned = true; p.Volume != "" {
			m.Volumes++
		}
	}
	for _, f := range e.selection(c) {
		m.TotalBytes += f.Size
		m.CachedBytes += s.cache.Info(e.ids[f.Path]).CachedBytes
	}
	m.Complete = m.CachedBytes == m.TotalBytes
	for l := range e.loads {
		m.Fetching = m.Fetching || l.files != nil && !m.Complete
	}
	return m
}

// Models describes what is cached or pinned, by name. An outdated revision
// shows only if it is pinned.
func (s *Store) Models() []Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	var list []Model
	for _, e := range s.entries {
		if m := s.describeLocked(e, e.Choice); m.Pinned || !e.Outdated && (m.Fetching || s.holdsBytes(e)) {
			list = append(list, m)
		}
	}
	for _, p := range s.pins {
		if s.pinnedEntry(p) == nil {
			list = append(list, Model{Name: p.Model, Revision: p.Revision, Pinned: true})
		}
	}
	slices.SortFunc(list, func(a, b Model) int { return cmp.Or(cmp.Compare(a.Name, b.Name), b.LastUsed.Compare(a.LastUsed)) })
	return list
}

// Known describes every revision that has been seen here lately, cached or not.
func (s *Store) Known() []Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	var list []Model
	for _, key := range slices.Sorted(maps.Keys(s.entries)) {
		if e := s.entries[key]; len(e.Files) > 0 {
			list = append(list, s.describeLocked(e, e.Choice))
		}
	}
	return list
}

// Describe gives one model, cached or not, or the cached ones under a folder.
func (s *Store) Describe(ctx context.Context, name string) ([]Model, error) {
	below := slices.DeleteFunc(s.Models(), func(m Model) bool { return name != "" && !strings.HasPrefix(m.Name, name+"/") })
	e, rel, _, err := s.find(ctx, name)
	if refusal, ok := errors.AsType[*Refusal](err); ok && refusal.Kind == NotFound && name != "" { // It may have just been uploaded.
		s.catalog.Expire(name)
		e, rel, _, err = s.find(ctx, name)
	}
	if err != nil {
		if e, rel, _, _ = s.recorded(name); e == nil {
			if refusal, ok := errors.AsType[*Refusal](err); len(below) > 0 || name == "" || ok && refusal.Kind == Invalid {
				return below, nil
			}
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return append([]Model{s.describeLocked(e, e.choiceFor(rel))}, below...), nil
}

// find resolves a name that a user gave, at the source. rel is the part of it
// inside the model, and exact says that it named a revision.
func (s *Store) find(ctx context.Context, name string) (e *entry, rel string, exact bool, err error) {
	e, rel, live, err := s.resolve(ctx, name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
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
	return e, rel, live == nil, nil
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

// target asks the source afresh, since an operator has often just uploaded.
func (s *Store) target(ctx context.Context, name string, all bool) (target, error) {
	s.catalog.Expire(name)
	return s.lastTarget(ctx, name, all)
}

// lastTarget is target within the metadata TTL.
func (s *Store) lastTarget(ctx context.Context, name string, all bool) (target, error) {
	e, rel, exact, err := s.find(ctx, name)
	if err != nil {
		return target{}, err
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
	if err != nil {
		return t, &Refusal{Ambiguous, fmt.Sprintf("%s is ambiguous: %v; or take them all with --all", e.Name, err)}
	}
	return t, nil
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
	t, err := s.lastTarget(ctx, name, false)
	if refusal, ok := errors.AsType[*Refusal](err); ok && refusal.Kind == NotFound { // It may have just been uploaded.
		t, err = s.target(ctx, name, false)
	}
	if err != nil {
		return Checkpoint{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	checkpoint, _ := t.e.checkpoint(t.choice) // target has refused an ambiguous one.
	return Checkpoint{s.describeLocked(t.e, t.choice), t.e.Dir, t.files, checkpoint.Weights}, nil
}

// A Pull is a model on its way into the cache.
type Pull struct {
	s    *Store
	t    target
	done chan struct{}
	err  error
}

// Pull starts to mirror the named checkpoint, or with all its whole folder, until
// ctx ends. A pull that cannot fit is refused before anything is evicted.
func (s *Store) Pull(ctx context.Context, name string, all, pinned bool) (*Pull, error) {
	t, err := s.target(ctx, name, all)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	t.e = s.adopt(t.e)
	ctx, l, end := s.begin(ctx, t.e)
	s.mu.Unlock()
	if err = s.promise(t.e, l, t.files); err == nil && pinned {
		err = s.pin(t, pin{})
	}
	if err != nil {
		end()
		return nil, err
	}
	p := &Pull{s: s, t: t, done: make(chan struct{})}
	s.mu.Lock()
	t.e.Choice, t.e.LastUsed = t.choice, time.Now()
	s.save(t.e)
	started := s.background(func() {
		defer close(p.done)
		defer end()
		if p.err = s.fetch(ctx, t.e, t.files, prefetch.Mirror); p.err == nil {
			p.err = s.flush()
		}
	})
	s.mu.Unlock()
	if !started {
		end()
		return nil, prefetch.ErrClosed
	}
	return p, nil
}

// Done is closed when the model is on disk for good, or the pull has failed.
func (p *Pull) Done() <-chan struct{} { return p.done }

// Err says why the pull failed. Call it after Done is closed.
func (p *Pull) Err() error { return p.err }

// Progress describes the model now.
func (p *Pull) Progress() Model { return p.s.describe(p.t.e, p.t.choice) }
