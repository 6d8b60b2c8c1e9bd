package keeper

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

var (
	errGone = errors.New("the daemon has gone")
	errHung = errors.New("no answer from the daemon")
)

// A session is the keeper's end of one daemon's connection.
//
// A call may rightly wait for long, on a slow source. So while one waits, the session
// probes the daemon with a call that needs no source. A daemon that leaves a probe
// unanswered for the keeper's patience is hung, and all calls fail until it speaks again.
type session struct {
	*wire
	patience time.Duration
	gone     chan struct{} // Closed when no more answers will come.
	closed   chan struct{} // Closed when its holds have ended too.
	late     atomic.Bool   // Since its last message, the daemon has kept cached bytes waiting.
	holds    sync.WaitGroup

	// These are set before it serves.
	firstEpoch int
	memory     []byte // The daemon's, mapped for reading.

	mu      sync.Mutex // Guards the fields below.
	lastID  uint64
	waiting map[uint64]chan *message // Nil once it is gone.
	probed  time.Time                // When the unanswered probe was sent, or zero.
}

func newSession(w *wire, patience time.Duration) *session {
	return &session{
		wire: w, patience: patience,
		gone: make(chan struct{}), closed: make(chan struct{}), waiting: map[uint64]chan *message{},
	}
}

// run hands out answers until the connection ends, and gives other messages to obey.
func (s *session) run(obey func(*message) error) error {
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
		s.late.Store(false)
		if err := obey(m); err != nil {
			m.closeFiles()
			return err
		}

		s.mu.Lock()
		s.probed = time.Time{}
		answer := s.waiting[m.ID]
		delete(s.waiting, m.ID)
		if answer != nil {
			answer <- m // It has room for one.
		}
		s.mu.Unlock()
		if answer == nil {
			m.closeFiles()
		}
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
	var err error
	m.ID, err = s.expect(answer)
	if err != nil {
		return nil, err
	}
	s.post(&m)
	got, err := s.await(ctx, answer)
	if err == nil {
		return got, got.err()
	}

	s.mu.Lock()
	delete(s.waiting, m.ID)
	s.mu.Unlock()
	if len(answer) > 0 {
		(<-answer).closeFiles()
	}
	if !errors.Is(err, errGone) {
		s.end(m.ID)
	}
	return nil, err
}

// expect gives the ID of a new call, whose answer will be sent on the channel.
func (s *session) expect(answer chan *message) (uint64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting == nil {
		return 0, errGone
	}
	if err := s.hungLocked(); err != nil {
		return 0, err
	}
	s.lastID++
	s.waiting[s.lastID] = answer
	return s.lastID, nil
}

func (s *session) await(ctx context.Context, answer <-chan *message) (*message, error) {
	ticker := time.NewTicker(max(time.Millisecond, min(lateAfter, s.patience/4)))
	defer ticker.Stop()
	for {
		select {
		case got := <-answer:
			return got, nil
		case <-s.gone:
			return nil, errGone
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-ticker.C:
		}
		if err := s.probe(); err != nil {
			return nil, err
		}
	}
}

// probe sends a probe, unless one is unanswered. It fails if that one is overdue.
func (s *session) probe() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.probed.IsZero() {
		return s.hungLocked()
	}
	s.probed = time.Now()
	s.lastID++
	go s.post(&message{Op: opSpace, ID: s.lastID})
	return nil
}

func (s *session) hungLocked() error {
	if s.probed.IsZero() || time.Since(s.probed) < s.patience {
		return nil
	}
	return fmt.Errorf("%w for %v; it is stopped or hung, so resume or restart `stoke serve`", errHung, s.patience)
}

// silentSince gives the time from which a daemon that has gone counts as away.
func (s *session) silentSince() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.probed.IsZero() {
		return time.Now()
	}
	return s.probed
}

func (s *session) end(id uint64) { s.post(&message{Op: opEnd, Of: id}) }

// hold counts one more hold, unless it is too late for the next daemon to wait for it.
func (s *session) hold() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting == nil {
		return false
	}
	s.holds.Add(1)
	return true
}
