package main

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/config"
	"stoke.dev/stoke/internal/units"
)

func pullCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pull MODEL",
		Short: "Mirror a model's checkpoint now",
		Long:  "Fetch a model's checkpoint, and return when it is there. Where a folder holds several,\nname a file of the one you want. An interrupted pull resumes when run again.",
		Example: `  stoke pull llama/3.1-8b --pin
  stoke pull qwen/gguf/qwen-Q4_K_M.gguf`,
		Args: takes("MODEL"),
	}
	r := newRemote(cmd)
	var req api.ModelRequest
	var to string
	cmd.Flags().BoolVar(&req.Pin, "pin", false, "also protect it from eviction")
	cmd.Flags().BoolVar(&req.All, "all", false, "fetch the whole folder, not one checkpoint")
	config.Var(cmd.Flags(), &to, "to", "tier", "disk", config.OneOf("disk", "memory", "gpu"), "the tier to bring it to")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		req.Model, req.To = args[0], api.Tier(to)
		p := &progress{began: time.Now()}
		m, err := r.node().Pull(cmd.Context(), req, p.update)
		p.end()
		if err != nil {
			return err
		}
		return r.print(m, func(w io.Writer) {
			fmt.Fprintf(w, "%s is in the %s tier: %s", plain(m.Model), m.Tier, units.Size(m.TotalBytes))
			if m.CachedBytes > p.first {
				fmt.Fprintf(w, " in %.1f s at %s", time.Since(p.began).Seconds(), p.speed(m.CachedBytes))
			}
			if m.Pinned {
				fmt.Fprint(w, ", pinned")
			}
			fmt.Fprintln(w)
		})
	}
	return cmd
}

// logEvery spaces the lines that stand in for the bar in a log.
const logEvery = 5 * time.Second

// A progress shows a pull on stderr: as a bar on a terminal, else as lines.
type progress struct {
	began, logged time.Time
	first         int64 // Cached before the pull.
	bars          *mpb.Progress
	bar           *mpb.Bar
}

func (p *progress) speed(cached int64) string {
	return units.Speed(float64(cached-p.first) / time.Since(p.began).Seconds())
}

func (p *progress) update(m api.Model) {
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
