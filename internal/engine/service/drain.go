package service

import (
	"context"

	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/tenant"
)

const copiesAtOnce = 4

// A Fleet is the other nodes.
type Fleet interface {
	// AwaitDraining returns once the hint service knows whether this node is.
	AwaitDraining(ctx context.Context, is bool) error
	// HasCopy reports whether a node that is not draining has all of what an order names.
	HasCopy(context.Context, api.Order) (bool, error)
	// Copy has another node carry an order out, and says which.
	Copy(context.Context, api.Order) (node string, err error)
}

// Drain takes the node out of placement, and has others copy what only it has whole. It stays out even if a copy fails.
func (s *Service) Drain(ctx context.Context, caller tenant.Caller, req api.DrainRequest) (api.Drained, error) {
	out := api.Drained{Draining: !req.Undo, Copies: []api.Copy{}}
	fleet := s.opts.Fleet
	switch {
	case !caller.Everywhere(tenant.Operator):
		return out, errorf(Forbidden, "only the node's operator may drain it")
	case fleet == nil && !req.Undo:
		return out, errorf(Invalid, "this node is in no fleet, so no other can take its models; start its daemon with --hints")
	}
	if err := s.store.SetDraining(out.Draining); err != nil || fleet == nil {
		return out, classify(err)
	}
	if err := fleet.AwaitDraining(ctx, out.Draining); err != nil {
		return out, errorf(Unavailable, "the node has noted it, and the hint service has not: %v", err)
	}
	if req.Undo {
		return out, nil
	}

	held, orders := s.heldWhole()
	var copying errgroup.Group
	copying.SetLimit(copiesAtOnce)
	for i := range held {
		copying.Go(func() error {
			ensureCopy(ctx, fleet, orders[i], &held[i])
			return nil
		})
	}
	_ = copying.Wait() // Each has its own error.

	out.Safe = true
	for i, c := range held {
		if c.Error == "" { // A later copy may have taken its room.
			c.Error = checkCopy(ctx, fleet, orders[i])
		}
		if c.Node != "" || c.Error != "" {
			out.Copies = append(out.Copies, c)
			out.Safe = out.Safe && c.Error == ""
		}
	}
	return out, nil
}

// heldWhole gives each checkpoint and start cache, and the order that would copy it.
func (s *Service) heldWhole() (held []api.Copy, orders []api.Order) {
	contents := s.store.Contents()
	for _, m := range contents.Models {
		if m.Complete && m.TotalBytes > 0 {
			held = append(held, api.Copy{Model: m.Name, Revision: m.Revision, Checkpoint: m.Checkpoint, Bytes: m.TotalBytes})
			orders = append(orders, api.Order{Model: m.Exact, PullOptions: api.PullOptions{All: m.All, FromPeers: true}})
		}
	}
	if !s.store.SharesStartCaches() {
		return held, orders
	}
	for _, c := range s.reportedStartCaches() {
		held = append(held, api.Copy{Model: c.Model, Revision: c.Revision, StartCache: c.ID, Bytes: c.Bytes})
		orders = append(orders, api.Order{Model: c.Model, PullOptions: api.PullOptions{StartCache: c.ID}})
	}
	return held, orders
}

// ensureCopy always orders a whole tree, since reports do not say who has one.
func ensureCopy(ctx context.Context, fleet Fleet, order api.Order, c *api.Copy) {
	hasCopy, err := fleet.HasCopy(ctx, order)
	if err == nil && (!hasCopy || order.All) {
		c.Node, err = fleet.Copy(ctx, order)
	}
	if err != nil {
		c.Error = err.Error()
	}
}

func checkCopy(ctx context.Context, fleet Fleet, order api.Order) (problem string) {
	hasCopy, err := fleet.HasCopy(ctx, order)
	switch {
	case err != nil:
		return err.Error()
	case !hasCopy:
		return "its copy has been evicted, or that node drains too; drain again, or first add a node"
	}
	return ""
}
