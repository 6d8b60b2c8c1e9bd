package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/util/config"
)

func prewarmCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "prewarm MODEL --hints URL",
		Short: "Get a model onto some nodes ahead of a scale-up",
		Long:  "Have the hint service choose nodes and start their pulls. It does not wait; follow them\nwith `stoke where`.",
		Args:  takes("MODEL"),
	}
	a := newAsker(cmd)
	var req api.PrewarmRequest
	config.Var(cmd.Flags(), &req.Count, "count", "count", "1", config.Count(1, 100_000),
		"how many nodes should have it, counting those that do")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		req.Model = args[0]
		chosen, err := a.ask(cmd.Context(), func(h *client.Hints) (api.Locality, error) { return h.Prewarm(cmd.Context(), req) })
		if err == nil {
			err = a.print(chosen, func(w io.Writer) { printNodes(w, chosen) })
		}
		if err == nil && len(chosen.Nodes) < req.Count {
			return fmt.Errorf("only %d of %d nodes have room for it; add nodes, or unpin models", len(chosen.Nodes), req.Count)
		}
		return err
	}
	return cmd
}
