package file

// A system call on a share that hangs cannot be interrupted. So each is made on a thread
// of its own, which the caller leaves behind when its context ends.

import "context"

// The most threads of one source that can be in system calls, and so be stuck. Listings
// have their own, since a share's data servers can hang while its metadata server answers.
const (
	readThreads = 128
	listThreads = 64
)

// threads bounds the goroutines that make system calls.
type threads chan struct{}

// start runs work once a thread is free, unless ctx ends first.
func (t threads) start(ctx context.Context, work func()) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	select {
	case t <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	go func() {
		defer func() { <-t }()
		work()
	}()
	return nil
}

// call gives what work gives, unless ctx ends first. Then discard is called with the value
// whenever it comes, on work's thread.
func call[T any](ctx context.Context, t threads, work func() (T, error), discard func(T)) (T, error) {
	type result struct {
		value T
		err   error
	}
	var none T
	done := make(chan result)
	err := t.start(ctx, func() {
		value, err := work()
		select {
		case done <- result{value, err}:
		case <-ctx.Done():
			discard(value)
		}
	})
	if err != nil {
		return none, err
	}
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}
