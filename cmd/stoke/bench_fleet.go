package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/internal/sim/fleetsim"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

type simulation struct {
	Simulation bool               `json:"simulation"`
	Fleet      fleetsim.Fleet     `json:"fleet"`
	Requests   int                `json:"requests"`
	Outcomes   []fleetsim.Outcome `json:"outcomes"`
}

func fleetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "fleet",
		Short: "Simulate a fleet with no cache, with blind placement, and with Stoke",
		Long: `Replay replica requests over a simulated fleet, through Stoke's real scoring and eviction.

The trace is generated, or a CSV file of your own:

  time,model,size,duration,replicas
  0,llama/3.1-8b,16GB,15m,2
  42.5,qwen/32b,64GB,3600,1`,
		Args:        takes(),
		Annotations: map[string]string{noEnvironment: "yes"},
	}
	r := newReporter(cmd)
	out := simulation{Simulation: true}
	var requests, models, seed int
	var load float64
	var coldEngine, warmEngine time.Duration
	flags := cmd.Flags()
	flags.SortFlags = false
	file := flags.String("trace", "", "a CSV file of requests, in place of generated ones")
	config.Var(flags, &out.Fleet.Nodes, "nodes", "count", "32", config.Count(1, 10_000), "nodes in the fleet")
	config.Var(flags, &out.Fleet.GPUs, "gpus", "count", "8", config.Count(1, 256), "GPUs on each")
	config.Var(flags, &out.Fleet.CacheBytes, "cache-size", "size", "500GB", units.ParseSize, "each node's cache")
	config.Var(flags, &out.Fleet.NetworkSpeed, "network-speed", "speed", "400MB/s", units.ParseSpeed, "from the origin to each node")
	config.Var(flags, &out.Fleet.DiskSpeed, "disk-speed", "speed", "3GB/s", units.ParseSpeed, "of each node's disk")
	config.Var(flags, &out.Fleet.PeerSpeed, "peer-speed", "speed", "1.25GB/s", units.ParseSpeed, "from one node to another; 0 is no peers")
	config.Var(flags, &coldEngine, "engine-start", "duration", "79s", units.ParseDuration, "an engine's own start-up, without its weights")
	config.Var(flags, &warmEngine, "warm-engine-start", "duration", "48s", units.ParseDuration,
		"the same with a start cache; it follows --engine-start")
	config.Var(flags, &out.Fleet.StartCacheBytes, "start-cache-size", "size", "300MB", units.ParseSize, "of each model's; 0 is none")
	flags.Float64Var(&out.Fleet.GPUHourCost, "gpu-hour-cost", 2.5, "the price of one GPU for an hour")
	config.Var(flags, &requests, "requests", "count", "10000", config.Count(1, 1e6), "replicas to generate")
	config.Var(flags, &models, "models", "count", "200", config.Count(1, 1e6), "models to generate")
	config.Var(flags, &load, "load", "percent", "60%", parsePercent, "the share of GPUs that the generated trace keeps busy")
	config.Var(flags, &seed, "seed", "number", "1", config.Count(0, 1<<30), "of the generated trace")
	cmd.RunE = func(*cobra.Command, []string) error {
		tooSlow := min(out.Fleet.NetworkSpeed, out.Fleet.DiskSpeed, cmp.Or(out.Fleet.PeerSpeed, 1e6)) < 1e6
		isPrice := out.Fleet.GPUHourCost >= 0 && out.Fleet.GPUHourCost < 1e12 // NaN is not.
		if tooSlow || load < 0.01 || !isPrice {
			return usagef("speeds must be at least 1MB/s, --load at least 1%%, and --gpu-hour-cost a price")
		}
		if !flags.Changed("warm-engine-start") {
			warmEngine = (coldEngine / 79 * 48).Round(time.Millisecond)
		}
		if warmEngine > coldEngine || coldEngine > 24*time.Hour {
			return usagef("--engine-start must be at least --warm-engine-start, and at most 24h")
		}
		out.Fleet.ColdEngineSeconds = coldEngine.Seconds()
		out.Fleet.WarmEngineSeconds = warmEngine.Seconds()
		trace := fleetsim.Generate(requests, models, out.Fleet.Nodes*out.Fleet.GPUs, load, uint64(seed))
		if *file != "" {
			text, err := os.ReadFile(*file)
			if err != nil {
				return err
			}
			trace, err = fleetsim.ReadCSV(text)
			if err != nil {
				return fmt.Errorf("%s: %w", *file, err)
			}
		}
		out.Requests = len(trace)
		for _, policy := range []string{fleetsim.NoCache, fleetsim.Blind, fleetsim.Stoke} {
			out.Outcomes = append(out.Outcomes, fleetsim.Run(out.Fleet, trace, policy))
		}
		return r.print(out, out.print)
	}
	return cmd
}

func (s simulation) print(w io.Writer) {
	f := s.Fleet
	fmt.Fprintf(w, "This is a simulation, not a measurement: %s on %s of %s.\n"+
		"Each node has %s of cache, %s from the origin, %s from a peer and %s from disk.\n"+
		"An engine takes %.0f s besides its weights, or %.0f s with a start cache.\n\n",
		count(s.Requests, "replica"), count(f.Nodes, "node"), count(f.GPUs, "GPU"), units.Size(f.CacheBytes),
		units.Speed(float64(f.NetworkSpeed)), units.Speed(float64(f.PeerSpeed)), units.Speed(float64(f.DiskSpeed)),
		f.ColdEngineSeconds, f.WarmEngineSeconds)
	fmt.Fprintln(w, "POLICY\tSTART P50\tSTART P99\tFROM ORIGIN\tFROM PEERS\tSTART CACHE HITS\tGPU UTILISATION\tIDLE GPU HOURS\tIDLE COST")
	for _, o := range s.Outcomes {
		fmt.Fprintf(w, "%s\t%.1f s\t%.1f s\t%s\t%s\t%.0f%%\t%.1f%%\t%.1f\t%.2f\n", o.Policy, o.P50Seconds, o.P99Seconds,
			units.Size(o.OriginBytes), units.Size(o.PeerBytes), 100*o.WarmShare, 100*o.Utilisation, o.IdleHours, o.IdleCost)
	}
}
