package node

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/readin"
	"stoke.dev/stoke/internal/server/hfcache"
	"stoke.dev/stoke/internal/server/hubserver"
	"stoke.dev/stoke/internal/server/keeper"
	"stoke.dev/stoke/internal/util/pagecache"
)

// joinKeeper comes before the cache is opened, and takes the keeper's mount point.
func (d *daemon) joinKeeper(ctx context.Context) (err error) {
	d.link, err = keeper.Dial(ctx, d.Keeper, d.KeeperTimeout, d.Log)
	if err != nil {
		return err
	}
	d.onStop(d.link.Close)
	theirs := d.link.Status().Mount
	if !d.MountGiven {
		d.Mount = theirs
	} else if ours := fusefs.Resolve(d.Mount); ours != theirs {
		return fmt.Errorf("the keeper's mount is %s, not %s; give both the same --mount", theirs, d.Mount)
	}
	return nil
}

func (d *daemon) startMount() error {
	if d.NoMount {
		return nil
	}
	repos := hubserver.Repos{Store: d.store, Aliases: d.HubAliases}
	plain := hfcache.New(backend{store: d.store, cache: d.cache}, repos, d.Log)
	shared := hfcache.New(backend{store: d.store, cache: d.cache, shared: true}, repos, d.Log)
	if d.link != nil {
		d.onStop(d.link.Close) // Again, so that it stops before the store would fail its calls.
		d.store.SetMount(readInThrough(d.link.OpenView, func() bool { return d.link.Status().NoPassthrough == "" }))
		d.link.Serve(keeper.Daemon{Settings: d.mountSettings, Plain: plain, Shared: shared, Memory: d.cache.Memory()})
		return nil
	}
	mount, err := fusefs.New(d.Mount, shared, fusefs.Options{CacheDir: filepath.Dir(d.cache.SampleFile()), Log: d.Log})
	if err != nil {
		return err
	}
	settings := d.mountSettings()
	defer settings.Sample.Close()
	mount.Configure(settings)
	d.store.SetMount(readInThrough(mount.OpenView, func() bool { return mount.Features().NoPassthrough == "" }))
	d.mount = mount
	d.onStop(mount.Unmount)
	return nil
}

// mountSettings gives a Sample that needs a Close, so that it does not keep its disk from being unmounted.
func (d *daemon) mountSettings() fusefs.Settings {
	settings := fusefs.Settings{FolderTTL: d.MetadataTTL}
	if !d.Passthrough {
		return settings
	}
	sample, err := os.Open(d.cache.SampleFile())
	if err != nil {
		d.Log.Warn("cannot try passthrough, so it is off", "cause", err)
	}
	settings.Sample = sample
	return settings
}

func readInThrough(openView func(ctx context.Context, path, version string) (*os.File, error), passthrough func() bool) readin.Mount {
	open := func(ctx context.Context, path string, f model.File) (readin.Pages, error) {
		view, err := openView(ctx, path, f.Version)
		if err != nil {
			return nil, err
		}
		return pagecache.Of(view, f.Size)
	}
	return readin.Mount{Open: open, Passthrough: passthrough}
}

func (d *daemon) mountStatus() api.MountStatus {
	status := api.MountStatus{Mode: api.ModePassthrough, Keeper: d.Keeper}
	switch {
	case d.link != nil:
		kept := d.link.Status()
		status.Path = kept.Mount
		status.Reason = kept.NoPassthrough
		if !kept.Connected {
			status.Mode = api.ModeNone
			status.Reason = "the keeper has gone, and the mount with it; start `stoke keep`"
			return status
		}
	case d.mount != nil:
		status.Path = d.mount.Dir()
		status.Reason = d.mount.Features().NoPassthrough
	default:
		status.Mode = api.ModeNone
	}
	if status.Reason != "" {
		status.Mode = api.ModeFUSE
	}
	return status
}
