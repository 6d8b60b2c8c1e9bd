package main

import (
	"fmt"
	"net/url"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"stoke.dev/stoke/internal/node"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/secure"
)

func hintsCommand() *cobra.Command {
	var cfg node.HintsConfig
	cmd := &cobra.Command{
		Use:   "hints --listen ADDR",
		Short: "Run the placement hint service",
		Long: "Rank nodes by how soon each could have a model ready. It stores nothing: run as many\n" +
			"copies as you like, and give each daemon all of their URLs.",
		Example: "  stoke hints --listen :7070 --token-file /etc/stoke/token",
		Args:    takes(),
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&cfg.Listen, "listen", "127.0.0.1:7070", "the address to serve; any but loopback needs --token-file")
	serverSecretFlags(flags, &cfg.Secrets)
	flags.BoolVar(&cfg.Kubernetes, "kubernetes", false, "label nodes, and start the prefetch of bound pods, as this pod's service account")
	flags.StringVar(&cfg.Kubeconfig, "kubeconfig", "", "do the same from outside the cluster")
	config.Var(flags, &cfg.Labels, "labels", "auto|off", "auto", config.AutoOrOff,
		"off leaves nodes unlabelled, for use with the extender alone")
	flags.StringVar(&cfg.WebhookListen, "webhook-listen", "", "the address of the admission webhook, which adds node affinity to pods")
	flags.StringVar(&cfg.WebhookSecrets.Cert, "webhook-cert", "", "its TLS certificate")
	flags.StringVar(&cfg.WebhookSecrets.Key, "webhook-key", "", "its TLS key")
	logger := logFlags(flags)
	flags.String(config.FileFlag, "", "a YAML file with these names as its keys")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := cfg.Secrets.CheckAddress(cfg.Listen); err != nil {
			return usageError{err}
		}
		if cfg.WebhookListen != "" && cfg.WebhookSecrets.Cert == "" {
			return usagef("the API server calls a webhook only over TLS; pass --webhook-cert and --webhook-key")
		}
		if os.Getenv("GOGC") == "" {
			debug.SetGCPercent(50) // Nearly all of its heap is live, and would otherwise be doubled.
		}
		if os.Getenv("GOMEMLIMIT") == "" {
			debug.SetMemoryLimit(hintsHeapLimit(cfg))
		}
		cfg.Log = logger()
		return node.RunHints(cmd.Context(), cfg)
	}
	return cmd
}

// hintsHeapLimit is where the collector starts to work harder. It leaves room under
// 512 MiB for the program's own pages. The watches of a cluster come on top, since their
// size is the cluster's.
func hintsHeapLimit(cfg node.HintsConfig) int64 {
	const own, watches = 436 << 20, 256 << 20
	if cfg.Kubernetes || cfg.Kubeconfig != "" {
		return own + watches
	}
	return own
}

func clientSecretFlags(flags *pflag.FlagSet, files *secure.Files) {
	flags.StringVar(&files.Token, "token-file", "", "a file with the cluster's bearer token")
	flags.StringVar(&files.CA, "tls-ca", "", "the authority of the cluster's certificates (default: the system's)")
}

func serverSecretFlags(flags *pflag.FlagSet, files *secure.Files) {
	clientSecretFlags(flags, files)
	flags.StringVar(&files.Cert, "tls-cert", "", "serve --listen over TLS, with this certificate")
	flags.StringVar(&files.Key, "tls-key", "", "its key")
}

// parseURL also takes a bare host:port, as plain HTTP.
func parseURL(text string) (string, error) {
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	isHTTP := err == nil && (u.Scheme == "http" || u.Scheme == "https")
	if !isHTTP || u.Hostname() == "" || u.User != nil {
		return "", fmt.Errorf("it is not a plain http or https URL; write it like http://hints.example:7070")
	}
	return strings.TrimRight(text, "/"), nil
}
