package main

import (
	"cmp"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/cluster/errand"
	"stoke.dev/stoke/internal/util/config"
)

func prewarmCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "prewarm MODEL --hints URL",
		Short: "Get a model onto some nodes ahead of a scale-up",
		Long: "Have the hint service choose nodes and start their pulls. It returns once each has found the\n" +
			"model at its source and has the room; with --wait, once each has all of the current revision.",
		Example: "  stoke prewarm llama/3.1-8b --count 4 --wait\n  stoke prewarm llama/3.1-8b --nodes gpu-1,gpu-2 --pin --to memory",
		Args:    takes("MODEL"),
	}
	a := newAsker(cmd)
	var req api.PrewarmRequest
	var to string
	flags := cmd.Flags()
	config.Var(flags, &req.Count, "count", "count", "1", config.Count(1, 100_000),
		"how many nodes should have it, counting those that do; with --nodes, all of those")
	nodes := flags.String("nodes", "", "the only nodes to consider, separated by commas")
	wait := flags.Bool("wait", false, "return only when they have all of it")
	flags.BoolVar(&req.Pin, "pin", false, "pin it on each")
	config.Var(flags, &to, "to", "tier", "disk", config.OneOf("disk", "memory", "gpu"), "disk, memory or gpu")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		req.Model = args[0]
		req.Nodes = strings.Fields(strings.ReplaceAll(*nodes, ",", " "))
		if flags.Changed("nodes") && len(req.Nodes) == 0 {
			return usagef("--nodes is empty; name some, or leave it out")
		}
		if len(req.Nodes) > 0 && !flags.Changed("count") {
			req.Count = 0
		}
		if len(req.Nodes) > 0 && req.Count > len(req.Nodes) {
			return usagef("--count is more than --nodes names")
		}
		if to != string(api.TierDisk) {
			req.To = api.Tier(to)
		}
		service, err := a.service(cmd.Context())
		if err != nil {
			return err
		}
		state, err := errand.Prewarm(cmd.Context(), service, req, *wait)
		if state.Nodes == nil {
			return err
		}
		return cmp.Or(a.print(state, func(w io.Writer) { printNodes(w, state) }), err)
	}
	return cmd
}
