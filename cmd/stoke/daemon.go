package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/util/secure"
)

const (
	systemSocket = "/run/stoke/stoke.sock"
	defaultMount = "/models"
)

func defaultSocket() string {
	if os.Geteuid() == 0 {
		return systemSocket
	}
	if dir := os.Getenv("XDG_RUNTIME_DIR"); dir != "" {
		return filepath.Join(dir, "stoke", "stoke.sock")
	}
	return filepath.Join(defaultCacheDir(), "stoke.sock")
}

// findSocket gives this user's socket. A user who runs no daemon means the machine's.
func findSocket() string {
	own := defaultSocket()
	if !exists(own) && exists(systemSocket) {
		return systemSocket
	}
	return own
}

func defaultCacheDir() string {
	if dir, err := os.UserCacheDir(); err == nil && os.Geteuid() != 0 {
		return filepath.Join(dir, "stoke")
	}
	return "/var/cache/stoke"
}

// A remote is a command that talks to a daemon.
type remote struct {
	*reporter
	socket, token string
}

func newRemote(cmd *cobra.Command) *remote {
	r := &remote{reporter: newReporter(cmd)}
	cmd.Flags().StringVar(&r.socket, "socket", findSocket(), "the daemon's control socket")
	tokenFile := cmd.Flags().String("token-file", "", "call with the token in this file, and not as your user")
	cmd.PreRunE = func(*cobra.Command, []string) (err error) {
		if *tokenFile != "" {
			r.token, err = secure.ReadToken(*tokenFile)
			if err != nil {
				return usagef("--token-file: %w", err)
			}
		}
		return nil
	}
	cmd.ValidArgsFunction = r.completeModel
	return r
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (r *remote) node() *client.Node { return client.NewNode(r.socket).WithToken(r.token) }

func (r *remote) completeModel(cmd *cobra.Command, args []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), time.Second)
	defer cancel()
	if len(args) == 0 {
		models, _ := r.node().Models(ctx, "") // With no daemon there is nothing to offer.
		for _, m := range models {
			names = append(names, fmt.Sprintf("%s\t%s", m.Model, m.Tier))
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
