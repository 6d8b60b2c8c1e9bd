package store

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/prefetch"
)

// A Pull is a model on its way into the cache.
type Pull struct {
	s      *Store
	target target
	done   chan struct{}
	err    error
}

// A Plan is what a pull takes, and what it leaves out.
type Plan struct {
	Model
	Files   []model.File
	Weights []model.File // Those of Files that hold its checkpoint's tensors, in load order.
	Omitted []model.Omission
	Stale   bool   // The source did not answer, so this is the last revision that it showed.
	Exact   string // The path that always means what was named.

	// FromPeers may be set. A slow peer is then never raced by the source.
	FromPeers bool

	target target
}

// Plan finds what a pull of a name would bring now. The choice's File is taken from
// the name. It refuses a pull that cannot fit, and fetches only indexes and headers.
func (s *Store) Plan(ctx context.Context, name string, choice model.Choice, pinned bool) (Plan, error) {
	began := time.Now()
	t, err := s.target(ctx, name, choice, forced)
	if err != nil || t.unread != nil {
		return Plan{}, cmp.Or(err, t.unread)
	}
	r := t.revision
	stale := isStale(r, t.exact || t.chosen, began)
	if limit := s.catalog.RateLimit(r.Dir); stale && limit != nil {
		return Plan{}, limit
	}
	if err := s.space.Fits(r, t.files, pinned); err != nil {
		return Plan{}, err
	}
	checkpoint := s.checkpointOf(t)
	return Plan{
		Model: checkpoint.Model, Files: t.files, Weights: checkpoint.Weights, Omitted: r.Omitted(t.choice), Stale: stale,
		Exact: r.ExactPath(t.choice.File), target: t,
	}, nil
}

// Pull starts to mirror what was planned, until ctx ends. A pull that cannot fit is
// refused before anything is evicted.
func (s *Store) Pull(ctx context.Context, plan Plan, pinned bool) (*Pull, error) {
	if !plan.target.exact {
		s.loads.ShowLatest(plan.target.revision)
	}
	plan.target.peersOnly = plan.FromPeers
	return s.pull(ctx, plan.target, pinned)
}

func (s *Store) pull(ctx context.Context, t target, pinned bool) (*Pull, error) {
	ctx, use := s.space.Begin(ctx, t.revision, space.Fetching)
	t.revision = use.Revision
	err := s.planner.Promise(use, t.files, space.UntilEnd)
	if err == nil && pinned {
		err = s.pin(t, space.Pin{})
	}
	if err != nil {
		use.End()
		return nil, err
	}
	t.revision.Touch()
	t.revision.NoteNamed(t.choice)

	p := &Pull{s: s, target: t, done: make(chan struct{})}
	started := s.background.Go(func() {
		defer close(p.done)
		defer use.End()
		if t.peersOnly {
			t.revision.PeersOnly.Add(1)
			defer t.revision.PeersOnly.Add(-1)
		}
		p.err = s.fetchToDisk(ctx, t)
		if t.exact || t.chosen {
			p.err = explainLost(t.revision, p.err)
		}
		s.checker.HandleEvents() // So that its result counts no copy of what it has found wrong.
	})
	if !started {
		use.End()
		return nil, prefetch.ErrClosed
	}
	return p, nil
}

// fetchToDisk goes round again if a disk is set aside meanwhile, since files that had arrived go with it.
func (s *Store) fetchToDisk(ctx context.Context, t target) error {
	for {
		before := s.disksSetAside()
		if err := s.planner.Fetch(ctx, t.revision, t.files, prefetch.Mirror); err != nil {
			return err
		}
		err := cmp.Or(s.flush(), s.checkStillWhole(t))
		if s.disksSetAside() == before {
			return err
		}
	}
}

func (s *Store) disksSetAside() (count int) {
	for _, disk := range s.cache.Disks() {
		if disk.SetAside != "" {
			count++
		}
	}
	return count
}

// checkStillWhole finds a file whose sync has failed, in the pull's own commit or an earlier one.
func (s *Store) checkStillWhole(t target) error {
	for _, f := range t.files {
		if f.Size > 0 && !s.cache.Info(t.revision.ID(f)).Complete {
			const fix = "check the disk under --cache-dir or --cache-disk, and pull again"
			return fmt.Errorf("%s was fetched, and did not reach the disk whole; %s", f.Path, fix)
		}
	}
	return nil
}

// PausedUntil gives the end of a delay that the source has stated, and that holds up
// a listing or a fetch for the name. It has passed if there is none.
func (s *Store) PausedUntil(name string) time.Time {
	listing := s.catalog.PausedUntil(name)
	fetch := s.objects.PausedUntil(func(r *revision.Revision) bool {
		return model.Inside(name, r.Name) || strings.HasPrefix(name, r.Name+"@")
	})
	if fetch.After(listing) {
		return fetch
	}
	return listing
}

// Done is closed when the model is on disk for good, or the pull has failed.
func (p *Pull) Done() <-chan struct{} { return p.done }

// Err says why the pull failed. Call it after Done is closed.
func (p *Pull) Err() error { return p.err }

// Progress describes the model now.
func (p *Pull) Progress() Model { return p.s.describe(p.target.revision, p.target.choice) }

// pullWhole returns once t is on disk.
func (s *Store) pullWhole(ctx context.Context, t target) error {
	p, err := s.pull(ctx, t, false)
	if err != nil {
		return err
	}
	<-p.done
	return p.err
}

// Prefetch starts to pull a model, and does not wait. Failures are logged.
func (s *Store) Prefetch(name string) {
	s.background.Go(func() {
		ctx := s.background.Context()
		t, err := s.target(ctx, name, model.Choice{}, fresh)
		if err == nil {
			err = s.pullWhole(ctx, t)
		}
		if err != nil && ctx.Err() == nil {
			s.log.Warn("could not prefetch a model; reads will fetch what they need", "model", name, "cause", err)
		}
	})
}
