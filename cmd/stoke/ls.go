package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/units"
)

func lsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ls [MODEL]",
		Short: "List what is cached, per model",
		Long: "List the models that are cached or pinned. With MODEL, show that one even if it is not\n" +
			"cached, or the cached ones under that folder.",
		Args: takes("[MODEL]"),
	}
	r := newRemote(cmd)
	all := cmd.Flags().Bool("all", false, "list every cached revision, checkpoint and start cache, and the disk that each takes")
	a, isForFleet := r.alsoAsker(cmd, "list the fleet that this hint service knows: each model's revisions, and their nodes")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if isForFleet() {
			return listFleet(cmd.Context(), a, optional(args))
		}
		if *all {
			return listContents(cmd.Context(), r, optional(args))
		}
		models, err := r.node().Models(cmd.Context(), optional(args))
		if err != nil {
			return err
		}
		return r.print(api.Models{Models: models}, func(w io.Writer) {
			if len(models) == 0 {
				fmt.Fprintln(w, "Nothing is cached. Read a model through the mount, or run `stoke pull MODEL`.")
				return
			}
			fmt.Fprintln(w, "MODEL\tREVISION\tTIER\tCACHED\tSIZE\tCHECKPOINT\tSTATE")
			for _, m := range models {
				fmt.Fprintf(w, "%s\t%s\t%s\t%d%%\t%s\t%s\t%s\n", plain(m.Model), shortRevision(m.Revision), m.Tier,
					percentCached(m.Tier, m.CachedBytes, m.TotalBytes), units.Size(m.TotalBytes), plain(cmp.Or(m.Checkpoint, "all files")), stateOf(m))
			}
		})
	}
	return cmd
}

func stateOf(m api.Model) string {
	var words []string
	for _, s := range []struct {
		is   bool
		word string
	}{
		{m.Pinned, "pinned"}, {m.Volumes > 0, count(m.Volumes, "volume")}, {m.OpenFiles > 0, "open"}, {m.Fetching, "fetching"},
		{m.Chosen, "chosen"}, {m.Outdated, "outdated"},
		{m.Missing != "", "incomplete: the source lacks " + plain(m.Missing)},
	} {
		if s.is {
			words = append(words, s.word)
		}
	}
	return cmp.Or(strings.Join(words, ", "), "-")
}
