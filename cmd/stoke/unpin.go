package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"
)

func unpinCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "unpin MODEL", Short: "Let a model be evicted again", Args: takes("MODEL")}
	r := newRemote(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		m, err := r.node().Unpin(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		return r.print(m, func(w io.Writer) {
			if m.Pinned {
				fmt.Fprintf(w, "%s still has another pin; unpin it by that name to release them all\n", plain(m.Model))
			} else {
				fmt.Fprintf(w, "%s is not pinned\n", plain(m.Model))
			}
		})
	}
	return cmd
}
