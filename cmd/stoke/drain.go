package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/units"
)

func drainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain",
		Short: "Take this node out of placement, and have others copy what only it holds",
		Long: "The node goes on serving its readers and its peers, and stays out of placement across restarts.\n" +
			"Exit 0 means that every checkpoint and start cache which it has whole is on another node too.",
		Args: takes(),
	}
	r := newRemote(cmd)
	var req api.DrainRequest
	cmd.Flags().BoolVar(&req.Undo, "undo", false, "put it back into placement")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		drained, err := r.node().Drain(cmd.Context(), req)
		if err == nil {
			err = r.print(drained, func(w io.Writer) { printDrained(w, drained) })
		}
		failed := slices.DeleteFunc(slices.Clone(drained.Copies), func(c api.Copy) bool { return c.Error == "" })
		if err == nil && len(failed) > 0 {
			return fmt.Errorf("the node is out of placement, but %d of its checkpoints and start caches are nowhere else, such as %s: %s",
				len(failed), plain(failed[0].Model), failed[0].Error)
		}
		return err
	}
	return cmd
}

func printDrained(w io.Writer, drained api.Drained) {
	if len(drained.Copies) > 0 {
		fmt.Fprintln(w, "MODEL\tREVISION\tWHAT\tSIZE\tCOPIED TO")
	}
	for _, c := range drained.Copies {
		what, to := cmp.Or(c.Checkpoint, "all files"), c.Node
		if c.StartCache != "" {
			what = "start cache"
		}
		if c.Error != "" {
			to = "failed: " + c.Error
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\n", plain(c.Model), shortRevision(c.Revision), plain(what), units.Size(c.Bytes), plain(to))
	}
	if !drained.Draining {
		fmt.Fprintln(w, "The node is back in placement.")
	} else if drained.Safe {
		fmt.Fprintln(w, "The node is out of placement, and others have all that it has whole.")
	}
}
