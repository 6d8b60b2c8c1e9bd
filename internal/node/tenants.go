package node

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/engine/usage"
	"stoke.dev/stoke/internal/server/metrics"
	"stoke.dev/stoke/internal/util/secure"
	"stoke.dev/stoke/internal/util/units"
)

// Reloadable is the settings that can change while a daemon runs.
type Reloadable struct {
	SourceConfig
	Models  []string
	Tenants *tenant.Table // May be nil.
}

func (d *daemon) prepareAccess() (err error) {
	d.guard.ClusterToken = d.creds.Token
	if d.ReaderTokenFile != "" {
		d.guard.ReaderToken, err = secure.ReadToken(d.ReaderTokenFile)
		if err != nil {
			return fmt.Errorf("--reader-token-file: %w", err)
		}
		if d.guard.ReaderToken == d.creds.Token {
			return errors.New("the reader's token is the cluster's; make another with `openssl rand -hex 32`")
		}
	}
	d.ledger, err = usage.Open(filepath.Join(d.CacheDir, "usage"), d.Log)
	if err != nil {
		return err
	}
	return d.setTenants(d.Tenants)
}

func (d *daemon) setTenants(t *tenant.Table) error {
	if t == nil {
		t = &tenant.Table{}
	}
	if limit := d.cache.Limit(); t.Reserved(limit) > limit {
		return fmt.Errorf("the tenants' cache quotas come to more than the cache's %s; lower them, or raise --cache-size", units.Size(limit))
	}
	if d.creds.Token != "" && t.Token(d.creds.Token) != nil {
		return errors.New("a tenant's token is the cluster's; make another with `openssl rand -hex 32`")
	}
	d.guard.SetTenants(t)
	return nil
}

// socketMode lets in the daemon's user and the socket's group. With tenants it lets in all, and the
// guard goes by their user.
func (d *daemon) socketMode() fs.FileMode {
	if len(d.guard.Tenants().Tenants) > 0 {
		return 0o666
	}
	return 0o660
}

func (d *daemon) mirror(models []string) error {
	return d.service.Mirror(models, max(d.MetadataTTL, time.Second))
}

// reload changes nothing unless all of the new settings are good.
func (d *daemon) reload() {
	notify(systemd.SdNotifyReloading)
	status := "serving; the last reload failed, and the log says why"
	defer func() { notifyReady(status) }()
	next, err := d.Reread()
	if err == nil {
		err = checkModels(next.Models)
	}
	if err == nil {
		_, err = d.service.Paths(next.Models)
	}
	var sources *sourceSet
	if err == nil {
		sources, err = d.reopenSources(next.SourceConfig)
	}
	if err == nil {
		err = d.setTenants(next.Tenants)
	}
	if err != nil {
		d.Log.Error("did not reload the config; the last good one stands", "cause", err)
		return
	}
	d.useSources(sources)
	err = errors.Join(os.Chmod(d.Socket, d.socketMode()), d.mirror(next.Models))
	if err != nil {
		d.Log.Error("reloaded the config only in part", "cause", err)
		return
	}
	status = "serving"
	d.Log.Info("reloaded the sources, models and tenants; other settings need a restart",
		"sources", len(next.Sources), "models", len(next.Models), "tenants", len(d.guard.Tenants().Tenants))
}

// observer charges what the store does to each model's tenant.
type observer struct {
	*metrics.Node
	d *daemon
}

func (o observer) Started(model string) {
	o.d.ledger.Add(time.Now(), o.d.guard.Tenants().Owner(model).Name, usage.Record{Starts: 1})
}

func (o observer) Fetched(tenant string, bytes int64, fromPeer bool) {
	r := usage.Record{FetchedBytes: bytes}
	if fromPeer {
		r.PeerBytes = bytes
	}
	o.d.ledger.Add(time.Now(), tenant, r)
}
