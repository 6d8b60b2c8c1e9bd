package main

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/cluster/errand"
)

func useCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "use MODEL@REVISION",
		Short: "Make a model's plain name mean one revision, as for a rollback",
		Long: `Fetch a revision and pin it, and then make the plain name mean it, across restarts, whatever the
source has. An old revision comes from peers that hold it, or from a bucket that keeps versions.
A load that is under way finishes with the revision that it began with.`,
		Example: `  stoke use llama/3.1-8b@3f9a1c07
  stoke use llama/3.1-8b@3f9a1c07 --hints http://hints:7070
  stoke use llama/3.1-8b --latest`,
		Args: takes("MODEL"),
	}
	r := newRemote(cmd)
	var req api.UseRequest
	cmd.Flags().BoolVar(&req.Latest, "latest", false, "follow the source again")
	a, isForFleet := r.alsoAsker(cmd, "do it on every node, through this hint service")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		req.Model = args[0]
		if isForFleet() {
			return useOnFleet(cmd.Context(), a, req)
		}
		m, err := r.node().Use(cmd.Context(), req)
		if err != nil {
			return err
		}
		return r.print(m, func(w io.Writer) {
			if req.Latest {
				fmt.Fprintf(w, "%s follows its source, which has %s\n", plain(m.Model), shortRevision(m.Revision))
			} else {
				fmt.Fprintf(w, "%s now means %s on this node, and is pinned\n", plain(m.Model), shortRevision(m.Revision))
			}
		})
	}
	return cmd
}

// fleetChoice is what `use --hints --json` prints.
type fleetChoice struct {
	api.Choice
	Nodes []api.NodeTask `json:"nodes"`
}

func useOnFleet(ctx context.Context, a *asker, req api.UseRequest) error {
	service, err := a.service(ctx)
	if err != nil {
		return err
	}
	chosen, nodes, err := errand.Use(ctx, service, req)
	if nodes == nil {
		return err
	}
	if err != nil {
		err = fmt.Errorf("the choice stands, and nodes keep trying, but %w", err)
	}
	return cmp.Or(a.print(fleetChoice{chosen.Choice, nodes}, func(w io.Writer) {
		fmt.Fprintln(w, "NODE\tMODEL\tREVISION\tSTATE")
		for _, n := range nodes {
			revision := cmp.Or(shortRevision(n.Revision), shortRevision(chosen.Revision), "latest")
			fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", plain(n.Node), plain(chosen.Model), revision, cmp.Or(n.State, "too old"))
		}
	}), err)
}
