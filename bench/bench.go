// Package bench measures model loads from outside, as a user would.
//
// Mount measures a running daemon. Compare runs Stoke and other tools against an
// embedded origin, beside the measured limits of the wire and the disk. Both read
// as real loaders do, in child processes, check the bytes, and give a Report.
package bench

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/bench/internal/loader"
)

// The states that a load can start from.
const (
	Cold      = "cold"       // Nothing is on this machine.
	Disk      = "disk"       // It is cached on disk, and not in memory.
	PageCache = "page-cache" // It is in the kernel's page cache.
	Memory    = "memory"     // It is resident in RAM. Only Mount measures this,
	GPU       = "gpu"        // and this.
)

// States are all of them, in the order that they are measured.
func States() []string { return []string{Cold, Disk, PageCache, Memory, GPU} }

// execPattern stands for the user's own loader.
const execPattern = "exec"

// Options say what to measure. The caller fills in every field but Exec, RealLoader and Rest.
type Options struct {
	Patterns []string
	States   []string
	Runs     int
	Timeout  time.Duration // For each run.
	Exec     string        // A shell command to time in place of Patterns. {} is the model's folder.
	Stoke    string        // The stoke binary, whose `bench worker` calls Work.
	Version  string
	Progress io.Writer // Gets a line for each run.

	RealLoader string        // A Python with transformers, whose from_pretrained is timed in place of Patterns.
	Rest       time.Duration // Before each cold run.
}

func (o Options) patterns() []string {
	if o.Exec != "" {
		return []string{execPattern}
	}
	if o.RealLoader != "" {
		return []string{realPattern}
	}
	return o.Patterns
}

func (o Options) wants(state string) bool { return slices.Contains(o.States, state) }

// limit bounds one run.
func (o Options) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, o.Timeout, fmt.Errorf("not done in %v; raise --timeout to wait longer", o.Timeout))
}

// Patterns gives the names of the ways of reading.
func Patterns() (names []string) {
	for _, p := range loader.Patterns {
		names = append(names, p.Name)
	}
	return names
}

// DescribePatterns says what each pattern does, one to a line.
func DescribePatterns() string {
	var text strings.Builder
	for _, p := range loader.Patterns {
		fmt.Fprintf(&text, "  %-16s %s\n", p.Name, p.Does)
	}
	return text.String()
}

// Work is the child process that reads.
func Work(in io.Reader, out io.Writer) error { return loader.Serve(in, out) }
