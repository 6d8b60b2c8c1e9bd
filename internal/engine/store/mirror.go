package store

import (
	"context"
	"fmt"
	"slices"
	"time"

	"stoke.dev/stoke/internal/engine/model"
)

func errListed(p pin) error {
	return &Refusal{Conflict, fmt.Sprintf("%s is kept by the daemon's `models` list; take it out, and send SIGHUP", p.Listed)}
}

// Mirror keeps these models pinned and whole, looking for a new revision at each interval.
// It replaces the last list, even that of an earlier daemon. Other pins are left alone.
func (s *Store) Mirror(names []string, interval time.Duration) error {
	s.mu.Lock()
	for name, stop := range s.mirrors {
		if !slices.Contains(names, name) {
			stop()
			delete(s.mirrors, name)
		}
	}
	for _, name := range names {
		if s.mirrors[name] == nil {
			var ctx context.Context
			ctx, s.mirrors[name] = context.WithCancel(s.ctx)
			s.background(func() { s.mirror(ctx, name, interval) })
		}
	}
	s.mu.Unlock()
	return s.dropPins(s.unlisted)
}

// unlisted is called with s.mu held.
func (s *Store) unlisted(p pin) bool { return p.Listed != "" && s.mirrors[p.Listed] == nil }

func (s *Store) mirror(ctx context.Context, name string, interval time.Duration) {
	defer func() { _ = s.dropPins(s.unlisted) }() // In case it was pinned just as it left the list.
	for last, pause := "", time.Second; ; {
		err, wait := s.mirrorOnce(ctx, name), interval
		if err == nil {
			last, pause = "", time.Second
		} else if wait, pause = pause, min(2*pause, interval); err.Error() != last && ctx.Err() == nil {
			last = err.Error()
			s.log.Warn("cannot mirror a listed model; trying again", "model", name, "cause", err)
		}
		if !sleep(ctx, wait) {
			return
		}
	}
}

func (s *Store) mirrorOnce(ctx context.Context, name string) error {
	t, err := s.target(ctx, name, model.Choice{}, withinTTL)
	if err != nil {
		return err
	}
	s.mu.Lock()
	pinned := slices.ContainsFunc(s.pinsOf(t.e), func(p pin) bool { return p.Listed == name && p.Choice == t.choice })
	s.mu.Unlock()
	if !pinned {
		err = s.pin(t, pin{Listed: name})
	}
	if err != nil || s.describe(t.e, t.choice).Complete {
		return err
	}
	if err = s.pullWhole(ctx, t); err == nil {
		s.log.Info("mirrored a listed model", "model", name, "revision", t.e.Revision)
	}
	return err
}
