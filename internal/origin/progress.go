package origin

import "context"

type progressKey struct{}

// WithProgress has note called whenever a listing under the context gets on without
// yielding, as one does that must have all of its pages first.
func WithProgress(ctx context.Context, note func()) context.Context {
	return context.WithValue(ctx, progressKey{}, note)
}

// Progress says that a part of a listing has arrived.
func Progress(ctx context.Context) {
	if note, ok := ctx.Value(progressKey{}).(func()); ok {
		note()
	}
}
