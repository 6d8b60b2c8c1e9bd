package placement

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
)

// Overview gives up to limit models by up to limit nodes, of those whose names hold the filters.
func (f *Fleet) Overview(modelFilter, nodeFilter string, limit int, now time.Time) api.Fleet {
	return f.Page(PageRequest{Model: modelFilter, Node: nodeFilter, Limit: limit}, now)
}

// A PageRequest says which part of the fleet to show.
type PageRequest struct {
	Model, Node   string // Texts that their names must hold.
	Limit, Offset int    // Offset is of the models.
	Revisions     bool   // Also give each revision's holders, and the models of which only old revisions are held.
}

// Page is Overview, for any part of the models.
func (f *Fleet) Page(req PageRequest, now time.Time) api.Fleet {
	modelFilter, nodeFilter, limit := req.Model, req.Node, req.Limit
	nodes := slices.DeleteFunc(slices.Clone(f.list), func(n *node) bool {
		return !n.live(now) || !strings.Contains(n.Node, nodeFilter)
	})
	slices.SortFunc(nodes, func(a, b *node) int { return cmp.Compare(a.Node, b.Node) })
	out := api.Fleet{Nodes: []string{}, Models: []api.FleetModel{}, TotalNodes: len(nodes)}
	nodes = nodes[:min(len(nodes), limit)]
	for _, n := range nodes {
		out.Nodes = append(out.Nodes, n.Node)
		if n.Draining {
			out.Draining = append(out.Draining, n.Node)
		}
	}
	for _, m := range f.models {
		if m.current == nil || !strings.Contains(m.name, modelFilter) {
			continue
		}
		row := api.FleetModel{Model: m.name, Revision: m.current.id, TotalBytes: m.current.size}
		row.Holders = f.whole(m).countHolders(now)
		row.Chosen = f.chosen.set[m.name].Revision == m.current.id
		if isShown := row.Holders > 0 || req.Revisions && m.isHeld(now); !isShown {
			continue
		}
		out.TotalModels++
		out.Models = append(out.Models, row)
		if len(out.Models) > 2*(req.Offset+limit) { // So that the memory does not follow the number of models.
			out.Models = mostHeld(out.Models, req.Offset+limit)
		}
	}
	out.Models = mostHeld(out.Models, req.Offset+limit)
	out.Models = out.Models[min(len(out.Models), req.Offset):]
	for i, row := range out.Models {
		if req.Revisions {
			out.Models[i].Revisions = f.models[row.Model].heldRevisions(now)
		}
		out.Models[i].Tiers = make([]api.Tier, len(nodes))
		s := f.whole(f.models[row.Model])
		for j, n := range nodes {
			h, _ := s.heldBy(n)
			out.Models[i].Tiers[j] = tierNames[h.tier]
		}
	}
	return out
}

func mostHeld(rows []api.FleetModel, limit int) []api.FleetModel {
	slices.SortFunc(rows, func(a, b api.FleetModel) int {
		return cmp.Or(cmp.Compare(b.Holders, a.Holders), cmp.Compare(a.Model, b.Model))
	})
	return rows[:min(len(rows), limit)]
}

// These bound what is shown of one model.
const (
	maxShownRevisions = 8
	maxShownHolders   = 32
)

func (m *model) isHeld(now time.Time) bool {
	return slices.ContainsFunc(m.revisions, func(rev *revision) bool { return rev.held(now).Holders > 0 })
}

// heldRevisions gives the current one first, and then the latest.
func (m *model) heldRevisions(now time.Time) (list []api.FleetRevision) {
	others := slices.DeleteFunc(slices.Clone(m.revisions), func(rev *revision) bool { return rev == m.current })
	slices.SortStableFunc(others, func(a, b *revision) int { return b.confirmed.Compare(a.confirmed) })
	for _, rev := range slices.Insert(others, 0, m.current) {
		if row := rev.held(now); row.Holders > 0 && len(list) < maxShownRevisions {
			list = append(list, row)
		}
	}
	return list
}

func (rev *revision) held(now time.Time) api.FleetRevision {
	var holders []api.FleetHolder
	for n, h := range rev.holders.all() {
		if h.tier > none && n.live(now) {
			holders = append(holders, api.FleetHolder{Node: n.Node, Tier: tierNames[h.tier], CachedBytes: h.cached})
		}
	}
	slices.SortFunc(holders, func(a, b api.FleetHolder) int { return cmp.Compare(a.Node, b.Node) })
	shown := slices.Clone(holders[:min(len(holders), maxShownHolders)])
	return api.FleetRevision{Revision: rev.id, TotalBytes: rev.size, Holders: len(holders), Nodes: shown}
}
