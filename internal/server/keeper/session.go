package keeper

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
)

var errGone = errors.New("the daemon has gone")

// A session is the keeper's end of one daemon's connection.
type session struct {
	*wire
	gone   chan struct{} // Closed when no more answers will come,
	closed chan struct{} // and this when its holds have ended too.
	late   atomic.Bool   // It has stopped answering, and may be hung.
	holds  sync.WaitGroup

	firstEpoch int // Set before it serves.

	mu      sync.Mutex // Guards the fields below.
	lastID  uint64
	waiting map[uint64]chan *message // Nil once it is gone.
}

func newSession(w *wire) *session {
	return &session{wire: w, gone: make(chan struct{}), closed: make(chan struct{}), waiting: map[uint64]chan *message{}}
}

// run hands out answers until the connection ends.
func (s *session) run(ready func(*message)) error {
	defer func() {
		s.mu.Lock()
		s.waiting = nil
		s.mu.Unlock()
		close(s.gone)
	}()
	for {
		m, err := s.receive()
		if err != nil {
			return err
		}
		if s.late.Store(false); m.Op == opReady {
			ready(m)
		}
		s.mu.Lock()
		if answer := s.waiting[m.ID]; answer != nil {
			delete(s.waiting, m.ID)
			answer <- m
		} else {
			m.closeFiles()
		}
		s.mu.Unlock()
	}
}

// post sends m. If it cannot, the session ends; the daemon learns of that only when
// the connection is closed.
func (s *session) post(m *message) {
	if s.send(m) != nil {
		_ = s.conn.CloseRead()
	}
}

// call gives the daemon's answer, whose ID must be ended if it names a file or a hold.
func (s *session) call(ctx context.Context, m message) (*message, error) {
	answer := make(chan *message, 1)
	s.mu.Lock()
	if s.waiting == nil {
		s.mu.Unlock()
		return nil, errGone
	}
	s.lastID++
	m.ID, s.waiting[s.lastID] = s.lastID, answer
	s.mu.Unlock()
	s.post(&m)

	var err error
	select {
	case got := <-answer:
		return got, got.err()
	case <-s.gone:
		err = errGone
	case <-ctx.Done():
		err = context.Cause(ctx)
		s.end(m.ID)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.waiting, m.ID); len(answer) > 0 {
		(<-answer).closeFiles()
	}
	return nil, err
}

func (s *session) end(id uint64) { s.post(&message{Op: opEnd, Of: id}) }

// hold counts one more hold, unless it is too late for the next daemon to wait for it.
func (s *session) hold() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting != nil {
		s.holds.Add(1)
	}
	return s.waiting != nil
}
