package main

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/internal/node/doctor"
)

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check what this host supports, with the fix for each lack",
		Long: "Try a real mount and the cache's filesystem. Exit 1 only if Stoke cannot run here; a\n" +
			"warning means that it runs slower or with less.",
		Args: takes(),
	}
	r := newRemote(cmd)
	cacheDir := cmd.Flags().String("cache-dir", defaultCacheDir(), "the cache folder to check")
	mount := cmd.Flags().String("mount", defaultMount, "the mount point to check")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		checks := doctor.Run(cmd.Context(), *cacheDir, *mount, r.socket)
		ok := !slices.ContainsFunc(checks, func(c doctor.Check) bool { return c.Status == doctor.Fail })
		err := r.print(map[string]any{"ok": ok, "checks": checks}, func(w io.Writer) {
			for _, c := range checks {
				fmt.Fprintf(w, "%s\t%s\t%s\n", c.Status, c.Name, c.Detail)
				if c.Fix != "" {
					fmt.Fprintf(w, "\t\tfix: %s\n", c.Fix)
				}
			}
		})
		if err == nil && !ok {
			return errors.New("this host cannot run Stoke yet; see the fix beside each failed check")
		}
		return err
	}
	return cmd
}
