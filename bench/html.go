package bench

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"math"
	"slices"
	"strings"

	"stoke.dev/stoke/bench/internal/loader"
	"stoke.dev/stoke/internal/util/units"
)

//go:embed report.html
var pageSource string

var page = template.Must(template.New("").Parse(pageSource))

// A stroke is a span of the model that moved during a span of time.
type stroke struct {
	start, end float64
	at, bytes  int64
}

type (
	section struct {
		Title  string
		Scale  string // The time that a full bar stands for.
		Charts []chart
	}
	chart struct {
		Pattern, Does string
		Bars          []bar
		LimitName     string
		Limit         float64 // Percent of the width, or 0.
	}
	bar struct {
		Name, Label, Error string
		Own                bool
		Width, Min, Range  float64 // Percent.
	}
	timeline struct {
		Pattern string
		Plots   []plot
	}
	plot struct {
		Name, Caption, Size string
		Fetches, Reads      string // SVG paths.
		Ticks               []tick
	}
	tick struct {
		X     float64
		Label string
	}
)

var stateTitles = map[string]string{
	Cold:      "Cold start",
	Disk:      "From disk",
	PageCache: "From the page cache",
	Memory:    "Resident in RAM",
	GPU:       "Resident on a GPU",
}

// WriteHTML writes the report as one page that needs nothing else.
func (r *Report) WriteHTML(w io.Writer) error {
	var sections []section
	var timelines []timeline
	var rows [][]string
	for rest := r.Results; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].State == rest[0].State && rest[n].Pattern == rest[0].Pattern {
			n++
		}
		group, title := rest[:n], stateTitles[rest[0].State]
		rest = rest[n:]
		if len(sections) == 0 || sections[len(sections)-1].Title != title {
			sections = append(sections, section{Title: title, Scale: duration(r.scale(group[0].State))})
		}
		last := &sections[len(sections)-1]
		last.Charts = append(last.Charts, r.chart(group))
		if t := r.timeline(group); len(t.Plots) > 0 {
			timelines = append(timelines, t)
		}
		for _, result := range group {
			rows = append(rows, result.cells())
		}
	}
	return page.Execute(w, map[string]any{
		"Report": r, "Facts": r.facts(), "Sections": sections, "Timelines": timelines, "Columns": columns, "Rows": rows, "Legend": r.legend(),
	})
}

// limit gives what bounds a load from a state, if anything does, and its time.
func (r *Report) limit(state string) (name string, seconds float64) {
	switch state {
	case Cold:
		return "wire", r.Limits.WireSeconds
	case Disk:
		return "disk", r.Limits.DiskSeconds
	}
	return "", 0
}

// scale gives the seconds of a full bar in a state. The report of a running mount compares its
// states, so they share a scale. A comparison is of tools, whose warm bars would vanish beside the cold.
func (r *Report) scale(state string) (longest float64) {
	isComparison := r.Setup != nil
	for _, result := range r.Results {
		if isComparison && result.State != state {
			continue
		}
		_, limit := r.limit(result.State)
		longest = max(longest, limit, result.Seconds.Max)
	}
	return longest
}

func (r *Report) chart(group []*Result) chart {
	pattern, _ := loader.Find(group[0].Pattern)
	others := map[string]string{execPattern: "your own command", attachPattern: "attach to the daemon's copy"}
	c := chart{Pattern: group[0].Pattern, Does: cmp.Or(pattern.Does, others[group[0].Pattern])}
	var limit float64
	c.LimitName, limit = r.limit(group[0].State)
	longest := r.scale(group[0].State)
	share := func(seconds float64) float64 { return math.Round(1000*seconds/max(longest, 1e-9)) / 10 }
	c.Limit = share(limit)
	for _, result := range group {
		s := result.Seconds
		b := bar{
			result.Subject, duration(s.Median), result.Error, result.Subject == stokeName, share(s.Median), share(s.Min), share(s.Max - s.Min),
		}
		if result.Ratio > 0 {
			b.Label += fmt.Sprintf(" · %.2f×", result.Ratio)
		}
		c.Bars = append(c.Bars, b)
	}
	return c
}

// The plot's area, in the units of its SVG.
const plotWidth, plotHeight, maxStrokes = 400, 180, 1200

// timeline draws each tool's median cold run, on one scale of time.
func (r *Report) timeline(group []*Result) timeline {
	t := timeline{Pattern: group[0].Pattern}
	var longest float64
	for _, result := range group {
		longest = max(longest, result.Seconds.Max)
	}
	for _, result := range group {
		if result.State != Cold || result.Error != "" || len(result.samples) == 0 {
			continue
		}
		runs := slices.SortedFunc(slices.Values(result.samples), func(a, b *sample) int { return cmp.Compare(a.Seconds, b.Seconds) })
		s := runs[len(runs)/2]
		p := plot{
			Name:    result.Subject,
			Caption: s.story(),
			Size:    units.Size(r.Bytes),
			Fetches: r.draw(s.fetches, longest),
			Reads:   r.draw(s.reads, longest),
		}
		step := math.Pow(10, math.Floor(math.Log10(longest/2)))
		for _, factor := range []float64{2, 2.5} {
			if longest/step > 8 {
				step *= factor
			}
		}
		for i := 0.0; i*step <= longest; i++ {
			p.Ticks = append(p.Ticks, tick{math.Round(i * step / longest * plotWidth), fmt.Sprintf("%.4g s", i*step)})
		}
		t.Plots = append(t.Plots, p)
	}
	return t
}

func (r *Report) draw(strokes []stroke, longest float64) string {
	var path strings.Builder
	y := func(at int64) float64 { return plotHeight * (1 - float64(at)/float64(r.Bytes)) }
	for i := 0; i < len(strokes); i += len(strokes)/maxStrokes + 1 {
		s := strokes[i]
		fmt.Fprintf(&path, "M%.1f %.1fL%.1f %.1f", s.start/longest*plotWidth, y(s.at), s.end/longest*plotWidth, y(s.at+s.bytes))
	}
	return path.String()
}

// story splits a run's time by what the wire was doing.
func (s *sample) story() string {
	if len(s.fetches) == 0 {
		return "Nothing was fetched."
	}
	fetches := slices.SortedFunc(slices.Values(s.fetches), func(a, b stroke) int { return cmp.Compare(a.start, b.start) })
	first, last, idle := fetches[0].start, fetches[0].end, 0.0
	for _, f := range fetches {
		idle, last = idle+max(0, f.start-last), max(last, f.end)
	}
	return fmt.Sprintf("%.2f s before the first fetch, %.2f s fetching, %.2f s with the wire idle, "+
		"and %.2f s of reading after the last fetch.",
		first, last-first-idle, idle, s.Seconds-last)
}
