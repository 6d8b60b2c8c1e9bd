package store

import (
	"context"
	"errors"

	"stoke.dev/stoke/internal/engine/revision"
)

var errDropped = errors.New("the model's pages were dropped")

// DropPages removes a checkpoint from the page cache, the mount's included, so that the
// benchmark can time the disk. It refuses a model that is open.
func (s *Store) DropPages(ctx context.Context, name string) (Model, error) {
	place, err := s.resolver.Known(ctx, name)
	if err != nil {
		return Model{}, err
	}
	r := place.Revision
	err = whenIdle(func() error {
		if s.space.Activity(r).OpenFiles > 0 || s.space.StopQuietWork(r, errDropped) {
			return errInUse(r.Name)
		}
		return nil
	})
	for _, f := range r.Select(r.ChoiceFor(place.Rel)).Files {
		if err == nil {
			err = s.dropPagesOf(ctx, r.File(f))
		}
	}
	return s.describeSelected(r), err
}

func (s *Store) dropPagesOf(ctx context.Context, f revision.File) error {
	if s.cache.Info(f.ID).DiskBytes == 0 {
		return nil
	}
	h, err := s.objects.Open(f)
	if err != nil {
		return err
	}
	defer h.Close()
	if err := h.Blob().DropPages(); err != nil {
		return err
	}
	s.readIn.Drop(ctx, f)
	return nil
}
