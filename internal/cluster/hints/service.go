// Package hints is the placement hint service: a placement.Fleet behind HTTP. It
// stores nothing, so any number of copies can run, and a restart costs a heartbeat.
package hints

import (
	"context"
	"sync"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/placement"
)

// A Service is safe for concurrent use.
type Service struct {
	budgets budgets
	began   time.Time

	mu         sync.RWMutex // Guards the fields below, and every mailbox.
	fleet      *placement.Fleet
	mailboxes  map[string]*mailbox // One for each node of the fleet.
	orderBytes int                 // Of all mailboxes.
	lastOrder  int64
	announced  string // The digest of the choices that nodes were last woken for.
}

// New returns a service that forgets silent nodes until ctx ends.
func New(ctx context.Context) *Service {
	s := &Service{budgets: newBudgets(), began: time.Now(), fleet: placement.NewFleet(), mailboxes: map[string]*mailbox{}}
	_, s.announced = s.fleet.Choices()
	go func() {
		tick := time.Tick(placement.Heartbeat)
		for {
			select {
			case now := <-tick:
				s.expire(now)
			case <-ctx.Done():
				return
			}
		}
	}()
	return s
}

func (s *Service) expire(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fleet.Expire(now)
	for node := range s.mailboxes {
		if !s.fleet.Live(node, now) {
			s.removeMailboxLocked(node)
		}
	}
}

// Preferences is placement.Fleet.Preferences now.
func (s *Service) Preferences(models, nodes []string) []float64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.fleet.Preferences(models, nodes, time.Now())
}

// Complete is placement.Fleet.Complete now. live is false for an unknown node.
func (s *Service) Complete(node string) (models []api.Holding, live bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	now := time.Now()
	return s.fleet.Complete(node, now), s.fleet.Live(node, now)
}

// Live is placement.Fleet.Live now.
func (s *Service) Live(node string) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.fleet.Live(node, time.Now())
}

// Name is placement.Fleet.Name.
func (s *Service) Name(model string) string {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.fleet.Name(model)
}
