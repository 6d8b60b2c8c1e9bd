package store

import (
	"cmp"
	"context"
	"strings"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/prefetch"
)

// A Pull is a model on its way into the cache.
type Pull struct {
	s    *Store
	t    target
	done chan struct{}
	err  error
}

// A Plan is what a pull takes, and what it leaves out.
type Plan struct {
	Model
	Files   []model.File
	Weights []model.File // Those of Files that hold its checkpoint's tensors, in load order.
	Omitted []model.Omission
	Stale   bool // The source did not answer, so this is the last revision that it showed.

	target target
}

// Plan finds what a pull of a name would bring now. The choice's File is taken from
// the name. It refuses a pull that cannot fit, and fetches only indexes and headers.
func (s *Store) Plan(ctx context.Context, name string, choice model.Choice, pinned bool) (Plan, error) {
	began := time.Now()
	t, err := s.target(ctx, name, choice, forced)
	if err = cmp.Or(err, t.unread); err != nil {
		return Plan{}, err
	}
	s.mu.Lock()
	stale := !t.exact && t.e.Confirmed.Before(began)
	s.mu.Unlock()
	if limit := s.catalog.RateLimit(t.e.Dir); stale && limit != nil {
		return Plan{}, limit
	}
	s.room.Lock()
	err = s.fits(t.e, t.files, pinned)
	s.room.Unlock()
	if err != nil {
		return Plan{}, err
	}
	s.mu.Lock()
	described, tree := s.describeLocked(t.e, t.choice), t.e.arranged()
	s.mu.Unlock()
	selected := t.e.selectIn(tree, t.choice)
	return Plan{Model: described, Files: t.files, Weights: selected.Checkpoint.Weights, Omitted: selected.Omitted, Stale: stale, target: t}, nil
}

// Pull starts to mirror what was planned, until ctx ends. A pull that cannot fit is
// refused before anything is evicted.
func (s *Store) Pull(ctx context.Context, plan Plan, pinned bool) (*Pull, error) {
	if !plan.target.exact {
		s.showLatest(plan.target.e)
	}
	return s.pull(ctx, plan.target, pinned)
}

func (s *Store) pull(ctx context.Context, t target, pinned bool) (_ *Pull, err error) {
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
	t.e.LastUsed = time.Now()
	s.noteNamed(t.e, t.choice)
	started := s.background(func() {
		defer close(p.done)
		defer end()
		if p.err = s.fetch(ctx, t.e, t.files, prefetch.Mirror); p.err == nil {
			p.err = s.flush()
		}
		s.handleEvents() // So that its result counts no copy of what it has found wrong.
	})
	s.mu.Unlock()
	if !started {
		end()
		return nil, prefetch.ErrClosed
	}
	return p, nil
}

// PausedUntil gives the end of a delay that the source has stated, and that holds up
// a listing or a fetch for the name. It has passed if there is none.
func (s *Store) PausedUntil(name string) time.Time {
	until := s.catalog.PausedUntil(name)
	var jobs []*prefetch.Job
	s.mu.Lock()
	for _, o := range s.objects {
		if e := o.use().e; model.Inside(name, e.Name) || strings.HasPrefix(name, e.Name+"@") {
			jobs = append(jobs, o.job)
		}
	}
	s.mu.Unlock()
	for _, job := range jobs {
		if paused := job.PausedUntil(); paused.After(until) {
			until = paused
		}
	}
	return until
}

// Done is closed when the model is on disk for good, or the pull has failed.
func (p *Pull) Done() <-chan struct{} { return p.done }

// Err says why the pull failed. Call it after Done is closed.
func (p *Pull) Err() error { return p.err }

// Progress describes the model now.
func (p *Pull) Progress() Model { return p.s.describe(p.t.e, p.t.choice) }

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
	s.mu.Lock()
	defer s.mu.Unlock()
	s.background(func() {
		t, err := s.target(s.ctx, name, model.Choice{}, fresh)
		if err == nil {
			err = s.pullWhole(s.ctx, t)
		}
		if err != nil && s.ctx.Err() == nil {
			s.log.Warn("could not prefetch a model; reads will fetch what they need", "model", name, "cause", err)
		}
	})
}
