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
			"in its folder, or only the one named. Its start caches go too.\n" +
			"A model that is pinned, open or mapped is refused. The source is not touched.",
		Args: takes("MODEL"),
	}
	r := newRemote(cmd)
	onlyStartCaches := cmd.Flags().Bool("start-caches", false, "remove only its start caches, even if it is pinned or in use")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		evict, what := r.node().Evict, plain(args[0])+" is"
		if *onlyStartCaches {
			evict, what = r.node().EvictStartCaches, "the start caches of "+plain(args[0])+" are"
		}
		e, err := evict(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		return r.print(e, func(w io.Writer) {
			fmt.Fprintf(w, "%s evicted; that freed %s\n", what, units.Size(e.FreedBytes))
		})
	}
	return cmd
}
