package integrity

import (
	"context"
	"sync"

	"stoke.dev/stoke/cache"
)

// turns lets one check of a blob run at a time.
type turns struct {
	mu    sync.Mutex
	taken map[cache.ID]chan struct{} // Closed when the turn ends.
}

// try takes a blob's turn, or gives the channel that is closed when it is free again.
func (t *turns) try(id cache.ID) (busy <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if ended := t.taken[id]; ended != nil {
		return ended
	}
	if t.taken == nil {
		t.taken = map[cache.ID]chan struct{}{}
	}
	t.taken[id] = make(chan struct{})
	return nil
}

func (t *turns) take(ctx context.Context, id cache.ID) error {
	for {
		busy := t.try(id)
		if busy == nil {
			return nil
		}
		select {
		case <-busy:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (t *turns) end(id cache.ID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	close(t.taken[id])
	delete(t.taken, id)
}
