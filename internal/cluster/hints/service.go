// Package hints is the placement hint service: a placement.Fleet behind HTTP. It
// stores nothing, so any number of copies can run, and a restart costs a heartbeat.
package hints

import (
	"context"
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/placement"
)

// maxOrders bounds what waits for one node. The oldest go first.
const maxOrders = 64

// A Service is safe for concurrent use.
type Service struct {
	mu        sync.RWMutex // Guards the fields below.
	fleet     *placement.Fleet
	mailboxes map[string]*mailbox
	lastOrder int64
}

// A mailbox holds a node's orders until it has acknowledged them. Nodes need not
// be reachable: their reports wait here for an answer.
type mailbox struct {
	orders  []api.Order
	arrived chan struct{} // Closed and replaced at each new order.
}

// New returns a service that forgets silent nodes until ctx ends.
func New(ctx context.Context) *Service {
	s := &Service{fleet: placement.NewFleet(), mailboxes: map[string]*mailbox{}}
	go func() {
		for tick := time.Tick(placement.Heartbeat); ; {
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
			delete(s.mailboxes, node)
		}
	}
}

// mailbox is called with s.mu held.
func (s *Service) mailbox(node string) *mailbox {
	if s.mailboxes[node] == nil {
		s.mailboxes[node] = &mailbox{arrived: make(chan struct{})}
	}
	return s.mailboxes[node]
}

func (s *Service) report(ctx context.Context, r *api.Report) api.ReportAnswer {
	s.mu.Lock()
	defer s.mu.Unlock()
	known := s.fleet.Apply(*r, time.Now())
	r.Models, r.Checkpoints = nil, nil // Or each waiting report would keep its lists in memory.
	if !known || r.Leaving {
		return api.ReportAnswer{NeedModels: !known}
	}
	box := s.mailbox(r.Node)
	box.orders = slices.DeleteFunc(box.orders, func(o api.Order) bool { return o.ID <= r.LastOrder })
	if arrived := box.arrived; r.Wait && len(box.orders) == 0 {
		s.mu.Unlock()
		select {
		case <-arrived:
		case <-time.After(placement.Heartbeat):
		case <-ctx.Done():
		}
		s.mu.Lock()
	}
	return api.ReportAnswer{Orders: slices.Clone(box.orders)}
}

// Prewarm chooses nodes for a model, and orders them to pull it. Those that have it
// are told too, which has them check it against the source.
func (s *Service) Prewarm(req api.PrewarmRequest) api.Locality {
	s.mu.Lock()
	defer s.mu.Unlock()
	chosen, name := s.fleet.Prewarm(req, time.Now())
	for _, n := range chosen.Nodes {
		s.order(n.Node, api.Order{Model: name})
	}
	return chosen
}

// GiveWay orders a node to free its GPUs of idle models, but for those named.
func (s *Service) GiveWay(node string, keep []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	order := api.Order{GiveWay: true}
	for _, model := range keep {
		order.Keep = append(order.Keep, s.fleet.Name(model))
	}
	s.order(node, order)
}

// order is called with s.mu held.
func (s *Service) order(node string, order api.Order) {
	// IDs come from the clock, so that they still rise after a restart.
	s.lastOrder = max(s.lastOrder+1, time.Now().UnixMicro())
	order.ID = s.lastOrder
	box := s.mailbox(node)
	box.orders = append(box.orders[max(0, len(box.orders)+1-maxOrders):], order)
	close(box.arrived)
	box.arrived = make(chan struct{})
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

// Name is placement.Fleet.Name.
func (s *Service) Name(model string) string {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.fleet.Name(model)
}
