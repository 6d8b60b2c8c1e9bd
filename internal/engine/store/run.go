package store

// A load that is declared before its engine exists.

import (
	"context"
	"path"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/prefetch"
)

// A Named is what a name means, at one revision.
type Named struct {
	Model, Revision string
	File            string // The file or folder of the model that was named, if any.
	Exact           string // The path that always means it.
}

func namedOf(place revision.Place) Named {
	r := place.Revision
	return Named{r.Name, r.Revision, place.Rel, r.ExactPath(place.Rel)}
}

// Named finds a name, and asks no source about a revision that is known here.
func (s *Store) Named(ctx context.Context, name string) (Named, error) {
	place, err := s.resolver.Known(ctx, name)
	if err != nil {
		return Named{}, err
	}
	return namedOf(place), nil
}

// A Run is one engine's start. Until End, the plain name keeps its revision.
type Run struct {
	Named
	Outdated bool // Another start has kept the name from the source's latest revision.

	release  func() // Of the name.
	endStart func(isReady bool)
	isReady  bool
	s        *Store
	place    revision.Place
	began    time.Time
	blocked  int64 // The revision's total then.
}

// Run declares a load of what a name means in the mount now.
func (s *Store) Run(ctx context.Context, name string) (*Run, error) {
	place, err := s.find(ctx, name, withinTTL)
	if refusal.Is(err, refusal.NotFound) { // Its upload may have just ended.
		place, err = s.find(ctx, name, fresh)
	}
	if err != nil {
		return nil, err
	}
	run := &Run{s: s, began: time.Now(), release: func() {}}
	if latest := place.Revision; !place.Exact {
		place.Revision, run.release = s.loads.Declare(latest)
		run.Outdated = place.Revision != latest
	}
	run.Named = namedOf(place)
	run.place = place
	run.blocked = place.Revision.Traffic.Blocked.Load()
	run.endStart = s.starts.Declare(place.Revision, place.Revision.Select(model.Choice{File: place.Rel}).Checkpoint.Weights)
	return run, nil
}

// End says that the engine is ready, or has ended. Call it once.
func (run *Run) End() {
	run.endStart(run.isReady)
	run.release()
}

// Ready records how long the engine has taken.
func (run *Run) Ready(warm bool) {
	run.isReady = true
	r := run.place.Revision
	waited := time.Duration(r.Traffic.Blocked.Load() - run.blocked)
	r.NoteEngineTime(max(time.Since(run.began)-waited, time.Millisecond), warm)
}

// Preload starts to bring the checkpoint into the pages that its loader will read. It goes on after End.
func (run *Run) Preload() {
	s := run.s
	if !s.opts.Prefetch {
		return
	}
	s.background.Go(func() {
		ctx := s.background.Context()
		t, err := s.target(ctx, run.Exact, model.Choice{}, withinTTL)
		if err == nil {
			t.exact = run.place.Exact
			err = s.preload(ctx, t)
		}
		if err != nil && ctx.Err() == nil {
			s.log.Warn("could not fetch a model ahead of its engine; reads will fetch what they need", "model", run.Model, "cause", err)
		}
	})
}

// settleLimit ends a reading in that waits for memory, or for a loader that never comes.
const settleLimit = 5 * time.Minute

func (s *Store) preload(ctx context.Context, t target) error {
	r := t.revision
	weights := r.Select(t.choice).Checkpoint.Weights
	if len(weights) == 0 {
		return s.fetchAhead(ctx, t)
	}
	isOnDisk := s.allCached(r, t.files)
	if isOnDisk && s.readIn.PassesThrough() {
		ctx, use := s.space.Begin(ctx, r, space.Quiet)
		defer use.End()
		s.planner.WarmFrom(ctx, r.File(weights[0]))
		return nil
	}

	reader := s.readIn.Open(r.File(weights[0]), t.readersPath(weights[0]), false)
	defer reader.Close()
	reader.Loading(!s.readIn.PassesThrough())
	if !isOnDisk {
		if err := s.fetchAhead(ctx, t); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, settleLimit)
	defer cancel()
	reader.Settle(ctx)
	return nil
}

// fetchAhead fetches as for a load that is under way, and not as for a pull, which waits for other loads and goes to the disk alone.
func (s *Store) fetchAhead(ctx context.Context, t target) error {
	ctx, use := s.space.Begin(ctx, t.revision, space.Fetching)
	defer use.End()
	t.revision = use.Revision
	if err := s.planner.Promise(use, t.files, space.UntilEnd); err != nil {
		return err
	}
	t.revision.NoteNamed(t.choice)
	defer t.revision.Touch()
	return s.planner.Fetch(ctx, t.revision, t.files, prefetch.Rest)
}

// readersPath gives the name that a loader will open a file by. Each name has pages of its own.
func (t target) readersPath(f model.File) string {
	if t.exact {
		return t.revision.ExactPath(f.Path)
	}
	return path.Join(t.revision.Dir, f.Path)
}
