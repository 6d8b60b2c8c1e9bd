package store

// The daemon's `models` list.

import (
	"context"
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/space"
	"stoke.dev/stoke/internal/util/backoff"
)

// mirrors has the way to stop the work on each listed name.
type mirrors struct {
	mu    sync.Mutex
	stops map[string]context.CancelFunc
}

func (m *mirrors) isUnlisted(p space.Pin) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return p.Listed != "" && m.stops[p.Listed] == nil
}

// replace stops the work on the names that have left the list, and gives a context for each that is new.
func (m *mirrors) replace(parent context.Context, names []string) (added map[string]context.Context) {
	m.mu.Lock()
	defer m.mu.Unlock()
	added = map[string]context.Context{}
	next := map[string]context.CancelFunc{}
	for _, name := range names {
		if m.stops[name] != nil {
			next[name] = m.stops[name]
		} else if next[name] == nil {
			added[name], next[name] = context.WithCancel(parent)
		}
	}
	for name, stop := range m.stops {
		if next[name] == nil {
			stop()
		}
	}
	m.stops = next
	return added
}

func errListed(p space.Pin) error {
	return refusal.New(refusal.Conflict, "%s is kept by the daemon's `models` list; take it out, and send SIGHUP", p.Listed)
}

// Mirror keeps these models pinned and whole, looking for a new revision at each interval.
// It replaces the last list, even that of an earlier daemon. Other pins are left alone.
func (s *Store) Mirror(names []string, interval time.Duration) error {
	for name, ctx := range s.mirrors.replace(s.background.Context(), names) {
		s.background.Go(func() { s.mirror(ctx, name, interval) })
	}
	return s.unpinUnlisted()
}

func (s *Store) unpinUnlisted() error {
	_, err := s.space.RemovePins(s.mirrors.isUnlisted)
	return err
}

func (s *Store) mirror(ctx context.Context, name string, interval time.Duration) {
	defer func() { _ = s.unpinUnlisted() }() // In case it was pinned just as it left the list.
	retries := backoff.Policy{First: time.Second, Most: interval}
	failures := 0
	logged := ""
	for {
		err := s.mirrorOnce(ctx, name)
		pause := interval
		if err == nil {
			failures = 0
			logged = ""
		} else {
			failures++
			pause = retries.Pause(failures)
		}
		if err != nil && err.Error() != logged && ctx.Err() == nil {
			logged = err.Error()
			s.log.Warn("cannot mirror a listed model; trying again", "model", name, "cause", err)
		}
		if !backoff.Sleep(ctx, pause) {
			return
		}
	}
}

func (s *Store) mirrorOnce(ctx context.Context, name string) error {
	t, err := s.target(ctx, name, model.Choice{}, withinTTL)
	if err != nil {
		return err
	}
	isOwn := func(p space.Pin) bool { return p.Listed == name && p.Choice == t.choice }
	if !slices.ContainsFunc(s.space.Activity(t.revision).Pins, isOwn) {
		if err := s.pin(t, space.Pin{Listed: name}); err != nil {
			return err
		}
	}
	if m := s.describe(t.revision, t.choice); m.Complete && !m.unwritten {
		return nil
	}
	if err := s.pullWhole(ctx, t); err != nil {
		return err
	}
	s.log.Info("mirrored a listed model", "model", name, "revision", t.revision.Revision)
	return nil
}
