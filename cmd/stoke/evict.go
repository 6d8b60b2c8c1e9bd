package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/internal/util/units"
)

func evictCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "evict MODEL",
		Short: "Remove a model from the cache",
		Long: "Remove every revision and checkpoint of a model from the cache, with all that is nested\n" +
			"in its folder, or only the one named.\nA model that is pinned, open or mapped is refused. The source is not touched.",
		Args: takes("MODEL"),
	}
	r := newRemote(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		e, err := r.node().Evict(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		return r.print(e, func(w io.Writer) {
			fmt.Fprintf(w, "%s is evicted; that freed %s\n", plain(args[0]), units.Size(e.FreedBytes))
		})
	}
	return cmd
}
