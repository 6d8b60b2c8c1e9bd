package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

const demoModel = "demo/llama"

type demoResult struct {
	Model       string  `json:"model"`
	TotalBytes  int64   `json:"total_bytes"`
	Mode        string  `json:"mode"`
	WireSeconds float64 `json:"wire_seconds"`
	ColdSeconds float64 `json:"cold_seconds"`
	WarmSeconds float64 `json:"warm_seconds"`
	OriginBytes int64   `json:"origin_bytes"`
}

func demoCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Show a cold and a warm start, with nothing else installed",
		Long: "Serve a generated model from an embedded S3 store as slow as a real one, mount it, and\n" +
			"read it twice, checking every byte. It cleans up after itself.",
		Args: takes(),
	}
	r := newReporter(cmd)
	var size int64
	config.Var(cmd.Flags(), &size, "size", "size", "1GiB", parseModelSize, "the size of the model")
	stay := cmd.Flags().Bool("stay", false, "keep the mount until Ctrl-C, to look around")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return runDemo(cmd.Context(), size, func(result demoResult, status api.Status, socket string) error {
			err := r.print(result, result.print)
			if *stay {
				fmt.Fprintf(os.Stderr, "\nTry these, then press Ctrl-C:\n  ls -l %s/%s\n  stoke status --socket %s\n",
					status.Mount.Path, demoModel, socket)
				<-cmd.Context().Done()
			}
			return err
		})
	}
	return cmd
}

func parseModelSize(text string) (int64, error) {
	size, err := units.ParseSize(text)
	if err == nil && (size < units.MiB || size > units.TiB) {
		err = fmt.Errorf("%q is not between 1MiB and 1TiB", text)
	}
	return size, err
}

func (r demoResult) print(w io.Writer) {
	speed := func(seconds float64) string { return units.Speed(float64(r.TotalBytes) / seconds) }
	fmt.Fprintf(w, "Cold start\t%.2f s\t%s\t%.2f times what the wire alone takes\n",
		r.ColdSeconds, speed(r.ColdSeconds), r.ColdSeconds/r.WireSeconds)
	fmt.Fprintf(w, "Warm start\t%.2f s\t%s\tfrom the cache, in %s mode\n", r.WarmSeconds, speed(r.WarmSeconds), r.Mode)
	fmt.Fprintf(w, "\nEvery byte was right, and the store sent %s in all.\n", units.Size(r.OriginBytes))
}

// runDemo runs the daemon as a child, because a process must not read its own mount.
func runDemo(ctx context.Context, size int64, report func(demoResult, api.Status, string) error) (err error) {
	store, err := s3stub.Start()
	if err != nil {
		return err
	}
	defer store.Close()
	files, shape := synth.Llama(synth.Spec{Size: size, Shards: 4}), s3stub.Typical
	store.PutModel(demoModel, files)
	store.SetShape(shape)
	fmt.Fprintf(os.Stderr, "An embedded S3 store holds %s, %s in %d files.\n"+
		"It takes %v to answer, and sends %s a connection and %s in all.\n\n",
		demoModel, units.Size(files.Size()), len(files), shape.FirstByte, units.Speed(float64(shape.PerConnection)),
		units.Speed(float64(shape.Total)))

	dir, err := os.MkdirTemp("", "stoke-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	self, err := os.Executable()
	if err != nil {
		return err
	}
	socket := filepath.Join(dir, "stoke.sock")
	serve := exec.Command(self, "serve", "--source", "s3://"+s3stub.Bucket, "--s3-endpoint", store.URL, "--cache-size", "100%",
		"--mount", filepath.Join(dir, "models"), "--cache-dir", filepath.Join(dir, "cache"), "--socket", socket)
	serve.Env = child.Environ(s3stub.Env...)
	daemon, err := child.Start(serve)
	if err != nil {
		return err
	}
	var status api.Status
	if err := daemon.Ready(ctx, func() (ok bool) { status, err = client.NewNode(socket).Status(ctx); return err == nil }); err != nil {
		_ = daemon.Stop() // Ready has the cause.
		return fmt.Errorf("start the daemon: %w", err)
	}
	defer func() { err = errors.Join(err, daemon.Stop()) }()

	result := demoResult{Model: demoModel, TotalBytes: files.Size(), Mode: status.Mount.Mode}
	result.WireSeconds = shape.FirstByte.Seconds() + float64(files.Size())/float64(shape.Total)
	for _, seconds := range []*float64{&result.ColdSeconds, &result.WarmSeconds} {
		began := time.Now()
		for _, name := range slices.Sorted(maps.Keys(files)) {
			if err := readAndCheck(ctx, filepath.Join(status.Mount.Path, demoModel, name), files[name]); err != nil {
				return err
			}
		}
		*seconds = time.Since(began).Seconds()
	}
	_, result.OriginBytes = store.Sent("")
	return report(result, status, socket)
}

func readAndCheck(ctx context.Context, path string, want synth.Content) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	buf := make([]byte, min(want.Size, units.MiB))
	for off := int64(0); off < want.Size && ctx.Err() == nil; off += int64(len(buf)) {
		got := buf[:min(int64(len(buf)), want.Size-off)]
		if _, err := io.ReadFull(f, got); err != nil {
			return err
		}
		if !want.Matches(got, off) {
			return fmt.Errorf("%s has wrong bytes at %d; please report this", path, off)
		}
	}
	return ctx.Err()
}
