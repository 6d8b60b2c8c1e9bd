package node

import (
	"context"
	"log/slog"
	"net/http"

	"stoke.dev/stoke/internal/cluster/hints"
	"stoke.dev/stoke/internal/cluster/kube"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/secure"
)

// HintsConfig is the hint service's settings. docs/cluster.md explains each.
type HintsConfig struct {
	Listen         string
	Secrets        secure.Files
	Kubernetes     bool
	Kubeconfig     string
	Labels         bool
	WebhookListen  string
	WebhookSecrets secure.Files
	Log            *slog.Logger
}

const maxHintsConns = 50_000

// RunHints serves hints until ctx ends.
func RunHints(ctx context.Context, cfg HintsConfig) error {
	service := hints.New(ctx)
	if cfg.Kubernetes || cfg.Kubeconfig != "" {
		cluster, err := kube.Connect(cfg.Kubeconfig, cfg.Log)
		if err != nil {
			return err
		}
		go cluster.Prefetch(ctx, service)
		if cfg.Labels {
			go cluster.Label(ctx, service)
		}
	}
	for _, server := range []struct {
		address string
		secrets secure.Files
		routes  func(*http.ServeMux, *secure.Credentials)
	}{
		{cfg.WebhookListen, cfg.WebhookSecrets, func(mux *http.ServeMux, _ *secure.Credentials) { mux.Handle(kube.WebhookRoute, kube.Webhook(service)) }},
		{cfg.Listen, cfg.Secrets, func(mux *http.ServeMux, creds *secure.Credentials) {
			service.Register(mux, creds.Require)
			mux.Handle(kube.ExtenderRoute, kube.Extender(service))
		}},
	} {
		if server.address == "" {
			continue
		}
		creds, err := secure.Load(server.secrets)
		if err != nil {
			return err
		}
		listener, err := creds.Listen(server.address)
		if err != nil {
			return err
		}
		mux := http.NewServeMux()
		server.routes(mux, creds)
		stop := httpjson.Serve(listener, httpjson.Routes(mux), maxHintsConns, cfg.Log)
		defer func() { _ = stop() }() // There is nothing to save.
		cfg.Log.Info("serving", "url", creds.Scheme()+"://"+listener.Addr().String())
	}
	<-ctx.Done()
	return nil
}
