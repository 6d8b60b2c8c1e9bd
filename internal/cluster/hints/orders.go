package hints

// Orders wait in a node's mailbox until it has acknowledged them.

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/limit"
)

const (
	maxOrders     = 64      // For one node. The oldest go first.
	maxOrderBytes = 8 << 20 // For all nodes.
)

var errOrdersFull = httpjson.Errorf(http.StatusTooManyRequests,
	"this would pass the limit of %d MiB of orders that nodes have yet to take; try again shortly, or with fewer nodes", maxOrderBytes>>20)

// A mailbox holds a node's orders. Nodes need not be reachable: their reports wait here
// for an answer.
type mailbox struct {
	orders  []api.Order
	arrived chan struct{} // Closed and replaced at each new order, and each new choice.
	told    string        // The digest of the choices that the node was last woken for.
}

func (box *mailbox) wake() {
	close(box.arrived)
	box.arrived = make(chan struct{})
}

// orderBytes gives what some orders take, in memory or in an answer.
func orderBytes(orders ...api.Order) (bytes int) {
	for _, o := range orders {
		bytes += 192 + limit.QuotedLen(o.Model) + len(o.Namespace) + limit.QuotedLen(o.Task+o.StartCache)
		for _, model := range o.Keep {
			bytes += 16 + limit.QuotedLen(model)
		}
	}
	return bytes
}

func (s *Service) mailboxLocked(node string) *mailbox {
	if s.mailboxes[node] == nil {
		s.mailboxes[node] = &mailbox{arrived: make(chan struct{})}
	}
	return s.mailboxes[node]
}

func (s *Service) removeMailboxLocked(node string) {
	if box := s.mailboxes[node]; box != nil {
		s.dropOrdersLocked(box, len(box.orders))
		delete(s.mailboxes, node)
	}
}

// dropOrdersLocked drops the oldest few.
func (s *Service) dropOrdersLocked(box *mailbox, count int) {
	if count > 0 {
		s.orderBytes -= orderBytes(box.orders[:count]...)
		box.orders = append([]api.Order(nil), box.orders[count:]...)
	}
}

// acknowledgeLocked drops the orders up to an ID.
func (s *Service) acknowledgeLocked(box *mailbox, id int64) {
	count := slices.IndexFunc(box.orders, func(o api.Order) bool { return o.ID > id })
	if count < 0 {
		count = len(box.orders)
	}
	s.dropOrdersLocked(box, count)
}

// ordersFitLocked reports whether so many more copies of an order are within the limit.
func (s *Service) ordersFitLocked(order api.Order, copies int) bool {
	return s.orderBytes+copies*orderBytes(order) <= maxOrderBytes
}

func (s *Service) orderLocked(node string, order api.Order) {
	// IDs come from the clock, so that they still rise after a restart.
	s.lastOrder = max(s.lastOrder+1, time.Now().UnixMicro())
	order.ID = s.lastOrder
	box := s.mailboxLocked(node)
	s.dropOrdersLocked(box, len(box.orders)+1-maxOrders)
	box.orders = append(box.orders, order)
	s.orderBytes += orderBytes(order)
	box.wake()
}

// Prewarm chooses nodes for a model, and orders them to pull it. Those that have it
// are told too, which has them check it against the source.
func (s *Service) Prewarm(req api.PrewarmRequest) (api.Locality, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	nodes := min(len(s.mailboxes), max(1, req.Count, len(req.Nodes)))
	if !s.ordersFitLocked(api.Order{Model: req.Model, PullOptions: req.PullOptions}, nodes) {
		return api.Locality{}, errOrdersFull
	}
	chosen, name := s.fleet.Prewarm(req, time.Now())
	order := api.Order{Model: strings.Clone(name), PullOptions: req.PullOptions} // It may be a small part of the request's.
	for _, n := range chosen.Nodes {
		s.orderLocked(n.Node, order)
	}
	return chosen, nil
}

// GiveWay orders a node to free its GPUs of idle models, but for those that a pod of the namespace attaches to.
func (s *Service) GiveWay(node, namespace string, keep []string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	order := api.Order{GiveWay: true, Namespace: namespace}
	for _, model := range keep {
		order.Keep = append(order.Keep, strings.Clone(s.fleet.Name(model)))
	}
	if !s.ordersFitLocked(order, 1) {
		return errOrdersFull
	}
	s.orderLocked(node, order)
	return nil
}
