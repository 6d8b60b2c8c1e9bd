package main

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/bench"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

func compareCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "compare",
		Short: "Measure Stoke beside other tools, the wire and the disk",
		Long: `Serve a generated model from an embedded S3 origin, and load it through Stoke and through
each peer in turn. It needs no daemon, and cleans up every mount and cache.

The presets rclone, s3fs, geesefs, mountpoint and s5cmd are used when they are on PATH.
Name any other tool in a --peers-file:

  peers:
    - rclone
    - name: aws
      download: aws s3 sync --endpoint-url {endpoint} s3://{bucket}/{model} {dir}
    - name: myfs
      mount: myfs --foreground --url {endpoint} --cache {cache} {bucket} {mount}`,
		Example: `  stoke bench compare --state cold --pattern all --html report.html
  stoke bench compare --stall-every 50 --peers none
  stoke bench compare --first-byte 0 --connection-speed 0 --total-speed 0`,
		Args:        takes(),
		Annotations: map[string]string{noEnvironment: "yes"},
	}
	b := newBenchFlags(cmd, newReporter(cmd), "safetensors,transformers")
	var setup bench.Setup
	flags := cmd.Flags()
	presets := flags.String("peers", "all", "presets, separated by commas, or all, or none")
	file := flags.String("peers-file", "", "a YAML file of peers, in place of --peers")
	config.Var(flags, &setup.Size, "size", "size", "2GiB", parseModelSize, "the size of the model")
	config.Var(flags, &setup.Shards, "shards", "count", "4", config.Count(1, 1000), "how many files it is in")
	config.Var(flags, &setup.Format, "format", "name", "safetensors", config.OneOf("safetensors", "gguf"), "safetensors or gguf")
	config.Var(flags, &setup.Objects, "objects", "count", "0", config.Count(0, 900_000), "other objects in the bucket")
	config.Var(flags, &setup.FirstByte, "first-byte", "duration", "30ms", units.ParseDuration, "the origin's delay before each answer")
	config.Var(flags, &setup.PerConnection, "connection-speed", "speed", "80MB/s", units.ParseSpeed,
		"its speed for each connection; 0 is no limit")
	config.Var(flags, &setup.Total, "total-speed", "speed", "400MB/s", units.ParseSpeed, "its speed in all; 0 is no limit")
	config.Var(flags, &setup.StallEvery, "stall-every", "count", "0", config.Count(0, 1e9), "stall one request in this many")
	config.Var(flags, &setup.StallFor, "stall-for", "duration", "2s", units.ParseDuration, "how long a stall lasts")
	flags.BoolVar(&setup.WhilePulling, "while-pulling", false, "have Stoke pull another model during its cold runs")
	flags.BoolVar(&setup.TLS, "tls", false, "have the origin serve over TLS")
	flags.BoolVar(&setup.Keeper, "keeper", false, "read Stoke through a keeper")
	flags.StringVar(&setup.StokeFlags, "stoke-flags", "", "more flags for the daemon under test")
	flags.StringVar(&setup.Dir, "dir", "/var/tmp", "a folder on the disk to measure")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if *file != "" {
			setup.Peers, err = bench.ReadPeers(*file)
		} else {
			names := strings.FieldsSeq(strings.ToLower(strings.ReplaceAll(*presets, ",", " ")))
			setup.Peers, err = bench.Presets(slices.Compact(slices.Sorted(names))...)
		}
		if err != nil {
			return usageError{err}
		}
		return b.run(func(opts bench.Options) (*bench.Report, error) { return bench.Compare(cmd.Context(), setup, opts) })
	}
	return cmd
}
