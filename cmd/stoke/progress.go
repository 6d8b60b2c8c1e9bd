package main

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/units"
)

// logEvery spaces the lines that stand in for the bar in a log.
const logEvery = 5 * time.Second

// A progress shows a pull on stderr: as a bar on a terminal, else as lines.
type progress struct {
	began, logged time.Time
	first         int64  // Cached before the pull.
	notice        string // The last one, which is not repeated.
	bars          *mpb.Progress
	bar           *mpb.Bar
}

func (p *progress) speed(cached int64) string {
	return units.Speed(float64(cached-p.first) / time.Since(p.began).Seconds())
}

func (p *progress) update(event api.PullEvent) {
	if event.Notice != "" && event.Notice != p.notice {
		var w io.Writer = os.Stderr
		if p.bars != nil {
			w = p.bars // It prints above the bar.
		}
		fmt.Fprintln(w, "stoke:", plain(event.Notice))
	}
	p.notice = event.Notice
	m := event.Model
	if m.Model == "" {
		return
	}
	if p.logged.IsZero() {
		p.logged, p.first = time.Now(), m.CachedBytes
		if term.IsTerminal(int(os.Stderr.Fd())) && m.CachedBytes < m.TotalBytes {
			p.bars = mpb.New(mpb.WithOutput(os.Stderr), mpb.WithWidth(40))
			p.bar = p.bars.AddBar(m.TotalBytes, mpb.BarRemoveOnComplete(),
				mpb.PrependDecorators(decor.Name(plain(m.Model))),
				mpb.AppendDecorators(decor.Any(func(s decor.Statistics) string { return p.describe(s.Current, s.Total) })))
		}
	}
	if p.bar != nil {
		p.bar.SetCurrent(m.CachedBytes)
	} else if time.Since(p.logged) >= logEvery {
		p.logged = time.Now()
		fmt.Fprintf(os.Stderr, "%s: %s\n", plain(m.Model), p.describe(m.CachedBytes, m.TotalBytes))
	}
}

func (p *progress) describe(cached, total int64) string {
	text := fmt.Sprintf("%d%% of %s", percent(cached, total), units.Size(total))
	if cached > p.first {
		left := time.Duration(float64(time.Since(p.began)) * float64(total-cached) / float64(cached-p.first))
		text += fmt.Sprintf(", %s, %v left", p.speed(cached), left.Round(time.Second))
	}
	return text
}

func (p *progress) end() {
	if p.bar != nil {
		p.bar.Abort(true)
		p.bars.Wait()
	}
}
