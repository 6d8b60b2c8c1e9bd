package planner

import (
	"cmp"
	"context"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/object"
	"stoke.dev/stoke/internal/engine/revision"
	"stoke.dev/stoke/internal/engine/weights"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/prefetch"
)

// filesAtOnce bounds a fetch's descriptors.
const filesAtOnce = 64

const maxRefetches = 2

// Fetch brings files whole, in order, and for a pull checks them too. One that the source
// refuses for good does not stop the others.
func (p *Planner) Fetch(ctx context.Context, r *revision.Revision, files []model.File, class prefetch.Class) error {
	group, ctx := errgroup.WithContext(ctx)
	slots := make(chan struct{}, filesAtOnce)
	refused := make([]error, len(files))
	for i, f := range files {
		slots <- struct{}{}
		if ctx.Err() != nil {
			break
		}
		finish := p.beginFetch(r.File(f), class) // Here, since the queue goes in the order asked.
		group.Go(func() error {
			defer func() { <-slots }()
			err := finish(ctx)
			if origin.IsPermanent(err) {
				refused[i] = err
				return nil
			}
			return err
		})
	}
	stopped := context.Cause(ctx)
	return cmp.Or(group.Wait(), stopped, cmp.Or(refused...))
}

// beginFetch asks for a file. The result waits for it, and must be called.
func (p *Planner) beginFetch(f revision.File, class prefetch.Class) (finish func(context.Context) error) {
	h, err := p.Objects.Open(f)
	if err != nil {
		return func(context.Context) error { return err }
	}
	if class == prefetch.Rest && weights.FormatOf(f.Path) != "" {
		h.Want(0, 1, prefetch.Ahead) // Loaders read every header before any tensor.
	}
	whole := h.Want(0, f.Size, class)
	return func(ctx context.Context) error {
		defer h.Close()
		if err := awaitInFile(ctx, h, whole, class); err != nil {
			return err
		}
		if class == prefetch.Mirror && f.Size > 0 {
			return p.Checker.CheckIfPossible(ctx, h) // While the next files arrive.
		}
		return nil
	}
}

// awaitInFile returns once all of a file that has been asked for is written. It asks again for
// blocks that were lent to the mount's pages, and lost there.
func awaitInFile(ctx context.Context, h *object.Handle, whole *object.Want, class prefetch.Class) error {
	for refetches := 0; ; refetches++ {
		if err := whole.Wait(ctx); err != nil {
			return err
		}
		if err := h.Blob().Flush(ctx); err != nil {
			return err
		}
		if h.Info().Complete || h.File.Revision.History().Windowed || refetches == maxRefetches {
			return nil
		}
		whole = h.Want(0, h.File.Size, class)
	}
}
