package store

import (
	"context"
	"slices"

	"stoke.dev/stoke/internal/engine/model"
)

// HoldVolume binds a volume to a model's revision, keeps that from eviction until
// ReleaseVolume, across restarts too, and starts to fetch it. It returns the
// revision's path. A volume that is already bound keeps its revision.
func (s *Store) HoldVolume(ctx context.Context, volume, name string) (string, error) {
	s.mu.Lock()
	i := slices.IndexFunc(s.pins, func(p pin) bool { return p.Volume == volume })
	var p pin
	if i >= 0 {
		p = s.pins[i]
	}
	s.mu.Unlock()
	if i >= 0 {
		if e, _, _, _ := s.recorded(name); e == nil || e.Name != p.Model && !model.Inside(name, p.Model) {
			return "", &Refusal{Conflict, "the volume already shows " + p.Model}
		}
		return p.path(), nil
	}

	// A model that has no one checkpoint, or does not fit, can still be read.
	readable := func(err error) bool { return isRefusal(err, Ambiguous) || isRefusal(err, NoSpace) }
	t, err := s.target(ctx, name, model.Choice{}, fresh)
	if t.exact = true; err == nil {
		err = s.pin(t, pin{Volume: volume})
	}
	if readable(err) {
		s.log.Warn("a volume's model is not prefetched, and is kept only while it is open", "volume", volume, "cause", err)
		err = s.pin(t, pin{Volume: volume, Loose: true})
	} else if err == nil && s.prefetch {
		s.Prefetch(revisionPath(t.e.Manifest, t.choice.File))
	}
	if err != nil {
		return "", err
	}
	return entryKey(t.e.Manifest), nil
}

// ReleaseVolume ends a volume's hold, if it has one.
func (s *Store) ReleaseVolume(volume string) error {
	return s.dropPins(func(p pin) bool { return p.Volume == volume })
}
