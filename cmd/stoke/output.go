package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
)

// A reporter prints a command's result as text, or as JSON under --json.
type reporter struct{ json bool }

func newReporter(cmd *cobra.Command) *reporter {
	r := &reporter{}
	cmd.Flags().BoolVar(&r.json, "json", false, "write JSON, and nothing else, to stdout")
	return r
}

// print writes result, or calls text with a writer that aligns tab-separated cells.
func (r *reporter) print(result any, text func(w io.Writer)) error {
	if r.json {
		out := json.NewEncoder(os.Stdout)
		out.SetIndent("", "  ")
		out.SetEscapeHTML(false)
		return out.Encode(result)
	}
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	text(w)
	return w.Flush()
}

// plain keeps a name from a bucket or a header from steering the terminal.
func plain(name string) string {
	if strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(name)
	}
	return name
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func percent(part, whole int64) int64 {
	if whole == 0 {
		return 100
	}
	return 100 * part / whole
}

// percentCached is never 100 for a model that cannot be loaded, as when its source lacks a shard.
func percentCached(tier api.Tier, cached, total int64) int64 {
	if tier == api.TierPartial {
		return min(percent(cached, total), 99)
	}
	return percent(cached, total)
}

func shortRevision(revision string) string { return revision[:min(12, len(revision))] }
