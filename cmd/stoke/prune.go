package main

import (
	"cmp"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

func pruneCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "prune",
		Short: "Evict outdated revisions, and what has lain unused",
		Long: "Evict the revisions that a newer one has replaced, their start caches, and files that belong to no\n" +
			"model. What is pinned or in use stays, and is listed. Pin a revision that you may want to roll back to.",
		Example: "  stoke prune --dry-run\n  stoke prune --unused-for 7d",
		Args:    takes(),
	}
	r := newRemote(cmd)
	var req api.PruneRequest
	var unusedFor time.Duration
	config.Var(cmd.Flags(), &unusedFor, "unused-for", "duration", "", units.ParseDuration, "also evict what has not been used for this long")
	cmd.Flags().BoolVar(&req.DryRun, "dry-run", false, "only say what would go")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("unused-for") {
			req.UnusedSeconds = new(unusedFor.Seconds())
		}
		pruned, err := r.node().Prune(cmd.Context(), req)
		if err != nil {
			return err
		}
		return r.print(pruned, func(w io.Writer) { printPruned(w, pruned, req.DryRun) })
	}
	return cmd
}

func printPruned(w io.Writer, pruned api.Pruned, dryRun bool) {
	if len(pruned.Removed)+len(pruned.Kept) > 0 {
		fmt.Fprintln(w, "MODEL\tREVISION\tWHAT\tSIZE\tWHY")
	}
	row := func(r api.Removal, why string) {
		what := "files"
		if r.StartCache != "" {
			what = "start cache"
		}
		name, revision := cmp.Or(r.Model, "-"), cmp.Or(r.Revision, "-")
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\n", plain(name), shortRevision(revision), what, units.Size(r.Bytes), why)
	}
	for _, r := range pruned.Removed {
		row(r, r.Reason)
	}
	for _, r := range pruned.Kept {
		row(r, "kept: "+r.Reason)
	}
	if dryRun {
		fmt.Fprintf(w, "That would free %s.\n", units.Size(pruned.FreedBytes))
	} else {
		fmt.Fprintf(w, "That freed %s.\n", units.Size(pruned.FreedBytes))
	}
}
