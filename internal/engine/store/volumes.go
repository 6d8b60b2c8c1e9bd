package store

import (
	"context"
	"slices"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/refusal"
	"stoke.dev/stoke/internal/engine/space"
)

// HoldVolume binds a volume to a model's revision, keeps that from eviction until
// ReleaseVolume, across restarts too, and starts to fetch it. It returns the
// revision's path. A volume that is already bound keeps its revision.
func (s *Store) HoldVolume(ctx context.Context, volume, name string) (string, error) {
	pins := s.space.Pins()
	if i := slices.IndexFunc(pins, func(p space.Pin) bool { return p.Volume == volume }); i >= 0 {
		return s.boundPath(pins[i], name)
	}

	t, err := s.target(ctx, name, model.Choice{}, fresh)
	t.exact = true
	if err == nil {
		err = s.pin(t, space.Pin{Volume: volume})
	}
	switch {
	case refusal.Is(err, refusal.Ambiguous), refusal.Is(err, refusal.NoSpace): // It can still be read.
		s.log.Warn("a volume's model is not prefetched, and is kept only while it is open", "volume", volume, "cause", err)
		err = s.pin(t, space.Pin{Volume: volume, Loose: true})
	case err == nil && s.opts.Prefetch:
		s.Prefetch(t.revision.ExactPath(t.choice.File))
	}
	if err != nil {
		return "", err
	}
	return t.revision.Key(), nil
}

// boundPath gives what a volume shows already, unless that is another model than the name's.
func (s *Store) boundPath(p space.Pin, name string) (string, error) {
	place, isKnown := s.revisions.Recorded(name)
	if isKnown && (place.Revision.Name == p.Model || model.Inside(name, p.Model)) {
		return p.Path(), nil
	}
	return "", refusal.New(refusal.Conflict, "the volume already shows %s", p.Model)
}

// ReleaseVolume ends a volume's hold, if it has one.
func (s *Store) ReleaseVolume(volume string) error {
	_, err := s.space.RemovePins(func(p space.Pin) bool { return p.Volume == volume })
	return err
}
