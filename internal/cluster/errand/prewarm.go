package errand

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
)

// Prewarm has nodes pull a model, and gives their state. It returns once each has found the model at its
// source and has the room; or with whole, once each has all of it. An error may come with that state.
func Prewarm(ctx context.Context, service Service, req api.PrewarmRequest, whole bool) (api.Locality, error) {
	order := func(req api.PrewarmRequest) (api.Locality, error) {
		return Ask(service, func(h *client.Hints) (api.Locality, error) { return h.Prewarm(ctx, req) })
	}
	awaitNodes(ctx, service)
	isPlain := !whole && req.PullOptions == api.PullOptions{}
	req.Task = rand.Text()
	chosen, err := order(req)
	if isPlain && hasStatus(err, http.StatusBadRequest) { // The first release's service knows no tasks.
		req.Task = ""
		chosen, err = order(req)
		return chosen, cmp.Or(err, checkCount(req, chosen))
	}
	if err != nil {
		return api.Locality{}, err
	}

	e := errand{service: service, task: req.Task, isOver: isDone}
	if !whole {
		e.isOver = func(n api.NodeTask) bool { return isDone(n) || n.State == api.TaskFetching }
	}
	for _, n := range chosen.Nodes {
		e.nodes = append(e.nodes, n.Node)
	}
	e.repeat = func(silent []string) (string, error) {
		_, err := order(api.PrewarmRequest{Model: req.Model, Nodes: silent, PullOptions: req.PullOptions})
		return req.Task, err
	}
	words, err := e.await(ctx)
	if err != nil {
		return api.Locality{}, err
	}
	if req.StartCache != "" {
		return chosen, cmp.Or(failures(words, false), checkCount(req, chosen))
	}
	state, err := stateOf(ctx, service, req.Model, e.nodes)
	if err == nil {
		state.Nodes = append(state.Nodes, drainingHolders(words, chosen, cmp.Or(req.To, api.TierDisk))...)
	}
	current := state.Revision
	if strings.Contains(req.Model, "@"+current) { // The name fixes it, and may do so by a Hub's commit.
		current = ""
	}
	return state, cmp.Or(failures(words, isPlain), err, checkRevisions(words, current), checkCount(req, chosen))
}

// stateOf gives what some nodes have of a model now, in their order. One that is draining is left out.
func stateOf(ctx context.Context, service Service, model string, nodes []string) (api.Locality, error) {
	state, err := Ask(service, func(h *client.Hints) (api.Locality, error) { return h.Locality(ctx, model, 0) })
	state.Nodes = slices.DeleteFunc(state.Nodes, func(n api.NodeScore) bool { return !slices.Contains(nodes, n.Node) })
	slices.SortFunc(state.Nodes, func(a, b api.NodeScore) int { return slices.Index(nodes, a.Node) - slices.Index(nodes, b.Node) })
	return state, err
}

// drainingHolders gives the nodes that have done a pull, and that stateOf leaves out. words are in the order of chosen.
func drainingHolders(words []api.NodeTask, chosen api.Locality, tier api.Tier) (holders []api.NodeScore) {
	for i, n := range words {
		if !n.Draining || !isDone(n) {
			continue
		}
		holder := api.NodeScore{Node: n.Node, Tier: tier}
		if n.Revision == chosen.Revision { // Of a newer one, the size is not known.
			holder.TotalBytes = chosen.Nodes[i].TotalBytes
			holder.CachedBytes = holder.TotalBytes
		}
		holders = append(holders, holder)
	}
	return holders
}

// checkRevisions finds a node whose plain name is not the fleet's.
func checkRevisions(words []api.NodeTask, current string) error {
	for _, n := range words {
		if n.Revision != "" && current != "" && n.Revision != current {
			const text = "on %s the name means the revision %.12s, and the current one is %.12s; " +
				"an upload may be under way, or that node has a `stoke use` of its own"
			return fmt.Errorf(text, n.Node, n.Revision, current)
		}
	}
	return nil
}

func checkCount(req api.PrewarmRequest, chosen api.Locality) error {
	wanted := cmp.Or(req.Count, len(slices.Compact(slices.Sorted(slices.Values(req.Nodes)))), 1)
	if len(chosen.Nodes) >= wanted {
		return nil
	}
	if len(req.Nodes) == 0 {
		return fmt.Errorf("only %d of %d nodes have room for it; add nodes, or unpin models", len(chosen.Nodes), wanted)
	}
	left := slices.DeleteFunc(slices.Clone(req.Nodes), func(node string) bool {
		return slices.ContainsFunc(chosen.Nodes, func(n api.NodeScore) bool { return n.Node == node })
	})
	return errors.New("not in the fleet, or without room for it: " + listOf(left) + "; `stoke where` lists the nodes")
}

// Use makes a choice for the fleet, and returns once every live node has carried it out.
func Use(ctx context.Context, service Service, req api.UseRequest) (api.Chosen, []api.NodeTask, error) {
	choose := func() (api.Chosen, error) {
		return Ask(service, func(h *client.Hints) (api.Chosen, error) { return h.Use(ctx, req) })
	}
	awaitNodes(ctx, service)
	chosen, err := choose()
	if hasStatus(err, http.StatusPreconditionFailed) { // No node has all of it, and its source may.
		if _, err := Prewarm(ctx, service, api.PrewarmRequest{Model: req.Model}, true); err != nil {
			return chosen, nil, fmt.Errorf("no node has all of it, as `stoke ls --hints` shows, and it cannot be fetched: %w", err)
		}
		chosen, err = choose()
	}
	if err != nil {
		return chosen, nil, err
	}
	live, err := liveNodes(ctx, service)
	if err != nil {
		return chosen, nil, err
	}
	e := errand{service: service, task: chosen.Task, isOver: isDone}
	for _, n := range live {
		e.nodes = append(e.nodes, n.Node)
	}
	e.repeat = func([]string) (string, error) {
		again, err := choose()
		return again.Task, err
	}
	words, err := e.await(ctx)
	for i, n := range words {
		if chosen.Revision != "" && n.Revision != "" && n.Revision != chosen.Revision {
			words[i].State = api.TaskFailed
			words[i].Error = fmt.Sprintf("a later `stoke use` has made the name mean the revision %.12s", n.Revision)
		}
	}
	return chosen, words, cmp.Or(err, failures(words, false))
}
