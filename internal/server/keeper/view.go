package keeper

// The daemon's one call of its keeper: for a view of a file of the mount. See fusefs.Mount.OpenView.

import (
	"context"
	"errors"
	"os"
)

var errNoViews = errors.New("no keeper that has views is connected")

// OpenView is fusefs.Mount.OpenView of the keeper's mount.
func (l *Link) OpenView(ctx context.Context, path, version string) (*os.File, error) {
	answers := make(chan *message, 1)
	l.mu.Lock()
	w, takesCalls := l.wire, l.calls != nil
	l.lastCall++
	call := l.lastCall
	if takesCalls {
		l.calls[call] = answers
	}
	l.mu.Unlock()
	if !takesCalls {
		return nil, errNoViews
	}
	defer l.abandon(call, answers)
	if err := w.send(&message{Op: opView, Call: call, Path: path, Version: version}); err != nil {
		_ = w.conn.CloseWrite() // Half a frame may have been sent.
		return nil, err
	}

	select {
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case answer := <-answers:
		if len(answer.files) != 1 {
			answer.closeFiles()
			return nil, errors.Join(answer.err(), errNoView)
		}
		return answer.files[0], nil
	}
}

var errNoView = errors.New("the keeper gave no view")

// abandon ends a call, and closes a view that came too late for it.
func (l *Link) abandon(call uint64, answers chan *message) {
	l.mu.Lock()
	delete(l.calls, call)
	l.mu.Unlock()
	if len(answers) > 0 {
		(<-answers).closeFiles()
	}
}

func (l *Link) deliver(answer *message) {
	l.mu.Lock()
	answers := l.calls[answer.Call]
	delete(l.calls, answer.Call)
	if answers != nil {
		answers <- answer // It has room for one.
	}
	l.mu.Unlock()
	if answers == nil {
		answer.closeFiles()
	}
}

func (l *Link) beginCalls() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.calls = map[uint64]chan *message{}
}

// endCalls fails those that the keeper has left unanswered.
func (l *Link) endCalls() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, answers := range l.calls {
		answers <- failure(errNoViews)
	}
	l.calls = nil
}

// answerView is the keeper's side of the call.
func (s *session) answerView(mount Mount, call uint64, path, version string) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		defer cancel()
		select {
		case <-s.gone:
		case <-ctx.Done():
		}
	}()
	view, err := mount.OpenView(ctx, path, version)
	answer := &message{files: []*os.File{view}}
	if err != nil {
		answer = failure(err)
	}
	answer.Op = opViewed
	answer.Call = call
	s.post(answer)
	answer.closeFiles()
}
