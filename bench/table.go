package bench

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/util/units"
)

var columns = []string{
	"State", "Pattern", "Tool", "First byte", "First tensor", "Last byte", "Range", "Speed", "Ratio", "CPU s/GiB", "Memory",
	"Requests", "Fetched", "Machine s/GiB", "Page cache",
}

func duration(seconds float64) string {
	switch {
	case seconds == 0:
		return "-"
	case seconds < 0.01:
		return fmt.Sprintf("%.1f ms", seconds*1000)
	case seconds < 1:
		return fmt.Sprintf("%.0f ms", seconds*1000)
	}
	return fmt.Sprintf("%.2f s", seconds)
}

func orDash(known bool, text string) string {
	if !known {
		return "-"
	}
	return text
}

// cells gives a result's row. A failed one has its error in the fourth and last cell.
func (r *Result) cells() []string {
	if r.Error != "" {
		return []string{r.State, r.Pattern, r.Subject, "failed: " + r.Error}
	}
	return []string{
		r.State, r.Pattern, r.Subject, duration(r.FirstByteSeconds.Median), duration(r.FirstTensorSeconds.Median), duration(r.Seconds.Median),
		orDash(len(r.Runs) > 1, fmt.Sprintf("%+.0f%% %+.0f%%", 100*r.Seconds.Min/r.Seconds.Median-100, 100*r.Seconds.Max/r.Seconds.Median-100)),
		units.Speed(r.BytesPerSecond), orDash(r.Ratio > 0, fmt.Sprintf("%.2f", r.Ratio)),
		orDash(r.PeakMemoryBytes > 0, fmt.Sprintf("%.2f", r.CPUSecondsPerGiB)), orDash(r.PeakMemoryBytes > 0, units.Size(r.PeakMemoryBytes)),
		fmt.Sprint(r.OriginRequests), units.Size(r.OriginBytes),
		orDash(r.MachineCPUSecondsPerGiB > 0, fmt.Sprintf("%.2f", r.MachineCPUSecondsPerGiB)),
		orDash(r.State == Cold || r.State == Disk, fmt.Sprintf("%.2f", r.PageCacheCopies)),
	}
}

// facts gives the conditions of the run, as names and values.
func (r *Report) facts() [][2]string {
	facts := [][2]string{
		{"Model", fmt.Sprintf("%s, %s in %d files", r.Model, units.Size(r.Bytes), r.Shards)},
		{"Machine", r.Machine},
	}
	if s := r.Setup; s != nil {
		speed := func(n int64) string {
			if n == 0 {
				return "any speed"
			}
			return units.Speed(float64(n))
		}
		origin := fmt.Sprintf("embedded; %v to first byte, %s a connection, %s in all", s.FirstByte, speed(s.PerConnection), speed(s.Total))
		if s.TLS {
			origin += "; over TLS"
		}
		if s.StallEvery > 0 {
			origin += fmt.Sprintf("; 1 request in %d stalls for %v", s.StallEvery, s.StallFor)
		}
		if s.Objects > 0 {
			origin += fmt.Sprintf("; %d other objects", s.Objects)
		}
		if s.WhilePulling {
			origin += "; Stoke is pulling another model"
		}
		facts = append(facts, [2]string{"Origin", origin})
	}
	if slices.ContainsFunc(r.Results, func(result *Result) bool { return result.State == Cold }) {
		rest := "none, so cold runs may reuse the last one's pages"
		if r.RestSeconds > 0 {
			rest = fmt.Sprintf("%g s before each cold run", r.RestSeconds)
		}
		facts = append(facts, [2]string{"Rest", rest})
	}
	for _, limit := range []struct {
		name    string
		seconds float64
	}{{"Wire", r.Limits.WireSeconds}, {"Disk", r.Limits.DiskSeconds}} {
		if limit.seconds > 0 {
			speed := units.Speed(float64(r.Bytes) / limit.seconds)
			facts = append(facts, [2]string{limit.name, fmt.Sprintf("%s for the model, %s, as measured", duration(limit.seconds), speed)})
		}
	}
	return facts
}

// legend says how to read the figures.
func (r *Report) legend() []string {
	lines := []string{"Times are medians, and Range is the fastest and slowest run. CPU and Memory are the tool's own."}
	lines = append(lines, "Machine is the CPU time of everything that ran. Page cache is its peak growth, in copies of the model.")
	if r.Setup != nil {
		lines = append(lines, "Ratio is the time over the wire's when cold, and otherwise over that of plain local files.")
	}
	if r.Results[0].Pattern == execPattern {
		lines = append(lines, "The bytes went to your own command, so they were not checked.")
	} else {
		lines = append(lines, "Every byte of every run with figures was checked.")
	}
	if i := slices.IndexFunc(r.Results, func(result *Result) bool { return result.ImportSeconds > 0 }); i >= 0 {
		lines = append(lines, "Times are from the start of Python, whose imports took about "+duration(r.Results[i].ImportSeconds)+".")
	}
	return append(lines, r.Notes...)
}

// WriteTable writes the report as text, with tabs between its cells.
func (r *Report) WriteTable(w io.Writer) {
	for _, fact := range r.facts() {
		fmt.Fprintf(w, "%s\t%s\n", fact[0], fact[1])
	}
	fmt.Fprintf(w, "\n%s\n", strings.ToUpper(strings.Join(columns, "\t")))
	var failures []string
	for _, result := range r.Results {
		cells := result.cells()
		if result.Error != "" { // A short row would break the columns.
			failures = append(failures, strings.Join(cells, " "))
			cells = append(cells[:3], strings.Fields("failed"+strings.Repeat(" -", len(columns)-4))...)
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	fmt.Fprintf(w, "\n%s\n\n", strings.Join(append(failures, r.legend()...), "\n"))
	for _, s := range r.Subjects {
		fmt.Fprintf(w, "%s\t%s\n", s.Name, s.Settings)
	}
}
