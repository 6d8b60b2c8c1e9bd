package startbench

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/start/launch"
	"stoke.dev/stoke/internal/util/units"
)

// A Start is one timeline, in seconds from the moment of asking. Zero is a step that did not happen.
type Start struct {
	State         string  `json:"state"`
	Command       float64 `json:"command_seconds"` // What `stoke run` took before it.
	Fetched       float64 `json:"fetched_seconds,omitempty"`
	WeightsOpened float64 `json:"weights_opened_seconds,omitempty"`
	Ready         float64 `json:"ready_seconds"`
	FirstToken    float64 `json:"first_token_seconds"`

	StartCache      string `json:"start_cache,omitempty"`
	StartCacheBytes int64  `json:"start_cache_bytes,omitempty"`
	Peer            string `json:"peer,omitempty"`
	CompiledFiles   int    `json:"compiled_files"`

	said string // By `stoke run`, of its start cache.
}

// A Report is every start, and each state's median one.
type Report struct {
	Model    string  `json:"model"`
	Revision string  `json:"revision"`
	Bytes    int64   `json:"bytes"`
	Starts   []Start `json:"starts"`
	Medians  []Start `json:"medians"`
}

// finish takes the slower of two middle starts.
func (r *Report) finish() {
	for _, state := range States() {
		starts := r.startsFrom(state)
		if len(starts) > 0 {
			r.Medians = append(r.Medians, starts[len(starts)/2])
		}
	}
}

// startsFrom gives the fastest first.
func (r *Report) startsFrom(state string) []Start {
	starts := slices.DeleteFunc(slices.Clone(r.Starts), func(s Start) bool { return s.State != state })
	slices.SortFunc(starts, func(a, b Start) int { return cmp.Compare(a.FirstToken, b.FirstToken) })
	return starts
}

// Median gives a state's, or the zero Start if it was not measured.
func (r *Report) Median(state string) Start {
	if i := slices.IndexFunc(r.Medians, func(s Start) bool { return s.State == state }); i >= 0 {
		return r.Medians[i]
	}
	return Start{}
}

// Write prints a table with tabs, and the timelines.
func (r *Report) Write(w io.Writer) {
	fmt.Fprintf(w, "%q, %s: the median of each state's starts, in seconds.\n\n", r.Model, units.Size(r.Bytes))
	fmt.Fprintln(w, "STATE\tFIRST TOKEN\tRANGE\tOF PLAIN\tCOMMAND\tFETCHED\tWEIGHTS OPENED\tREADY\tSTART CACHE")
	for _, s := range r.Medians {
		all := r.startsFrom(s.State)
		fmt.Fprintf(w, "%s\t%.1f\t%.1f to %.1f\t%s\t%s\t%s\t%s\t%.1f\t%s\n", s.State, s.FirstToken, all[0].FirstToken, all[len(all)-1].FirstToken,
			figure("%.2f", s.FirstToken/r.Median(Plain).FirstToken), figure("%.2f", s.Command), figure("%.1f", s.Fetched),
			figure("%.1f", s.WeightsOpened), s.Ready, s.startCacheCell())
	}
	r.writeTimelines(w)
	r.writeDownload(w, Cold, Weights)
	r.writeDownload(w, StartCache, Warm)
}

func figure(format string, value float64) string {
	if value == 0 || math.IsInf(value, 0) {
		return "-"
	}
	return fmt.Sprintf(format, value)
}

func (s Start) startCacheCell() string {
	if s.StartCache != launch.Hit {
		return cmp.Or(s.StartCache, "-")
	}
	cell := "hit, " + units.Size(s.StartCacheBytes)
	if s.CompiledFiles > 0 {
		cell += fmt.Sprintf("; it compiled %d files anyway", s.CompiledFiles)
	}
	return cell
}

// writeTimelines draws all on one scale.
func (r *Report) writeTimelines(w io.Writer) {
	const width = 60
	longest := slices.MaxFunc(r.Medians, func(a, b Start) int { return cmp.Compare(a.FirstToken, b.FirstToken) }).FirstToken
	column := func(seconds float64) int { return int(math.Round(seconds / longest * width)) }
	fmt.Fprintln(w)
	for _, s := range r.Medians {
		var bar strings.Builder
		for i, end := range []float64{s.Command, s.WeightsOpened, s.Ready, s.FirstToken} {
			bar.WriteString(strings.Repeat(">-#*"[i:i+1], max(0, column(end)-bar.Len())))
		}
		fmt.Fprintf(w, "%s\t%s\n", s.State, bar.String())
		if s.Fetched > 0 {
			fmt.Fprintf(w, "\t%s\n", strings.Repeat("~", max(1, column(s.Fetched))))
		}
	}
	fmt.Fprintf(w, "\n> stoke run   - imports   # weights and compiling   * first request   ~ download; a column is %.2f s\n", longest/width)
}

// DownloadShare gives how much of its own time a download added to a start, against the same start without it.
func (r *Report) DownloadShare(with, without string) (share float64, isKnown bool) {
	slow, fast := r.Median(with), r.Median(without)
	if slow.Fetched == 0 || fast.FirstToken == 0 {
		return 0, false
	}
	return (slow.FirstToken - fast.FirstToken) / slow.Fetched, true
}

// writeDownload leaves out one that is too short to be told from noise.
func (r *Report) writeDownload(w io.Writer, with, without string) {
	share, isKnown := r.DownloadShare(with, without)
	if slow := r.Median(with); isKnown && slow.Fetched > slow.FirstToken/10 {
		fmt.Fprintf(w, "From %s to %s, a download of %.1f s added %.0f%% of its own time.\n", without, with, slow.Fetched, 100*share)
	}
}
