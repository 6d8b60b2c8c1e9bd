package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
)

func startsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "starts [MODEL]",
		Short: "Show recent starts, and where their time went",
		Long: "Show this node's recent starts, the latest first. Each one's seconds are split into waiting on the\n" +
			"source, its throttling and retries, peers, the disk, and the loader itself.",
		Example: "  stoke starts\n  stoke starts llama/3.1-8b --json",
		Args:    takes("[MODEL]"),
	}
	r := newRemote(cmd)
	limit := cmd.Flags().Uint("limit", 20, "show at most this many; 0 is all")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		starts, err := r.node().Starts(cmd.Context(), optional(args))
		if err != nil {
			return err
		}
		if *limit > 0 {
			starts = starts[:min(uint(len(starts)), *limit)]
		}
		return r.print(api.Starts{Starts: starts}, func(w io.Writer) { printStarts(w, starts) })
	}
	return cmd
}

func printStarts(w io.Writer, starts []api.Start) {
	if len(starts) == 0 {
		fmt.Fprintln(w, "No such start is recorded. One begins when a loader opens a model's weights, or attaches to them.")
		return
	}
	fmt.Fprintln(w, "BEGAN\tMODEL\tREVISION\tWHO\tFROM\tSECONDS\tSOURCE\tRETRIES\tPEERS\tDISK\tLOADER\tLARGEST\tNOTE")
	for _, s := range starts {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%.2f\t",
			s.Began.Local().Format(time.DateTime), plain(s.Model), shortRevision(s.Revision), whoStarted(s), startedFrom(s), s.Seconds)
		for _, cause := range []api.Cause{api.CauseSource, api.CauseRetries, api.CausePeers, api.CauseDisk, api.CauseLoader} {
			fmt.Fprintf(w, "%.2f\t", s.Spent[cause])
		}
		fmt.Fprintf(w, "%s\t%s\n", s.Largest, noteOnStart(s))
	}
}

func whoStarted(s api.Start) string {
	if len(s.Readers) == 0 {
		return "-"
	}
	first := s.Readers[0]
	who := cmp.Or(first.Namespace, first.Process, fmt.Sprint("user ", first.User))
	if first.PID != 0 {
		who += fmt.Sprintf("[%d]", first.PID)
	}
	if len(s.Readers) > 1 {
		who += " and others"
	}
	return plain(who)
}

// startedFrom names where most of the missing bytes came from, if any were missing.
func startedFrom(s api.Start) string {
	from := "source"
	if s.PeerBytes > s.OriginBytes {
		from = "peers"
	}
	switch s.Tier {
	case api.TierNone:
		return from
	case api.TierPartial:
		return "disk+" + from
	}
	return string(s.Tier)
}

func noteOnStart(s api.Start) string {
	var notes []string
	if s.Running {
		notes = append(notes, "running")
	}
	if s.FailedReads > 0 {
		notes = append(notes, count(s.FailedReads, "failed read"))
	}
	if e := s.Evicted; e != nil {
		notes = append(notes, "evicted "+e.At.Local().Format(time.DateTime)+" "+whyEvicted(*e))
	}
	return cmp.Or(strings.Join(notes, "; "), "-")
}

func whyEvicted(e api.Eviction) string {
	switch e.Reason {
	case api.EvictedForRoom:
		return "for " + plain(cmp.Or(e.For, "another tenant's model"))
	case api.EvictedForLimit:
		return "to keep within a limit"
	}
	return "by `stoke " + e.Reason + "`"
}
