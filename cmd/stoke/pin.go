package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/units"
)

func pinCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pin MODEL",
		Short: "Protect a model from eviction, without fetching it",
		Long:  "Keep room for a model's checkpoint, and never evict it. The pin follows new revisions,\nunless it is of MODEL@REVISION.",
		Args:  takes("MODEL"),
	}
	r := newRemote(cmd)
	all := cmd.Flags().Bool("all", false, "pin the whole folder, not one checkpoint")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		m, err := r.node().Pin(cmd.Context(), api.ModelRequest{Model: args[0], All: *all})
		if err != nil {
			return err
		}
		return r.print(m, func(w io.Writer) {
			fmt.Fprintf(w, "%s is pinned; %d%% of its %s is cached\n",
				plain(m.Model), percent(m.CachedBytes, m.TotalBytes), units.Size(m.TotalBytes))
		})
	}
	return cmd
}
