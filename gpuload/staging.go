package gpuload

// Bytes enter a device through its stages, which all loads to it share. A call to a device
// that has hung cannot be cancelled, so it must hold nothing that other devices need.

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// With the scans' 32 MiB, the stages of RAM and of eight GPUs make 52 MiB.
const (
	stageBytes = 512 << 10
	gpuStages  = 4
	hostStages = 8
)

var errDeviceStalled = errors.New("the device has stalled")

// A staging is one device's stages. They exist only while an arena of the device is being filled.
type staging struct {
	free    chan stage
	stalled atomic.Bool // A take has timed out, and no stage has come back since.

	mu    sync.Mutex // Guards users. It is held to make and to free the stages.
	users int
}

func newStaging(stages int) *staging { return &staging{free: make(chan stage, stages)} }

// enter begins the filling of an arena.
func (s *staging) enter(a arena) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users == 0 {
		for range cap(s.free) {
			made, err := a.newStage()
			if err != nil {
				s.freeStagesLocked(a)
				return err
			}
			s.put(made)
		}
	}
	s.users++
	return nil
}

// leave ends the filling of an arena. Every stage that was taken for it must be back.
func (s *staging) leave(a arena) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.users--
	if s.users == 0 {
		s.freeStagesLocked(a)
	}
}

func (s *staging) freeStagesLocked(a arena) {
	for len(s.free) > 0 {
		a.freeStage(<-s.free)
	}
}

// take gives a stage, or errDeviceStalled after stalledAfter. The caller must then let go
// of whatever other loads need, and call awaitRecovery.
func (s *staging) take(ctx context.Context) (stage, error) {
	select {
	case taken := <-s.free:
		return taken, nil
	default:
	}
	if s.stalled.Load() {
		return nil, errDeviceStalled
	}
	select {
	case taken := <-s.free:
		return taken, nil
	case <-time.After(stalledAfter):
		s.stalled.Store(true)
		return nil, errDeviceStalled
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (s *staging) put(taken stage) {
	s.stalled.Store(false)
	s.free <- taken
}

// awaitRecovery returns once the device has finished a store.
func (s *staging) awaitRecovery(ctx context.Context) error {
	select {
	case taken := <-s.free:
		s.put(taken)
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
