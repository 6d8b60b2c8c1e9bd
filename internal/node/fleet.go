package node

import (
	"context"
	"errors"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/cluster/errand"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/service"
)

// fleet is a service.Fleet.
type fleet struct{ d *daemon }

// otherNodes is nil for a daemon that has no hint service.
func (d *daemon) otherNodes() service.Fleet {
	if len(d.Hints) == 0 {
		return nil
	}
	return fleet{d}
}

var errNoHints = errors.New("no hint service answers; see `stoke status`")

func (f fleet) call(call func(*client.Hints) error) error {
	hints := f.d.reporter.Hints()
	if hints == nil {
		return errNoHints
	}
	return call(hints)
}

func (f fleet) AwaitDraining(ctx context.Context, is bool) error {
	return errand.AwaitDraining(ctx, f.call, f.d.Name, is)
}

// askLimit bounds one question.
const askLimit = 10 * time.Second

func (f fleet) HasCopy(ctx context.Context, order api.Order) (has bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	err = f.call(func(h *client.Hints) error {
		if order.StartCache != "" {
			found, err := h.FindStartCache(ctx, api.StartCacheRequest{Node: f.d.Name, Model: order.Model, ID: order.StartCache})
			has = slices.ContainsFunc(found.Peers, func(p api.Peer) bool { return p.Complete })
			return err
		}
		found, err := h.Locality(ctx, order.Model, 0)
		has = slices.ContainsFunc(found.Nodes, func(n api.NodeScore) bool {
			return n.Node != f.d.Name && n.Tier != api.TierNone && n.Tier != api.TierPartial && n.CachedBytes == n.TotalBytes
		})
		return err
	})
	return has, err
}

func (f fleet) Copy(ctx context.Context, order api.Order) (node string, err error) {
	chosen, err := errand.Prewarm(ctx, f.call, api.PrewarmRequest{Model: order.Model, PullOptions: order.PullOptions}, true)
	if len(chosen.Nodes) > 0 {
		node = chosen.Nodes[0].Node
	}
	return node, err
}

// peersManifest is a revision.Recaller. The hint service knows the rest of a revision's digits.
func (d *daemon) peersManifest(ctx context.Context, name, digits string) *catalog.Manifest {
	d.reporter.AwaitLink(ctx)
	hints := d.reporter.Hints()
	if hints == nil {
		return nil
	}
	if len(digits) < 40 {
		ctx, cancel := context.WithTimeout(ctx, askLimit)
		defer cancel()
		found, err := hints.Locality(ctx, name+"@"+digits, 1)
		if err != nil || found.Revision == "" {
			return nil
		}
		digits = found.Revision
	}
	return d.router.Manifest(ctx, name, digits)
}
