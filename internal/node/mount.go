package node

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/server/keeper"
)

// joinKeeper comes before the cache is opened, and takes the keeper's mount point.
func (d *daemon) joinKeeper(ctx context.Context) (err error) {
	d.link, err = keeper.Dial(ctx, d.Keeper, d.Log)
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

func (d *daemon) startMount() (err error) {
	if d.NoMount {
		return nil
	}
	settings := fusefs.Settings{FolderTTL: d.MetadataTTL}
	if d.Passthrough {
		settings.Sample, err = os.Open(d.cache.SampleFile())
		if err != nil {
			return err
		}
		d.onStop(settings.Sample.Close)
	}
	var started atomic.Bool
	files := backend{d.store, d.cache, func() bool { return started.Load() && d.mountStatus().Mode == api.ModePassthrough }}
	defer started.Store(true)
	if d.link != nil {
		d.onStop(d.link.Close) // Again, so that it stops before the store would fail its calls.
		d.link.Serve(files, settings)
		return nil
	}
	mount, err := fusefs.New(d.Mount, files, fusefs.Options{CacheDir: d.CacheDir, Log: d.Log})
	if err == nil {
		mount.Configure(settings)
		d.mount = mount
		d.onStop(mount.Unmount)
	}
	return err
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
