package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/server/keeper"
)

// KeeperConfig is a keeper's settings. docs/operations.md explains each.
type KeeperConfig struct {
	Mount, Socket string
	CacheDir      string
	DaemonTimeout time.Duration
	Log           *slog.Logger
}

// RunKeeper serves the mount until ctx ends or the mount is removed.
func RunKeeper(ctx context.Context, cfg KeeperConfig) error {
	if inside(fusefs.Resolve(cfg.Socket), fusefs.Resolve(cfg.Mount)) {
		return fmt.Errorf("the socket %s is inside the mount; choose a --keeper outside it", cfg.Socket)
	}
	if err := claimSocket(cfg.Socket, "--keeper"); err != nil {
		return err
	}
	k := keeper.New(cfg.DaemonTimeout, cfg.Log)
	mount, err := fusefs.New(cfg.Mount, k, fusefs.Options{CacheDir: cfg.CacheDir, Log: cfg.Log})
	if err != nil {
		return err
	}
	listener, err := listenSocket(cfg.Socket, "--keeper", 0o600) // Whoever connects decides what is read.
	if err == nil {
		defer listener.Close()
		go k.Serve(listener, mount)
		cfg.Log.Info("keeping", "mount", mount.Dir(), "socket", cfg.Socket)
		notifyReady("keeping " + mount.Dir())
		select {
		case <-ctx.Done():
		case <-mount.Done():
			cfg.Log.Info("the mount was removed; stopping")
		}
	}
	return errors.Join(err, mount.Unmount())
}
