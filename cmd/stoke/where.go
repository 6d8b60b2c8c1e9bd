package main

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

func whereCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "where MODEL --hints URL",
		Short: "Rank nodes by how soon they could have a model ready",
		Example: `  stoke where llama/3.1-8b --hints http://hints:7070
  stoke where qwen/gguf/qwen-Q4_K_M.gguf --hints http://hints:7070
  sbatch --nodelist "$(stoke where llama/3.1-8b --nodelist --limit 1)" job.sh`,
		Args: takes("MODEL"),
	}
	a := newAsker(cmd)
	var limit int
	config.Var(cmd.Flags(), &limit, "limit", "count", "20", config.Count(0, 1e9), "the most nodes to show; 0 is all")
	nodelist := cmd.Flags().Bool("nodelist", false, "print only their names, separated by commas")
	cached := cmd.Flags().Bool("cached", false, "show only nodes that have all of it")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		asked := limit
		if *cached {
			asked = 0
		}
		found, err := ask(cmd.Context(), a, func(h *client.Hints) (api.Locality, error) { return h.Locality(cmd.Context(), args[0], asked) })
		if err != nil {
			return err
		}
		found.Nodes = slices.DeleteFunc(found.Nodes, func(n api.NodeScore) bool {
			return *cached && (n.Tier == api.TierNone || n.Tier == api.TierPartial)
		})
		if limit > 0 {
			found.Nodes = found.Nodes[:min(limit, len(found.Nodes))]
		}
		if *nodelist && len(found.Nodes) == 0 { // An empty list would mean "anywhere" to a scheduler.
			return fmt.Errorf("no node qualifies for %s; check that daemons run with --hints", found.Model)
		}
		return a.print(found, func(w io.Writer) {
			if !*nodelist {
				printNodes(w, found)
				return
			}
			var names []string
			for _, n := range found.Nodes {
				names = append(names, n.Node)
			}
			fmt.Fprintln(w, strings.Join(names, ","))
		})
	}
	return cmd
}

func printNodes(w io.Writer, found api.Locality) {
	if len(found.Nodes) == 0 {
		fmt.Fprintln(w, "No node qualifies. Daemons report when they run with --hints.")
		return
	}
	fmt.Fprintln(w, "NODE\tREVISION\tTIER\tCACHED\tREADY IN")
	for _, n := range found.Nodes {
		if n.TotalBytes == 0 && n.Tier == api.TierNone {
			fmt.Fprintf(w, "%s\t-\t%s\t-\tunknown: no node has seen this model\n", plain(n.Node), n.Tier)
		} else {
			fmt.Fprintf(w, "%s\t%s\t%s\t%d%% of %s\t%.1f s%s\n", plain(n.Node), shortRevision(found.Revision), n.Tier,
				percentCached(n.Tier, n.CachedBytes, n.TotalBytes), units.Size(n.TotalBytes), n.ReadySeconds, enginePart(n))
		}
	}
}

func enginePart(n api.NodeScore) string {
	switch {
	case n.EngineSeconds == 0:
		return ""
	case n.StartCache:
		return fmt.Sprintf(", of which the engine %.1f s, with a start cache", n.EngineSeconds)
	}
	return fmt.Sprintf(", of which the engine %.1f s", n.EngineSeconds)
}
