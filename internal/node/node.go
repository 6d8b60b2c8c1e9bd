// Package node constructs, starts and stops a daemon, a keeper or a hint service.
// It has no handler and no policy.
package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"stoke.dev/stoke/cache"
	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/usage"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/server/hubserver"
	"stoke.dev/stoke/internal/server/keeper"
	"stoke.dev/stoke/internal/server/metrics"
	"stoke.dev/stoke/internal/server/nodeapi"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/secure"
	"stoke.dev/stoke/internal/util/units"
	"stoke.dev/stoke/prefetch"
)

// Config is a daemon's settings. docs/configuration.md explains each.
type Config struct {
	Name, Version         string
	Mount                 string
	CacheDir              string
	CacheDisks            []string
	CacheSize             units.Share
	MinFree               *units.Share // Nil is the cache's default.
	Socket                string
	SocketGroup           *int // Nil is the daemon's own.
	MetadataTTL           time.Duration
	ReadTimeout           time.Duration
	Prefetch              bool
	Passthrough           bool
	MaxConnections        int
	MaxBandwidth          int64
	Hints                 []string
	Listen, Advertise     string
	Peers                 bool
	Secrets               secure.Files
	GPUs                  bool
	GPUSlots              int
	NoMount               bool
	MemorySize, GPUMemory units.Share
	CSISocket             string
	Keeper                string
	KeeperTimeout         time.Duration
	MountGiven            bool // Mount is not merely the default.
	HubAliases            []hubserver.Alias
	ReaderTokenFile       string
	Scrub                 store.Scrub
	Reloadable
	Reload <-chan os.Signal // At each value, Reread is applied.
	Reread func() (Reloadable, error)
	Log    *slog.Logger
}

// A daemon is the parts of a running node.
type daemon struct {
	Config
	cluster
	started time.Time
	sources atomic.Pointer[sourceSet]
	catalog *catalog.Catalog
	cache   *cache.Cache
	queue   *prefetch.Queue
	store   *store.Store
	mount   *fusefs.Mount
	link    *keeper.Link
	guard   access.Guard
	ledger  *usage.Ledger
	metrics *metrics.Node
	service *service.Service
	stops   []func() error // In the order started.
}

// Run serves until ctx ends or the mount is removed, then saves its state.
func Run(ctx context.Context, cfg Config) (err error) {
	d := &daemon{Config: cfg, started: time.Now(), metrics: metrics.NewNode()}
	defer func() {
		for _, stop := range slices.Backward(d.stops) {
			err = errors.Join(err, stop())
		}
	}()
	if err := d.start(ctx); err != nil {
		if ctx.Err() != nil {
			return nil // Told to stop while starting.
		}
		return err
	}
	var unmounted <-chan struct{}
	if d.mount != nil {
		unmounted = d.mount.Done()
	}
	mount := d.mountStatus()
	if mount.Reason != "" {
		d.Log.Info("no kernel passthrough, so reads that miss the page cache go through the daemon", "cause", mount.Reason)
	}
	d.Log.Info("serving", "mount", mount.Path, "mode", mount.Mode,
		"cache", d.CacheDir, "limit", units.Size(d.cache.Limit()), "socket", d.Socket)
	notifyReady("serving")
	defer notify(systemd.SdNotifyStopping)
	for {
		select {
		case <-d.Reload:
			d.reload()
		case <-ctx.Done():
			return nil
		case <-unmounted:
			d.Log.Info("the mount was removed; stopping")
			return nil
		}
	}
}

func (d *daemon) onStop(stop func() error) { d.stops = append(d.stops, stop) }

// start makes the checks that cost nothing before those that need the network.
func (d *daemon) start(ctx context.Context) error {
	if err := d.checkLists(); err != nil {
		return err
	}
	if d.Keeper != "" {
		if err := d.joinKeeper(ctx); err != nil {
			return err
		}
	}
	given, err := filepath.Abs(d.Mount)
	if err != nil {
		return err
	}
	d.CacheDir, err = filepath.Abs(d.CacheDir)
	if err != nil {
		return err
	}
	for i, disk := range d.CacheDisks {
		if d.CacheDisks[i], err = filepath.Abs(disk); err != nil {
			return err
		}
	}
	if err := d.checkApart(given); err != nil {
		return err
	}
	if err := d.openCache(ctx); err != nil {
		return err
	}
	if !d.NoMount && d.link == nil {
		if _, err := fusefs.Prepare(d.Mount); err != nil {
			return err
		}
	}
	if err := claimSocket(d.Socket, "--socket"); err != nil {
		return err
	}
	if err := d.prepareCluster(); err != nil {
		return err
	}
	if err := d.prepareAccess(); err != nil {
		return err
	}
	d.onStop(d.ledger.Save)
	if err := d.startStore(ctx); err != nil {
		return err
	}
	d.learnChoices(ctx)
	if err := d.startMount(); err != nil {
		return err
	}
	d.startService(given)
	if err := d.mirror(d.Models); err != nil {
		return err
	}
	routes := nodeapi.New(d.service, &d.guard, d.metrics)
	if err := d.startCluster(routes); err != nil {
		return err
	}
	// The socket comes last: whoever can connect can also read.
	listener, err := listenSocket(d.Socket, "--socket", d.socketMode())
	if err != nil {
		return err
	}
	if d.SocketGroup != nil {
		if err := os.Lchown(d.Socket, -1, *d.SocketGroup); err != nil {
			listener.Close()
			return fmt.Errorf("%w; give a --socket-group that this user is in", err)
		}
	}
	d.onStop(httpjson.Serve(listener, routes.Control(), maxSpareConns, d.Log))
	return nil
}

func inside(p, dir string) bool { return strings.HasPrefix(p+"/", dir+"/") }

// checkApart refuses folders that would have the daemon wait on its own mount.
func (d *daemon) checkApart(mount string) error {
	if inside(d.CacheDir, mount) {
		return fmt.Errorf("the cache folder %s is inside the mount %s; choose a --cache-dir outside it", d.CacheDir, mount)
	}
	for _, disk := range d.CacheDisks {
		if inside(disk, mount) {
			return fmt.Errorf("the cache folder %s is inside the mount %s; choose a --cache-disk outside it", disk, mount)
		}
	}
	return checkSharesApart(d.Sources, mount)
}

func (d *daemon) openCache(ctx context.Context) (err error) {
	if err := d.awaitDisks(ctx); err != nil {
		return err
	}
	opts := cache.Options{Limit: d.CacheSize.Of, Disks: d.CacheDisks, Direct: true, Log: d.Log}
	if d.MinFree != nil {
		opts.MinFree = d.MinFree.Of
	}
	d.cache, err = cache.Open(d.CacheDir, opts)
	if err != nil {
		return err
	}
	d.onStop(d.cache.Close)
	if d.cache.Usage().Capacity == 0 {
		d.Log.Warn("the cache has no room, so nothing can be fetched; free disk space")
	}
	return nil
}

func (d *daemon) startStore(ctx context.Context) error {
	sources, err := d.openSources(ctx, d.SourceConfig)
	if err != nil {
		return err
	}
	names, err := catalog.Open(catalog.Options{
		Roots: sources.roots, TTL: d.MetadataTTL, Patience: d.ReadTimeout, File: filepath.Join(d.CacheDir, "catalog.db"), Log: d.Log,
	})
	if err != nil {
		return err
	}
	d.onStop(names.Close)
	d.catalog = names
	d.sources.Store(sources)
	if err := names.Check(ctx); err != nil {
		return err
	}
	d.queue = prefetch.New(prefetch.Options{MaxConnections: d.MaxConnections, MaxBandwidth: d.MaxBandwidth, Patience: d.ReadTimeout})
	d.onStop(func() error { d.queue.Close(); return nil })
	opts := store.Options{
		Dir: d.CacheDir, Cache: d.cache, Catalog: names, Queue: d.queue, Prefetch: d.Prefetch, Patience: d.ReadTimeout, Log: d.Log,
		Tenants: d.guard.Tenants, Observer: observer{d.metrics, d}, Scrub: d.Scrub, KeepLoads: d.Keeper != "",
	}
	if d.Peers && len(d.Hints) > 0 {
		opts.Peers = d.router.Read
		opts.PeersManifest = d.peersManifest
	}
	if opts.Peers != nil && d.creds.Token != "" { // A start cache is code, and with no token anyone can pose as a peer.
		opts.StartCachePeers = d.findStartCache
	}
	d.store, err = store.Open(opts)
	if err != nil {
		return err
	}
	d.onStop(d.store.Close)
	return nil
}
