// Command stoke-launcher is `stoke run` alone. The CSI driver puts it in pods' volumes, so
// it is small, and is built to need no C library.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"stoke.dev/stoke/internal/start/launch"
	"stoke.dev/stoke/internal/util/config"
)

func main() {
	opts, err := parse(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "stoke:", err)
		os.Exit(2)
	}
	os.Exit(launch.Run(opts))
}

func parse(args []string) (*launch.Options, error) {
	if len(args) == 0 || args[0] != "run" {
		return nil, errors.New("this program has only one command: run MODEL -- COMMAND")
	}
	flags := pflag.NewFlagSet("stoke run", pflag.ExitOnError)
	opts := launch.Flags(flags, "/run/stoke/stoke.sock")
	if err := cmp.Or(flags.Parse(args[1:]), config.Apply(flags)); err != nil {
		return nil, err
	}
	return opts, opts.Complete(flags)
}
