package main

import (
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"stoke.dev/stoke/internal/config"
	"stoke.dev/stoke/internal/node"
	"stoke.dev/stoke/internal/units"
)

// heapLimit makes the collector work harder as the heap nears it. The daemon's
// live data is far smaller: bytes stream through it into the cache's files.
const heapLimit = 192 << 20

func serveCommand() *cobra.Command {
	var cfg node.Config
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the node daemon in the foreground",
		Long: `Mount the sources, and cache what is read.

Each flag is also STOKE_<NAME> in the environment, and a key in the --config file.
A flag beats the environment, which beats the file.`,
		Example: `  stoke serve --source s3://my-bucket/models
  stoke serve --source prod=s3://weights --source lab=file:///mnt/nfs/models --cache-size 500GiB`,
		Args: takes(),
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	host, _ := os.Hostname()
	config.ListVar(flags, &cfg.Sources, "source", "[NAME=]URL", node.ParseSource, "s3://bucket/prefix or file:///folder; named sources repeat, each a folder NAME")
	flags.StringVar(&cfg.Mount, "mount", defaultMount, "where to show the models; made if missing")
	flags.StringVar(&cfg.CacheDir, "cache-dir", defaultCacheDir(), "where to keep their bytes")
	config.Var(flags, &cfg.CacheSize, "cache-size", "size", "80%", parseCacheSize, "the most disk to use, like 500GiB, or a share of the filesystem")
	flags.StringVar(&cfg.Socket, "socket", defaultSocket(), "the control socket")
	flags.StringVar(&cfg.S3.Endpoint, "s3-endpoint", "", "URL of an S3-compatible server (default: the AWS SDK's setting)")
	flags.StringVar(&cfg.S3.Region, "s3-region", "", "the bucket's region (default: the AWS SDK's setting, else us-east-1)")
	flags.BoolVar(&cfg.S3.Anonymous, "s3-anonymous", false, "send no credentials, for a public bucket")
	flags.BoolVar(&cfg.S3.VirtualHost, "s3-virtual-host", false, "address a custom endpoint as bucket.host, not host/bucket")
	config.Var(flags, &cfg.MetadataTTL, "metadata-ttl", "duration", "60s", units.ParseDuration, "how long a listing is trusted")
	config.Var(flags, &cfg.ReadTimeout, "read-timeout", "duration", "30s", parseTimeout, "how long a read waits on a source that sends nothing")
	config.Var(flags, &cfg.Prefetch, "prefetch", "auto|off", "auto", config.AutoOrOff, "fetch the rest of a checkpoint that is being loaded")
	config.Var(flags, &cfg.Passthrough, "passthrough", "auto|off", "auto", config.AutoOrOff, "let the kernel read complete files by itself")
	config.Var(flags, &cfg.MaxConnections, "max-connections", "count", "128", config.Count(1, 512), "the most requests in flight; the number used adapts to the wire")
	config.Var(flags, &cfg.MaxBandwidth, "max-bandwidth", "speed", "", units.ParseSpeed, "cap on pulls and prefetch, like 200MB/s; waiting readers are never capped")
	flags.StringVar(&cfg.Name, "node", host, "this node's name")
	config.ListVar(flags, &cfg.Hints, "hints", "URL", parseURL, "a hint service to report to; it repeats")
	flags.StringVar(&cfg.Listen, "listen", "", "a TCP address for health checks and peers; any but loopback needs --token-file")
	config.Var(flags, &cfg.Advertise, "advertise", "URL", "", parseURL, "where peers reach --listen (default: the address that reports come from)")
	config.Var(flags, &cfg.Peers, "peers", "auto|off", "auto", config.AutoOrOff, "fill from other nodes before the source, and serve them")
	serverSecretFlags(flags, &cfg.Secrets)
	config.Var(flags, &cfg.MemorySize, "memory-size", "size", "25%", units.ParseShare, "the most RAM for resident models, or a share of it")
	config.Var(flags, &cfg.GPUMemory, "gpu-memory", "size", "80%", units.ParseShare, "the most of each GPU for resident models, or a share of it")
	flags.BoolVar(&cfg.NoMount, "no-mount", false, "mount nothing; serve only pulls, peers and attaches")
	config.Var(flags, &cfg.GPUSlots, "gpu-slots", "count", "1", config.Count(1, 1000), "replicas that may share each whole GPU, by time-slicing or MPS")
	flags.StringVar(&cfg.CSISocket, "csi-socket", "", "serve the CSI driver on this socket")
	logger := logFlags(flags)
	flags.String(config.FileFlag, "", "a YAML file with these names as its keys")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := node.CheckSources(cfg.Sources); err != nil {
			return usageError{err}
		}
		if cfg.NoMount && cfg.CSISocket != "" {
			return usagef("volumes need the mount; drop --no-mount or --csi-socket")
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
			debug.SetMemoryLimit(heapLimit)
		}
		cfg.Version, cfg.Log = version(), logger()
		return node.Run(cmd.Context(), cfg)
	}
	return cmd
}

func parseCacheSize(text string) (units.Share, error) {
	share, err := units.ParseShare(text)
	if err == nil && share.Percent == 0 && share.Bytes < units.MiB {
		err = fmt.Errorf("%q is less than 1MiB; a number alone means bytes, so write it like 500GiB", text)
	}
	return share, err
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
