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
	nodes := slices.DeleteFunc(slices.Clone(f.list), func(n *node) bool {
		return !n.live(now) || !strings.Contains(n.Node, nodeFilter)
	})
	slices.SortFunc(nodes, func(a, b *node) int { return cmp.Compare(a.Node, b.Node) })
	out := api.Fleet{Nodes: []string{}, Models: []api.FleetModel{}, TotalNodes: len(nodes)}
	nodes = nodes[:min(len(nodes), limit)]
	for _, n := range nodes {
		out.Nodes = append(out.Nodes, n.Node)
	}
	for _, m := range f.models {
		if m.current == nil || !strings.Contains(m.name, modelFilter) {
			continue
		}
		row := api.FleetModel{Model: m.name, Revision: m.current.id, TotalBytes: m.current.size}
		row.Holders = f.whole(m).countHolders(now)
		if row.Holders == 0 {
			continue
		}
		out.TotalModels++
		out.Models = append(out.Models, row)
		if len(out.Models) > 2*limit { // So that the memory does not follow the number of models.
			out.Models = mostHeld(out.Models, limit)
		}
	}
	out.Models = mostHeld(out.Models, limit)
	for i, row := range out.Models {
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
