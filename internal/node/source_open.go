package node

// How sources are opened, at the start and at each reload.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/catalog"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/az"
	"stoke.dev/stoke/internal/origin/file"
	"stoke.dev/stoke/internal/origin/gs"
	"stoke.dev/stoke/internal/origin/hf"
	"stoke.dev/stoke/internal/origin/s3"
)

// SourceConfig is the sources, and the defaults of their settings.
type SourceConfig struct {
	Sources    []Source
	S3         s3.Options
	HFEndpoint string
}

// A sourceSet is a SourceConfig that has been opened. It never changes.
type sourceSet struct {
	SourceConfig
	roots []catalog.Root // Of Sources, in their order.
}

func (set *sourceSet) status() (list []api.Source) {
	for _, s := range set.Sources {
		list = append(list, api.Source{Name: s.Name, URL: s.URL})
	}
	return list
}

// unchanged gives the open source that has all of these settings, or nil. To keep it keeps its connections.
func (set *sourceSet) unchanged(s Source, cfg SourceConfig) origin.Source {
	if set == nil || set.S3 != cfg.S3 || set.HFEndpoint != cfg.HFEndpoint {
		return nil
	}
	i := slices.IndexFunc(set.Sources, func(old Source) bool { return old.Name == s.Name && old.URL == s.URL })
	if i < 0 {
		return nil
	}
	return set.roots[i].Source
}

// openSources sends no request.
func (d *daemon) openSources(ctx context.Context, cfg SourceConfig) (*sourceSet, error) {
	set := &sourceSet{SourceConfig: cfg}
	for _, s := range cfg.Sources {
		if s.Name == "url" {
			d.Log.Warn("a source is named url, so its models are in that folder; to have them at the top, write `source: URL`")
		}
		var err error
		opened := d.sources.Load().unchanged(s, cfg)
		if opened == nil {
			opened, err = d.openSource(ctx, s, cfg)
		}
		if err != nil && s.Name != "" {
			err = fmt.Errorf("the source %q: %w", s.Name, err)
		}
		if err != nil {
			return nil, err
		}
		set.roots = append(set.roots, catalog.Root{Name: s.Name, Source: opened})
	}
	return set, nil
}

func (d *daemon) openSource(ctx context.Context, s Source, cfg SourceConfig) (origin.Source, error) {
	own := s.settings
	switch s.scheme {
	case "file":
		return file.New(s.path, d.Log), nil
	case "hf":
		endpoint := cmp.Or(own["endpoint"], cfg.HFEndpoint, os.Getenv("HF_ENDPOINT"), hf.DefaultEndpoint)
		hub, err := hf.New(endpoint, s.host, d.ReadTimeout)
		if err == nil && isSelf(endpoint, d.Listen) {
			err = fmt.Errorf("the Hub's endpoint %s is this daemon itself; HF_ENDPOINT is for its clients, so pass it --hf-endpoint %s",
				endpoint, hf.DefaultEndpoint)
		}
		return hub, err
	case "gs":
		return gs.New(s.host, s.path, gs.Options{
			Endpoint: own["endpoint"], CredentialsFile: own["credentials-file"], Anonymous: own.isOn("anonymous", false), Patience: d.ReadTimeout,
		}), nil
	case "az":
		container, prefix := s.container()
		return az.New(s.host, container, prefix, az.Options{
			Endpoint: own["endpoint"], CredentialsFile: own["credentials-file"], Anonymous: own.isOn("anonymous", false), Patience: d.ReadTimeout,
		}), nil
	}
	opts := s.s3Options(cfg.S3)
	opts.Patience = d.ReadTimeout
	return s3.New(ctx, s.host, s.path, opts)
}

// container splits the path of an az:// source.
func (s Source) container() (name, prefix string) {
	name, prefix, _ = strings.Cut(strings.TrimPrefix(s.path, "/"), "/")
	return name, prefix
}

func (s Source) s3Options(defaults s3.Options) s3.Options {
	own := s.settings
	needsKeys := own["profile"] != "" || own.isOn("requester-pays", false)
	return s3.Options{
		Endpoint:      own.text("endpoint", defaults.Endpoint),
		Region:        own.text("region", defaults.Region),
		Profile:       own["profile"],
		Anonymous:     own.isOn("anonymous", defaults.Anonymous && !needsKeys),
		VirtualHost:   own.isOn("virtual-host", defaults.VirtualHost),
		RequesterPays: own.isOn("requester-pays", false),
		OwnEndpoint:   own.has("endpoint"),
		OwnAnonymous:  own.has("anonymous"),
	}
}

// reopenSources checks and opens the sources of a reload. It changes nothing.
func (d *daemon) reopenSources(cfg SourceConfig) (*sourceSet, error) {
	wasWhole := d.sources.Load().Sources[0].Name == ""
	if isWhole := cfg.Sources[0].Name == ""; isWhole != wasWhole {
		return nil, errors.New("to change between one unnamed source and named ones renames every model; restart the daemon for that")
	}
	mount, err := filepath.Abs(d.Mount)
	if err != nil {
		return nil, err
	}
	err = cmp.Or(checkSourceCount(cfg.Sources), checkSharesApart(cfg.Sources, mount))
	if err != nil {
		return nil, err
	}
	return d.openSources(context.Background(), cfg)
}

func (d *daemon) useSources(set *sourceSet) {
	d.catalog.SetRoots(set.roots)
	d.sources.Store(set)
}

// checkSharesApart refuses a source that would have the daemon wait on its own mount.
func checkSharesApart(sources []Source, mount string) error {
	for _, s := range sources {
		if s.scheme == "file" && (inside(s.path, mount) || inside(mount, s.path)) {
			return fmt.Errorf("the mount %s and the source %s are inside one another; choose a --mount outside the source", mount, s.path)
		}
	}
	return nil
}
