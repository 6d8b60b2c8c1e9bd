package main

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"os"
	"regexp"
	"time"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

func usageCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "usage", Short: "Show what each tenant has used of this node", Args: takes(),
		Example: "  stoke usage --since 2026-12-01 --until 2026-12-31 --csv",
	}
	r, flags := newRemote(cmd), cmd.Flags()
	var req api.UsageRequest
	config.Var(flags, &req.Since, "since", "day", "", parseDay, "the first day to count, in UTC (default: the first on record)")
	config.Var(flags, &req.Until, "until", "day", "", parseDay, "the last day to count (default: today)")
	flags.BoolVar(&req.Daily, "daily", false, "give each day its own rows")
	asCSV := flags.Bool("csv", false, "write CSV, and nothing else, to stdout")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asCSV && r.json {
			return usagef("pass --csv or --json, not both")
		} else if req.Until != "" && req.Since > req.Until {
			return usagef("--since is after --until; swap them")
		}
		u, err := r.node().Usage(cmd.Context(), req)
		if err != nil {
			return err
		} else if *asCSV {
			return writeUsageCSV(os.Stdout, u)
		}
		return r.print(u, func(w io.Writer) { printUsage(w, u) })
	}
	return cmd
}

func parseDay(text string) (string, error) {
	day, err := time.Parse("2006-1-2", text)
	if err != nil {
		return "", fmt.Errorf("%q is not a day; write it like 2026-12-25", text)
	}
	return day.Format(time.DateOnly), nil
}

func printUsage(w io.Writer, u api.Usage) {
	if u.Since == "" {
		fmt.Fprintln(w, "Nothing was used on those days.")
		return
	}
	fmt.Fprintln(w, "TENANT\tDAYS\tFETCHED\tSTARTS\tCACHE GiB-HOURS\tGPU GiB-HOURS")
	for _, t := range u.Tenants {
		days := cmp.Or(t.Day, u.Since)
		if t.Day == "" && u.Until != u.Since {
			days += " to " + u.Until
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%d\t%.2f\t%.2f\n", plain(t.Tenant), days, units.Size(t.FetchedBytes), t.Starts,
			t.CacheByteHours/float64(units.GiB), t.GPUByteHours/float64(units.GiB))
	}
}

func writeUsageCSV(w io.Writer, u api.Usage) error {
	rows := [][]string{{"tenant", "node", "since", "until", "fetched_bytes", "peer_bytes", "starts", "cache_byte_hours", "gpu_byte_hours"}}
	for _, t := range u.Tenants {
		rows = append(rows, []string{
			asText(t.Tenant), asText(u.Node), cmp.Or(t.Day, u.Since), cmp.Or(t.Day, u.Until), fmt.Sprint(t.FetchedBytes), fmt.Sprint(t.PeerBytes),
			fmt.Sprint(t.Starts),
			fmt.Sprintf("%.0f", t.CacheByteHours), fmt.Sprintf("%.0f", t.GPUByteHours),
		})
	}
	return csv.NewWriter(w).WriteAll(rows)
}

// notText matches what a spreadsheet would take for a formula, a number, a date or a truth.
var notText = regexp.MustCompile(`(?i)^(\PL|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ .]?\d)`)

// asText puts an apostrophe before such a name, as spreadsheets do themselves.
func asText(name string) string {
	if notText.MatchString(name) {
		return "'" + name
	}
	return name
}
