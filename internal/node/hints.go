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

// The most connections. A node keeps one, and a second while it looks for peers.
const (
	maxHintsConns     = 6500
	maxHintsStrangers = 256
	maxWebhookConns   = 128
)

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
	if cfg.WebhookListen != "" {
		server := &hints.Server{MaxConns: maxWebhookConns + 1, MaxStrangers: maxWebhookConns, Log: cfg.Log}
		stop, err := serveHints(server, cfg.WebhookListen, cfg.WebhookSecrets, func(mux *http.ServeMux, _ *secure.Credentials) {
			mux.Handle(kube.WebhookRoute, kube.Webhook(service))
		})
		if err != nil {
			return err
		}
		defer stop()
	}
	if cfg.Listen != "" {
		server := &hints.Server{MaxConns: maxHintsConns, MaxStrangers: maxHintsStrangers, Log: cfg.Log}
		stop, err := serveHints(server, cfg.Listen, cfg.Secrets, func(mux *http.ServeMux, creds *secure.Credentials) {
			service.Register(mux, creds.Require)
			mux.Handle(kube.ExtenderRoute, kube.Extender(service))
		})
		if err != nil {
			return err
		}
		defer stop()
	}
	<-ctx.Done()
	return nil
}

func serveHints(
	server *hints.Server, address string, secrets secure.Files, addRoutes func(*http.ServeMux, *secure.Credentials),
) (stop func(), err error) {
	creds, err := secure.Load(secrets)
	if err != nil {
		return nil, err
	}
	listener, err := creds.Listen(address)
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	addRoutes(mux, creds)
	server.TokenBytes = len(creds.Token)
	closeServer := server.Serve(listener, httpjson.Routes(mux))
	server.Log.Info("serving", "url", creds.Scheme()+"://"+listener.Addr().String())
	return func() { _ = closeServer() }, nil // There is nothing to save.
}

// Secrets names what FillSecrets writes to.
type Secrets = kube.Secrets

// FillSecrets is kube.Cluster.FillSecrets, as this pod's service account.
func FillSecrets(ctx context.Context, names Secrets, log *slog.Logger) error {
	cluster, err := kube.Connect("", log)
	if err != nil {
		return err
	}
	return cluster.FillSecrets(ctx, names)
}
