package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/internal/util/units"
)

func verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify [MODEL]",
		Short: "Hash cached bytes again, and repair what differs",
		Long: "Read a model's cached bytes, or every model's, from the disk and compare each block with\n" +
			"the hash taken when it arrived. Exit 0 if all is sound afterwards.",
		Args: takes("[MODEL]"),
	}
	r := newRemote(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		v, err := r.node().Verify(cmd.Context(), optional(args))
		if err != nil {
			return err
		}
		err = r.print(v, func(w io.Writer) {
			if len(v.Models) == 0 {
				fmt.Fprintln(w, "Nothing is cached.")
				return
			}
			fmt.Fprintln(w, "MODEL\tREVISION\tCHECKED\tRESULT")
			for _, m := range v.Models {
				result := "sound"
				if m.Error != "" {
					result = fmt.Sprintf("%s damaged and withdrawn, not repaired: %s", units.Size(m.DamagedBytes), m.Error)
				} else if m.DamagedBytes > 0 {
					result = "repaired " + units.Size(m.DamagedBytes)
				}
				fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", plain(m.Model), shortRevision(m.Revision), units.Size(m.CheckedBytes), result)
			}
		})
		if err == nil && !v.Sound {
			return errors.New("some damage could not be repaired; it will not be served, and a pull fetches it once the source answers")
		}
		return err
	}
	return cmd
}
