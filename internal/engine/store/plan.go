package store

import (
	"cmp"
	"context"
	"path"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/weights"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

const (
	filesAtOnce = 64          // Bounds a load's descriptors.
	replanAfter = time.Second // After a failed load, so that reads cannot start a storm of them.
)

// A task is background work for an entry, which keeps it from eviction.
type task struct {
	cancel context.CancelCauseFunc
	warms  bool         // It reads the disk, not the source.
	files  []model.File // Nil until it has been given room.
}

// begin registers a task. s.mu is held, and the caller must call the result.
func (s *Store) begin(ctx context.Context, e *entry) (context.Context, *task, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(s.ctx, func() { cancel(prefetch.ErrClosed) })
	l := &task{cancel: cancel}
	e.tasks[l] = true
	return ctx, l, func() {
		stop()
		cancel(nil)
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(e.tasks, l)
		s.Notify()
		s.settleIfIdle(e)
	}
}

// beginQuietly registers work on e's cached bytes, which an eviction may end.
func (s *Store) beginQuietly(e *entry) (context.Context, func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ctx, l, end := s.begin(s.ctx, e)
	l.warms = true
	return ctx, end
}

// evidence is why a file is thought to be loading.
type evidence struct {
	whole      bool   // Its checkpoint is, not just the file.
	index      string // Only if it is a shard of this index.
	selectOnly bool   // Take note of the checkpoint, and fetch nothing.
}

// plan starts the rest of what f belongs to, once while e is busy. s.mu is held.
func (s *Store) plan(e *entry, f model.File, why evidence) {
	e.loadSeen = e.loadSeen || e.cold && e.isLoadOf(f)
	if e.planned[f.Path] || s.ctx.Err() != nil {
		return
	}
	if why.selectOnly {
		s.noteRead(e, f.Path)
		return
	}
	e.planned[f.Path] = true
	ctx, l, end := s.begin(s.ctx, e)
	s.background(func() {
		defer end()
		files := s.restOf(ctx, e, f, why)
		if files != nil && why.whole && e.Dir != e.Name && s.prefetch {
			s.planSiblings(ctx, e.Name)
		}
		if !s.admit(e, l, files) || !s.prefetch {
			return
		}
		if err := s.fetch(ctx, e, files, prefetch.Rest); err != nil && ctx.Err() == nil {
			s.log.Warn("prefetch stopped; reads still fetch what they need", "model", e.Name, "cause", err)
			if !origin.IsPermanent(err) {
				time.AfterFunc(replanAfter, func() {
					s.mu.Lock()
					defer s.mu.Unlock()
					clear(e.planned)
				})
			}
		}
	})
}

// restOf gives the files to fetch with f, itself first, or nil for none.
func (s *Store) restOf(ctx context.Context, e *entry, f model.File, why evidence) []model.File {
	if !why.whole || !model.IsWeights(f) {
		return []model.File{f}
	}
	// Read only indexes that are f's by name, or that the loader has read: the
	// other formats' are not ours to fetch.
	for _, index := range e.Files {
		if !model.IsIndex(index.Path) {
			continue
		}
		if model.SameSet(index.Path, f.Path) || index.Path == why.index || s.cache.Info(e.ids[index.Path]).CachedBytes > 0 {
			_ = s.readFact(ctx, e, index) // The names say what belongs together, and the fetch that follows reports the failure.
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	checkpoint, ok := e.arranged().Containing(f.Path)
	if why.index != "" && !checkpoint.Has(why.index) {
		delete(e.planned, f.Path)
		return nil
	}
	files := []model.File{f}
	if !ok {
		return files
	}
	s.noteRead(e, f.Path)
	for _, other := range e.selection(model.Choice{File: f.Path, Load: true}).Files {
		if other != f && !e.planned[other.Path] {
			files = append(files, other)
		}
		e.planned[other.Path] = true
	}
	return files
}

// planSiblings serves a source whose root is itself a checkpoint's folder. Each
// file there is a model of its own, yet its shards load together.
func (s *Store) planSiblings(ctx context.Context, p string) {
	dir := model.Parent(p)
	l, err := s.catalog.List(ctx, dir)
	if err != nil {
		return
	}
	for _, other := range l.Entries {
		name := path.Join(dir, other.Name)
		if other.Dir || name == p || !model.IsWeights(model.File{Path: name, Size: other.Size}) || !model.SameSet(name, p) {
			continue
		}
		if e, _, _, err := s.resolve(ctx, name, catalog.ToRead); err == nil {
			s.mu.Lock()
			s.plan(s.adopt(e), e.Files[0], evidence{})
			s.mu.Unlock()
		}
	}
}

// admit reports whether there is something to fetch, and room for it. Without room
// it has the model read through a sliding window.
func (s *Store) admit(e *entry, l *task, files []model.File) bool {
	if !slices.ContainsFunc(files, func(f model.File) bool { return !s.cache.Info(e.ids[f.Path]).Sealable }) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.reserveFor(e, files) // It has its room already, and keeps it while it is open.
		return false
	}
	err := s.promise(e, l, files)
	if err == nil {
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !e.Windowed {
		s.log.Warn("reading through a sliding window, so the next start will be cold too", "cause", err)
	}
	s.setWindowed(e, true)
	return false
}

func (s *Store) setWindowed(e *entry, on bool) {
	if e.Windowed == on {
		return
	}
	e.Windowed = on
	s.save(e)
	for _, id := range e.ids {
		if o := s.objects[id]; o != nil {
			o.blob.SetWindow(on)
		}
	}
}

// fetch brings files whole, in order, and for a pull checks them too. One that the source refuses for good does
// not stop the others.
func (s *Store) fetch(ctx context.Context, e *entry, files []model.File, class prefetch.Class) error {
	group, ctx := errgroup.WithContext(ctx)
	slots := make(chan struct{}, filesAtOnce)
	refused := make([]error, len(files))
	for i, f := range files {
		if slots <- struct{}{}; ctx.Err() != nil {
			break
		}
		s.mu.Lock()
		o, err := s.acquire(e, f)
		s.mu.Unlock()
		if err != nil {
			group.Go(func() error { <-slots; return err })
			continue
		}
		var header *prefetch.Want
		if class == prefetch.Rest && weights.FormatOf(f.Path) != "" {
			header = o.job.Want(0, 1, prefetch.Ahead) // Loaders read every header before any tensor.
		}
		want := o.job.Want(0, f.Size, class) // Here, since the queue goes in the order asked.
		group.Go(func() error {
			defer func() { s.release(o); <-slots }()
			if header != nil {
				defer header.Drop() // No want may outlive its object.
			}
			err := s.wait(ctx, o, want)
			if err == nil && class == prefetch.Mirror && f.Size > 0 { // While the next files arrive.
				err = s.vetIfPossible(ctx, o, use{e, f})
			}
			if origin.IsPermanent(err) {
				refused[i], err = err, nil
			}
			return err
		})
	}
	stopped := context.Cause(ctx)
	return cmp.Or(group.Wait(), stopped, cmp.Or(refused...))
}

// wait waits for a want of o's, and drops it if ctx ends first.
func (s *Store) wait(ctx context.Context, o *object, want *prefetch.Want) error {
	defer want.Drop()
	select {
	case <-want.Done():
		if err := want.Err(); err != nil {
			return o.failed(err)
		}
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
