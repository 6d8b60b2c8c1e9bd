package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/units"
)

func pullCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pull MODEL...",
		Short: "Mirror models now",
		Long: `Fetch each model's folder, and return when it is there. Other formats and precisions of
its weights, training state and adapters are left out, and the command says so. To take
another checkpoint, name one of its files. An interrupted pull resumes when run again.`,
		Example: `  stoke pull llama/3.1-8b bge/m3 --pin
  stoke pull qwen/gguf/qwen-Q4_K_M.gguf
  stoke pull llama/3.1-8b --include 'adapters/*' --exclude '*.md' --dry-run`,
		Args: func(cmd *cobra.Command, args []string) error { return takes("MODEL")(cmd, args[:min(1, len(args))]) },
	}
	r := newRemote(cmd)
	var req api.PullRequest
	var to string
	cmd.Flags().BoolVar(&req.Pin, "pin", false, "also protect it from eviction")
	cmd.Flags().BoolVar(&req.All, "all", false, "fetch the folder's whole tree, and leave nothing out")
	cmd.Flags().StringArrayVar(&req.Include, "include", nil, "fetch only the files of the tree that match this `glob`; it repeats")
	cmd.Flags().StringArrayVar(&req.Exclude, "exclude", nil, "leave out the files that match this `glob`; it repeats")
	cmd.Flags().BoolVar(&req.DryRun, "dry-run", false, "list what would be fetched and left out, and change nothing")
	config.Var(cmd.Flags(), &to, "to", "tier", "disk", config.OneOf("disk", "memory", "gpu"), "the tier to bring it to")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		req.To = api.Tier(to)
		for flag, patterns := range map[string][]string{"--include": req.Include, "--exclude": req.Exclude} {
			if _, err := model.NewGlobs(patterns); err != nil {
				return usagef("%s: %w", flag, err)
			}
		}
		if len(names) > 1 {
			return pullEach(cmd.Context(), r, req, names)
		}
		req.Model = names[0]
		pulled, text, err := pullOne(cmd.Context(), r, req)
		if err != nil {
			return err
		}
		return r.print(pulled, text)
	}
	return cmd
}

// pullResults is what `pull --json` writes for several models.
type pullResults struct {
	Models []api.Pulled  `json:"models"`
	Failed []pullFailure `json:"failed"`
}

type pullFailure struct {
	Model string `json:"model"`
	Error string `json:"error"`
}

// pullEach pulls models in turn. One that is refused does not stop the others.
func pullEach(ctx context.Context, r *remote, req api.PullRequest, names []string) error {
	results := pullResults{Models: []api.Pulled{}, Failed: []pullFailure{}}
	var done []string
	for _, req.Model = range names {
		pulled, text, err := pullOne(ctx, r, req)
		if _, refused := errors.AsType[*api.Error](err); refused {
			results.fail(req.Model, err.Error())
			continue
		}
		if err == nil && !r.json {
			err = r.print(pulled, text)
		}
		if err != nil {
			return err
		}
		results.Models = append(results.Models, pulled)
		done = append(done, req.Model)
	}

	// Without pins, a later model may have taken the room of an earlier one.
	for i := len(done) - 2; i >= 0 && !req.DryRun && !req.Pin; i-- {
		req.Model = done[i]
		if wasEvicted(ctx, r, req, results.Models[i].Revision) {
			results.fail(req.Model, "it was evicted to make room for a later one; pull fewer models, or raise --cache-size")
			results.Models = slices.Delete(results.Models, i, i+1)
		}
	}
	if err := r.print(results, func(io.Writer) {}); err != nil || len(results.Failed) == 0 {
		return err
	}
	return fmt.Errorf("%d of %d models were not pulled", len(results.Failed), len(names))
}

func (results *pullResults) fail(name, cause string) {
	fmt.Fprintf(os.Stderr, "stoke: %s: %s\n", plain(name), plain(cause))
	results.Failed = append(results.Failed, pullFailure{name, cause})
}

// wasEvicted reports whether some of the revision that a request has just pulled is gone again.
func wasEvicted(ctx context.Context, r *remote, req api.PullRequest, revision string) bool {
	req.DryRun = true
	now, err := r.node().PullFiles(ctx, req, nil)
	return err == nil && now.Revision == revision && now.CachedBytes < now.TotalBytes
}

// pullOne gives the result, and the function that writes it as text.
func pullOne(ctx context.Context, r *remote, req api.PullRequest) (api.Pulled, func(io.Writer), error) {
	p := &progress{began: time.Now()}
	pulled, err := r.node().PullFiles(ctx, req, func(event api.PullEvent) {
		if req.DryRun {
			event.Model = api.Model{} // There is no progress to show.
		}
		p.update(event)
	})
	p.end()
	if pulled.LeftOut == nil { // An older daemon does not say.
		pulled.LeftOut = []api.LeftOut{}
	}
	if req.DryRun {
		return pulled, func(w io.Writer) { printPlan(w, pulled) }, err
	}
	return pulled, func(w io.Writer) { printPulled(w, pulled, p) }, err
}

func printPulled(w io.Writer, m api.Pulled, p *progress) {
	if m.Tier == api.TierPartial || m.Tier == api.TierNone {
		fmt.Fprintf(w, "%s has the chosen files on disk, but not all of its weights: %s", plain(m.Model.Model), units.Size(m.TotalBytes))
	} else {
		fmt.Fprintf(w, "%s is in the %s tier: %s", plain(m.Model.Model), m.Tier, units.Size(m.TotalBytes))
	}
	if m.CachedBytes > p.first {
		fmt.Fprintf(w, " in %.1f s at %s", time.Since(p.began).Seconds(), p.speed(m.CachedBytes))
	}
	if m.Pinned {
		fmt.Fprint(w, ", pinned")
	}
	fmt.Fprintln(w)
	printLeftOut(w, m)
}

// reasonText explains each reason for leaving a file out.
var reasonText = map[model.Reason]string{
	model.OtherFormat:    "another format",
	model.OtherPrecision: "another precision",
	model.OtherVersion:   "another version",
	model.Duplicate:      "copies of a snapshot's files",
	model.Training:       "training state",
	model.Adapter:        "adapters",
	model.Sidecar:        "sidecar files",
	model.Unnamed:        "not part of what was named",
	model.Filtered:       "ruled out by a pattern",
}

func explain(reason string) string { return cmp.Or(reasonText[model.Reason(reason)], reason) }

// printLeftOut sums up by reason, with a few of the names.
func printLeftOut(w io.Writer, m api.Pulled) {
	const mostNames = 4
	if len(m.LeftOut) == 0 {
		return
	}
	var reasons []string
	var total int64
	bytes := map[string]int64{}
	names := map[string][]string{}
	for _, f := range m.LeftOut {
		if names[f.Reason] == nil {
			reasons = append(reasons, f.Reason)
		}
		total += f.Bytes
		bytes[f.Reason] += f.Bytes
		names[f.Reason] = append(names[f.Reason], plain(f.Path))
	}
	slices.SortStableFunc(reasons, func(a, b string) int { return cmp.Compare(bytes[b], bytes[a]) })

	fmt.Fprintf(w, "Left out %s, %s:\n", count(len(m.LeftOut), "file"), units.Size(total))
	for _, reason := range reasons {
		shown := strings.Join(names[reason][:min(mostNames, len(names[reason]))], ", ")
		if more := len(names[reason]) - mostNames; more > 0 {
			shown += fmt.Sprintf(" and %d more", more)
		}
		fmt.Fprintf(w, "  %s\t%s\t%s\n", explain(reason), units.Size(bytes[reason]), shown)
	}
	fmt.Fprintln(w, "To get them, add --all, or pull again with --include GLOB or a file's name. --dry-run lists each.")
}

func printPlan(w io.Writer, m api.Pulled) {
	fmt.Fprintf(w, "A pull of %s would take %s, %s, of which %s is cached.\n",
		plain(m.Model.Model), count(len(m.Files), "file"), units.Size(m.TotalBytes), units.Size(m.CachedBytes))
	fmt.Fprintln(w, "FILE\tSIZE\tACTION")
	for _, f := range m.Files {
		fmt.Fprintf(w, "%s\t%s\ttake\n", plain(f.Path), units.Size(f.Bytes))
	}
	for _, f := range m.LeftOut {
		fmt.Fprintf(w, "%s\t%s\tleave out: %s\n", plain(f.Path), units.Size(f.Bytes), explain(f.Reason))
	}
}
