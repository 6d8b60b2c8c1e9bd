package main

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/node"
	"stoke.dev/stoke/internal/server/hubserver"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

func serveCommand() *cobra.Command {
	var cfg node.Config
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the node daemon in the foreground",
		Long: `Mount the sources, and cache what is read.

Each flag is also STOKE_<NAME> in the environment, and a key in the --config file.
A flag beats the environment, which beats the file.`,
		Example: `  stoke serve --source s3://my-bucket/models
  stoke serve --source prod=s3://weights --source lab=file:///mnt/nfs/models --cache-size 500GiB
  stoke serve --source prod=gs://weights --source 'lab=s3://models?endpoint=https://minio.lab:9000&profile=lab'`,
		Args: takes(),
	}
	logger := serveFlags(cmd.Flags(), &cfg)
	cmd.SetFlagErrorFunc(withoutSource)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := node.CheckSources(cfg.Sources); err != nil {
			return usageError{err}
		}
		if cfg.NoMount && cfg.CSISocket != "" {
			return usagef("volumes need the mount; drop --no-mount or --csi-socket")
		}
		if cfg.NoMount && cfg.Keeper != "" {
			return usagef("a keeper is a mount; drop --no-mount or --keeper")
		}
		if cfg.Listen != "" {
			if err := cfg.Secrets.CheckAddress(cfg.Listen); err != nil {
				return usageError{err}
			}
		}
		for name, value := range map[string]string{"node": cfg.Name, "mount": cfg.Mount, "cache-dir": cfg.CacheDir, "socket": cfg.Socket} {
			if value == "" {
				return usagef("--%s is empty; give a value, or leave it out", name)
			}
		}
		if os.Getenv("GOMEMLIMIT") == "" {
			go limitHeap(cmd.Context())
		}
		hangups := make(chan os.Signal, 1)
		signal.Notify(hangups, syscall.SIGHUP)
		cfg.Version, cfg.Log, cfg.MountGiven, cfg.Reload, cfg.Reread = version(), logger(), cmd.Flags().Changed("mount"), hangups, reread
		if cmd.Flags().Lookup("s3-endpoint").Value.(*countedString).times > 1 {
			cfg.Log.Warn("--s3-endpoint is given more than once, and only the last counts; " +
				"give each source its own, like --source 'NAME=s3://bucket/prefix?endpoint=URL'")
		}
		return node.Run(cmd.Context(), cfg)
	}
	return cmd
}

// withoutSource keeps the flag parser from quoting a source that it refuses, which may hold a secret.
func withoutSource(_ *cobra.Command, err error) error {
	if invalid, ok := errors.AsType[*pflag.InvalidValueError](err); ok && invalid.GetFlag().Name == "source" {
		return fmt.Errorf("--source: %w", invalid.Unwrap())
	}
	return err
}

// A countedString is a string flag that knows how often it was given.
type countedString struct {
	value *string
	times int
}

func (s *countedString) Type() string   { return "string" }
func (s *countedString) String() string { return *s.value }

func (s *countedString) Set(text string) error {
	*s.value = text
	s.times++
	return nil
}

func serveFlags(flags *pflag.FlagSet, cfg *node.Config) (logger func() *slog.Logger) {
	flags.SortFlags = false
	host, _ := os.Hostname()
	config.URLsVar(flags, &cfg.Sources, "source", "[NAME=]URL", node.ParseSource,
		"s3://bucket/prefix, gs://bucket/prefix, az://account/container/prefix, hf://, hf://ORG or file:///folder, "+
			"with its own settings after a ?; named sources repeat, each a folder NAME, and SIGHUP reloads them")
	flags.StringVar(&cfg.Mount, "mount", defaultMount, "where to show the models; made if missing")
	flags.StringVar(&cfg.CacheDir, "cache-dir", defaultCacheDir(), "where to keep the records, and the bytes unless there is a --cache-disk")
	config.ListVar(flags, &cfg.CacheDisks, "cache-disk", "DIR", parseCacheDisk, "a folder for the bytes on one disk; it repeats")
	config.Var(flags, &cfg.CacheSize, "cache-size", "size", "80%", parseCacheSize,
		"the most disk to use, like 500GiB, or a share of the filesystem")
	config.Var(flags, &cfg.MinFree, "min-free", "size", "", parseMinFree,
		"what to leave free on each filesystem, or a share of it (default: 2%, and at most 256MiB)")
	flags.StringVar(&cfg.Socket, "socket", defaultSocket(), "the control socket")
	config.Var(flags, &cfg.SocketGroup, "socket-group", "NAME", "", node.ParseGroup,
		"the group whose members may use the socket (default: the daemon's own)")
	flags.Var(&countedString{value: &cfg.S3.Endpoint}, "s3-endpoint",
		"URL of an S3-compatible server, for sources with no endpoint of their own (default: the AWS SDK's setting)")
	flags.StringVar(&cfg.S3.Region, "s3-region", "", "the region to try first (default: the AWS SDK's setting, else us-east-1)")
	flags.BoolVar(&cfg.S3.Anonymous, "s3-anonymous", false, "send no credentials, for a public bucket")
	flags.BoolVar(&cfg.S3.VirtualHost, "s3-virtual-host", false, "address a custom endpoint as bucket.host, not host/bucket")
	flags.StringVar(&cfg.HFEndpoint, "hf-endpoint", "", "the Hugging Face Hub, or a mirror (default: HF_ENDPOINT, else the public Hub)")
	flags.StringVar(&cfg.Keeper, "keeper", "", "serve the mount of the \"stoke keep\" at this socket, so that it outlives the daemon")
	config.Var(flags, &cfg.KeeperTimeout, "keeper-timeout", "duration", "3s", parseTimeout, "how long a start waits for that keeper")
	config.NamesVar(flags, &cfg.Models, "models", "MODEL", parseModel,
		"keep a model mirrored and pinned, following its revisions; it repeats, and SIGHUP reloads it")
	config.TreeVar(flags, &cfg.Tenants, "tenants", tenant.Read, "a YAML file of tenants, with their quotas and roles; SIGHUP reloads it")
	config.Var(flags, &cfg.MetadataTTL, "metadata-ttl", "duration", "60s", units.ParseDuration, "how long a listing is trusted")
	config.Var(flags, &cfg.ReadTimeout, "read-timeout", "duration", "30s", parseTimeout,
		"how long a read waits on a source that sends nothing")
	config.Var(flags, &cfg.Prefetch, "prefetch", "auto|off", "auto", config.AutoOrOff, "fetch the rest of a checkpoint that is being loaded")
	config.Var(flags, &cfg.Passthrough, "passthrough", "auto|off", "auto", config.AutoOrOff, "let the kernel read complete files by itself")
	config.Var(flags, &cfg.MaxConnections, "max-connections", "count", "128", config.Count(1, 512),
		"the most requests in flight; the number used adapts to the wire")
	config.Var(flags, &cfg.MaxBandwidth, "max-bandwidth", "speed", "", units.ParseSpeed,
		"cap on pulls and prefetch, like 200MB/s; waiting readers are never capped")
	config.Var(flags, &cfg.Scrub.Every, "scrub-interval", "duration", "7d", parseInterval,
		"how often each cached byte is read back to find rot, or off")
	config.Var(flags, &cfg.Scrub.Speed, "scrub-speed", "speed", "50MB/s", parseScrubSpeed, "how fast the scrub reads")
	flags.StringVar(&cfg.Name, "node", host, "this node's name")
	config.ListVar(flags, &cfg.Hints, "hints", "URL", parseURL, "a hint service to report to; it repeats")
	flags.StringVar(&cfg.Listen, "listen", "",
		"a TCP address for the status page, metrics, peers and Hub clients; any but loopback needs --token-file")
	config.Var(flags, &cfg.Advertise, "advertise", "URL", "", parseURL,
		"where peers reach --listen (default: the address that reports come from)")
	config.Var(flags, &cfg.Peers, "peers", "auto|off", "auto", config.AutoOrOff, "fill from other nodes before the source, and serve them")
	serverSecretFlags(flags, &cfg.Secrets)
	flags.StringVar(&cfg.ReaderTokenFile, "reader-token-file", "",
		"a file with a token that can only read, for Hub clients and the status page")
	config.ListVar(flags, &cfg.HubAliases, "hub-alias", "ID=PATH", hubserver.ParseAlias,
		"the path under the mount that Hub clients get for a repo, an organisation or *; it repeats")
	config.Var(flags, &cfg.MemorySize, "memory-size", "size", "25%", units.ParseShare,
		"the most RAM for resident models, or a share of what the machine and the cgroup allow")
	config.Var(flags, &cfg.GPUs, "gpus", "auto|off", "auto", config.AutoOrOff, "off never opens the NVIDIA driver")
	config.Var(flags, &cfg.GPUMemory, "gpu-memory", "size", "80%", units.ParseShare,
		"the most of each GPU for resident models, or a share of it")
	flags.BoolVar(&cfg.NoMount, "no-mount", false, "mount nothing; serve only pulls, peers and attaches")
	config.Var(flags, &cfg.GPUSlots, "gpu-slots", "count", "1", config.Count(1, 1000),
		"replicas that may share each whole GPU, by time-slicing or MPS")
	flags.StringVar(&cfg.CSISocket, "csi-socket", "", "serve the CSI driver on this socket")
	logger = logFlags(flags)
	flags.String(config.FileFlag, "", "a YAML file with these names as its keys")
	return logger
}

// reread takes the settings afresh, from the same command line and environment.
func reread() (node.Reloadable, error) {
	var cfg node.Config
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	serveFlags(flags, &cfg)
	err := flags.Parse(os.Args[1:])
	if err == nil {
		err = config.Apply(flags)
	}
	if err == nil {
		err = node.CheckSources(cfg.Sources) // A file that is half written has none.
	}
	return cfg.Reloadable, err
}

func parseModel(text string) (string, error) {
	name := path.Clean("/" + text)
	leavesMount := slices.Contains(strings.Split(text, "/"), "..")
	isPatternOrURL := strings.Contains(text, "*") || strings.Contains(text, "://")
	if name == "/" || leavesMount || isPatternOrURL {
		return "", fmt.Errorf("%q is not a model; list each by its path under the mount, like llama/3.1-8b", text)
	}
	return text, nil
}

func parseScrubSpeed(text string) (int64, error) {
	speed, err := units.ParseSpeed(text)
	if err == nil && speed < 1e6 {
		err = fmt.Errorf("%q is less than 1MB/s; to have no scrub, pass --scrub-interval off", text)
	}
	return speed, err
}

func parseInterval(text string) (time.Duration, error) {
	if on, err := config.Bool(text); err == nil && !on {
		return 0, nil
	}
	return parseTimeout(text)
}

func parseCacheSize(text string) (units.Share, error) {
	share, err := units.ParseShare(text)
	if err == nil && share.Percent == 0 && share.Bytes < units.MiB {
		err = fmt.Errorf("%q is less than 1MiB; a number alone means bytes, so write it like 500GiB", text)
	}
	return share, err
}

func parseMinFree(text string) (*units.Share, error) {
	share, err := units.ParseShare(text)
	if err == nil && share.Bytes > 0 && share.Bytes < units.MiB {
		err = fmt.Errorf("%q is less than 1MiB; a number alone means bytes, so write it like 15%% or 50GiB", text)
	}
	return &share, err
}

func parseTimeout(text string) (time.Duration, error) {
	d, err := units.ParseDuration(text)
	if err == nil && d < 100*time.Millisecond {
		err = fmt.Errorf("%q is too short; the least is 100ms", text)
	}
	return d, err
}

// logFlags adds a server's log flags. Call the result once they are parsed.
func logFlags(flags *pflag.FlagSet) func() *slog.Logger {
	var level, format string
	config.Var(flags, &level, "log-level", "level", "info", config.OneOf("debug", "info", "warn", "error"), "debug, info, warn or error")
	config.Var(flags, &format, "log-format", "text|json", "text", config.OneOf("text", "json"), "the form of log lines")
	return func() *slog.Logger {
		var least slog.Level
		_ = least.UnmarshalText([]byte(level)) // The flag admits only valid ones.
		opts := &slog.HandlerOptions{Level: least}
		if format == "json" {
			return slog.New(slog.NewJSONHandler(os.Stderr, opts))
		}
		return slog.New(slog.NewTextHandler(os.Stderr, opts))
	}
}

func parseCacheDisk(dir string) (string, error) {
	if dir == "" {
		return "", errors.New("it is empty; give a folder")
	}
	return dir, nil
}
