package main

import (
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/internal/node"
	"stoke.dev/stoke/internal/util/config"
)

func keepCommand() *cobra.Command {
	var cfg node.KeeperConfig
	cmd := &cobra.Command{
		Use:   "keep --keeper SOCKET",
		Short: "Serve the mount, so that the daemon can restart under its readers",
		Long: `Hold the mount, and pass its requests to "stoke serve --keeper SOCKET". While that daemon is
away, open files keep their cached bytes, and everything else waits for the next one.
Stopping the keeper ends the mount.`,
		Example: `  stoke keep --mount /models --keeper /run/stoke/keeper.sock &
  stoke serve --source s3://weights --keeper /run/stoke/keeper.sock`,
		Args: takes(),
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&cfg.Mount, "mount", defaultMount, "where to show the models; made if missing")
	flags.StringVar(&cfg.Socket, "keeper", "", "the socket to make for the daemon")
	config.Var(flags, &cfg.DaemonTimeout, "daemon-timeout", "duration", "5m", parseTimeout,
		"how long readers wait for a daemon before they get errors")
	flags.StringVar(&cfg.CacheDir, "cache-dir", "", "the daemon's; if it is on a plain disk, an overlay may lie on the mount")
	logger := logFlags(flags)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if cfg.Socket == "" || cfg.Mount == "" {
			return usagef("pass --keeper with the path of a socket to make, and a --mount that is not empty")
		}
		signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE) // Neither a reload nor a lost log may end the mount.
		cfg.Log = logger()
		return node.RunKeeper(cmd.Context(), cfg)
	}
	return cmd
}
