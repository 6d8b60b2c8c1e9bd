package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/bench"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

func benchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench MODEL",
		Short: "Measure cold and warm starts",
		Long: `Measure loads of a model through the running daemon: cold, from disk and from the page
cache. For the cold runs it evicts that checkpoint, unless it is pinned or in use.

The patterns read as real loaders do:
` + bench.DescribePatterns(),
		Example: `  stoke bench llama/3.1-8b --pattern transformers --html report.html
  stoke bench llama/3.1-8b --exec 'python load.py {}'
  stoke bench compare`,
		Args: takes("MODEL"),
	}
	r := newRemote(cmd)
	b := newBenchFlags(cmd, r.reporter, "safetensors")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return b.run(func(opts bench.Options) (*bench.Report, error) {
			return bench.Mount(cmd.Context(), r.node(), args[0], opts)
		})
	}
	cmd.AddCommand(compareCommand(), benchStartCommand(), fleetCommand(), &cobra.Command{
		Use: "worker", Hidden: true, Args: takes(),
		RunE: func(*cobra.Command, []string) error { return bench.Work(os.Stdin, os.Stdout) },
	})
	return cmd
}

// benchFlags are those that every measurement takes.
type benchFlags struct {
	*reporter
	opts           bench.Options
	html, baseline string
	tolerance      float64
}

func newBenchFlags(cmd *cobra.Command, r *reporter, patterns string) *benchFlags {
	b := &benchFlags{reporter: r}
	flags := cmd.Flags()
	flags.SortFlags = false
	config.Var(flags, &b.opts.Patterns, "pattern", "names", patterns, someOf(bench.Patterns()), "ways of reading, separated by commas, or all")
	config.Var(flags, &b.opts.States, "state", "names", "cold,disk,page-cache", someOf(bench.States()),
		"cold, disk, page-cache, memory or gpu, separated by commas, or all")
	config.Var(flags, &b.opts.Runs, "runs", "count", "3", config.Count(1, 1000), "how often to run each")
	config.Var(flags, &b.opts.Timeout, "timeout", "duration", "10m", parseTimeout, "the limit on each run")
	config.Var(flags, &b.opts.Rest, "rest", "duration", "6s", units.ParseDuration, "the pause before each cold run")
	flags.StringVar(&b.opts.RealLoader, "real-loader", "", "time transformers' from_pretrained in this Python, in place of the patterns")
	flags.StringVar(&b.opts.Exec, "exec", "", "time this shell command in place of the patterns; {} is the model's folder")
	flags.StringVar(&b.html, "html", "", "also write a page with charts to this file")
	flags.StringVar(&b.baseline, "baseline", "", "fail if Stoke is slower than in this earlier --json output")
	config.Var(flags, &b.tolerance, "tolerance", "percent", "10%", parsePercent, "how much slower than the baseline is still no regression")
	return b
}

func someOf(all []string) func(string) ([]string, error) {
	return func(text string) (chosen []string, err error) {
		for word := range strings.SplitSeq(text, ",") {
			word, err = config.OneOf(append(slices.Clone(all), "all")...)(word)
			if err != nil {
				return nil, err
			} else if word == "all" {
				return all, nil
			} else if !slices.Contains(chosen, word) {
				chosen = append(chosen, word)
			}
		}
		return chosen, nil
	}
}

func parsePercent(text string) (float64, error) {
	number, isPercent := strings.CutSuffix(strings.TrimSpace(text), "%")
	n, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil || !isPercent || !(n >= 0) {
		return 0, fmt.Errorf("%q is not a percentage; write it like 10%%", text)
	}
	return n / 100, nil
}

// run checks the files first, so that a typo does not cost a long measurement.
func (b *benchFlags) run(measure func(bench.Options) (*bench.Report, error)) (err error) {
	var old *bench.Report
	if b.baseline != "" {
		old, err = bench.ReadReport(b.baseline)
		if err != nil {
			return err
		}
	}
	if b.html != "" {
		if err := unix.Access(filepath.Dir(b.html), unix.W_OK); err != nil {
			return fmt.Errorf("cannot write %s: %w; choose another --html", b.html, err)
		}
	}
	b.opts.Stoke, err = os.Executable()
	if err != nil {
		return err
	}
	b.opts.Version, b.opts.Progress = version(), os.Stderr
	report, err := measure(b.opts)
	if err != nil {
		return err
	}
	err = b.print(report, report.WriteTable)
	if b.html != "" {
		var page bytes.Buffer
		err = errors.Join(err, report.WriteHTML(&page), os.WriteFile(b.html, page.Bytes(), 0o644))
	}
	err = cmp.Or(err, report.Err())
	if err == nil && old != nil {
		return report.Regressions(old, b.tolerance)
	}
	return err
}
