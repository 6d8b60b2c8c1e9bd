package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/util/units"
)

// listFleet is `ls --hints`, of all models or of those under a name.
func listFleet(ctx context.Context, a *asker, name string) error {
	folder := strings.Trim(name, "/")
	var fleet api.Fleet
	models := []api.FleetModel{}
	for offset := 0; offset == 0 || offset < fleet.TotalModels; offset += len(fleet.Models) {
		var err error
		fleet, err = ask(ctx, a, func(h *client.Hints) (api.Fleet, error) { return h.Fleet(ctx, folder, offset) })
		if err != nil {
			return err
		}
		if len(fleet.Models) == 0 {
			break
		}
		models = append(models, fleet.Models...)
	}
	models = slices.DeleteFunc(models, func(m api.FleetModel) bool { return !model.Inside(m.Model, folder) })
	slices.SortFunc(models, func(a, b api.FleetModel) int { return strings.Compare(a.Model, b.Model) })
	fleet.Models = slices.CompactFunc(models, func(a, b api.FleetModel) bool { return a.Model == b.Model }) // One may move between pages.
	fleet.TotalModels = len(fleet.Models)
	return a.print(fleet, func(w io.Writer) { printFleet(w, fleet) })
}

func printFleet(w io.Writer, fleet api.Fleet) {
	if len(fleet.Models) == 0 {
		fmt.Fprintf(w, "No such model is cached on the fleet's %s.\n", count(fleet.TotalNodes, "node"))
		return
	}
	fmt.Fprintln(w, "MODEL\tREVISION\tSTATE\tSIZE\tNODES")
	for _, m := range fleet.Models {
		if len(m.Revisions) == 0 || m.Revisions[0].Revision != m.Revision {
			m.Revisions = slices.Insert(m.Revisions, 0, api.FleetRevision{Revision: m.Revision, TotalBytes: m.TotalBytes})
		}
		for _, r := range m.Revisions {
			fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\n",
				plain(m.Model), shortRevision(r.Revision), stateInFleet(m, r), units.Size(r.TotalBytes), holdersOf(r, fleet.Draining))
		}
	}
}

func stateInFleet(m api.FleetModel, r api.FleetRevision) string {
	switch {
	case r.Revision == m.Revision && m.Chosen:
		return "chosen"
	case r.Revision == m.Revision:
		return "current"
	case m.Chosen:
		return "not chosen"
	}
	return "outdated"
}

func holdersOf(r api.FleetRevision, draining []string) string {
	var cells []string
	for _, n := range r.Nodes {
		state := string(n.Tier)
		if n.Tier == api.TierPartial {
			state = fmt.Sprint(percentCached(n.Tier, n.CachedBytes, r.TotalBytes), "%")
		}
		if slices.Contains(draining, n.Node) {
			state += ", draining"
		}
		cells = append(cells, fmt.Sprintf("%s (%s)", plain(n.Node), state))
	}
	if more := r.Holders - len(r.Nodes); more > 0 {
		cells = append(cells, fmt.Sprintf("and %d more", more))
	}
	if len(cells) == 0 {
		return "-"
	}
	return strings.Join(cells, ", ")
}
