package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"time"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/util/backoff"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the node's totals and transfers",
		Example: `  stoke serve --source s3://my-bucket/models &
  stoke status --wait 30s`,
		Args: takes(),
	}
	r := newRemote(cmd)
	var wait time.Duration
	config.Var(cmd.Flags(), &wait, "wait", "duration", "", units.ParseDuration,
		"first wait up to this long for the daemon to answer and serve its mount")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var s api.Status
		var err error
		if wait > 0 {
			s, err = awaitReady(cmd, r, wait)
		} else {
			s, err = r.node().Status(cmd.Context())
		}
		if err != nil {
			return err
		}
		return r.print(s, func(w io.Writer) { printStatus(w, s) })
	}
	return cmd
}

// awaitReady asks until the daemon is ready, or refuses the caller.
func awaitReady(cmd *cobra.Command, r *remote, limit time.Duration) (api.Status, error) {
	ctx, cancel := context.WithTimeout(cmd.Context(), limit)
	defer cancel()
	cause := fmt.Errorf("the daemon at %s does not answer; see its log", r.socket)
	pauses := backoff.Policy{First: 20 * time.Millisecond, Most: 100 * time.Millisecond}
	for failures := 1; ctx.Err() == nil; failures++ {
		if !cmd.Flags().Changed("socket") {
			r.socket = findSocket() // A daemon that is starting has not made its socket yet.
		}
		s, err := readyStatus(ctx, r.node())
		_, refused := errors.AsType[*api.Error](err)
		if err == nil || refused {
			return s, err
		}
		if ctx.Err() == nil {
			cause = err
		}
		backoff.Sleep(ctx, pauses.Pause(failures))
	}
	return api.Status{}, cmp.Or(cmd.Context().Err(), fmt.Errorf("not ready after %v: %w", limit, cause))
}

// readyStatus fails while a daemon has lost its keeper. One with --no-mount is ready once it answers.
func readyStatus(ctx context.Context, node *client.Node) (api.Status, error) {
	s, err := node.Status(ctx)
	if err != nil {
		return s, err
	}
	if s.Mount.Path != "" && s.Mount.Mode == api.ModeNone {
		return s, fmt.Errorf("the mount %s is not being served: %s", s.Mount.Path, s.Mount.Reason)
	}
	return s, nil
}

func printStatus(w io.Writer, s api.Status) {
	fmt.Fprintf(w, "Node\t%s, stoke %s, up %v\n", s.Node, s.Version, time.Since(s.Started).Round(time.Second))
	for _, source := range s.Sources {
		fmt.Fprintf(w, "Source\t%s at %s\n", source.URL, path.Join(s.Mount.Path, source.Name))
	}
	switch {
	case s.Mount.Reason == "":
		fmt.Fprintf(w, "Mode\t%s\n", s.Mount.Mode)
	case s.Mount.Mode == api.ModeNone:
		fmt.Fprintf(w, "Mode\t%s (%s)\n", s.Mount.Mode, s.Mount.Reason)
	default:
		fmt.Fprintf(w, "Mode\t%s (no passthrough: %s)\n", s.Mount.Mode, s.Mount.Reason)
	}
	if s.Mount.Keeper != "" {
		fmt.Fprintf(w, "Keeper\t%s\n", s.Mount.Keeper)
	}
	if a := s.Activity; a.ReadErrors+a.DamagedBytes+a.ChecksumFailures > 0 {
		fmt.Fprintf(w, "Faults\t%s, %s damaged, %s; the log has the causes\n",
			count(int(a.ReadErrors), "failed read"), units.Size(a.DamagedBytes), count(int(a.ChecksumFailures), "checksum failure"))
	}
	fmt.Fprintf(w, "Cache\t%s of %s in %s; %s, %d pinned\n",
		units.Size(s.Cache.UsedBytes), units.Size(s.Cache.LimitBytes), s.Cache.Dir, count(s.Cache.Models, "model"), s.Cache.Pinned)
	for _, disk := range s.Disks {
		fmt.Fprintf(w, "Disk\t%s\n", describeDisk(disk))
	}
	fmt.Fprintf(w, "Fetched\t%s in %s; %d retried, %d hedged\n",
		units.Size(s.Origin.Bytes), count(int(s.Origin.Requests), "request"), s.Origin.Retries, s.Origin.Hedges)
	if s.Origin.InFlight > 0 {
		fmt.Fprintf(w, "Now\t%s over %s\n", units.Speed(s.Origin.BytesPerSecond), count(s.Origin.InFlight, "connection"))
	}
	if p := s.Peers; p.URL != "" || p.Requests > 0 {
		fmt.Fprintf(w, "Peers\t%s received, %s served; %s\n", units.Size(p.Bytes), units.Size(p.ServedBytes), count(int(p.Failures), "failure"))
	}
	if s.Draining {
		fmt.Fprintln(w, "Draining\tout of placement, until `stoke drain --undo`")
	}
	for _, h := range s.Hints {
		fmt.Fprintf(w, "Hints\t%s: %s\n", h.URL, cmp.Or(h.Error, "reporting"))
	}
	printGPUs(w, s.GPUs)
	for _, r := range s.Residents {
		fmt.Fprintf(w, "Resident\t%s on %s, %s, %s\n", plain(r.Model), r.Device, units.Size(r.Bytes), count(r.Leases, "lease"))
	}
	for _, m := range s.Transfers {
		fmt.Fprintf(w, "Fetching\t%s, %d%% of %s\n", plain(m.Model), percent(m.CachedBytes, m.TotalBytes), units.Size(m.TotalBytes))
	}
}

func describeDisk(disk api.Disk) string {
	if disk.SetAside != "" {
		return fmt.Sprintf("%s is set aside: %s", disk.Dir, disk.SetAside)
	}
	writes := "direct writes"
	if !disk.Direct {
		writes = "writes through the page cache, since " + disk.Reason
	}
	return fmt.Sprintf("%s has %s, and %s free; %s", disk.Dir, units.Size(disk.UsedBytes), units.Size(disk.FreeBytes), writes)
}
