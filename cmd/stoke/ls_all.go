package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/util/units"
)

// listContents is `ls --all`, of the whole cache or of what lies under a name.
func listContents(ctx context.Context, r *remote, name string) error {
	all, err := r.node().Contents(ctx)
	if err != nil {
		return err
	}
	if name != "" {
		all, err = contentsUnder(ctx, r, all, name)
		if err != nil {
			return err
		}
	}
	return r.print(all, func(w io.Writer) { printContents(w, all) })
}

// contentsUnder takes a model or a folder, by its name or its path in the mount, with a revision or not.
func contentsUnder(ctx context.Context, r *remote, all api.Contents, name string) (api.Contents, error) {
	folder := name
	if path.IsAbs(name) {
		status, err := r.node().Status(ctx)
		if err != nil {
			return all, err
		}
		folder = strings.TrimPrefix(name+"/", status.Mount.Path+"/")
	}
	folder = strings.Trim(folder, "/")
	if folder == "" {
		return all, nil
	}
	isOther := func(m, revision string) bool {
		digits, hasRevision := strings.CutPrefix(folder, m+"@")
		return !model.Inside(m, folder) && !model.Inside(folder, m) && (!hasRevision || !strings.HasPrefix(revision, digits))
	}
	all.Models = slices.DeleteFunc(all.Models, func(m api.StoredModel) bool { return isOther(m.Model.Model, m.Revision) })
	all.StartCaches = slices.DeleteFunc(all.StartCaches, func(c api.StoredStartCache) bool { return isOther(c.Model, c.Revision) })
	all.OtherBytes = 0
	if len(all.Models)+len(all.StartCaches) > 0 {
		return all, nil
	}
	_, err := r.node().Models(ctx, name) // It refuses a name that means nothing.
	return all, err
}

func printContents(w io.Writer, all api.Contents) {
	var total int64
	row := func(name, revision, what string, bytes int64, lastUsed time.Time, state string) {
		total += bytes
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\n", plain(name), shortRevision(revision), plain(what), units.Size(bytes), ago(lastUsed), state)
	}
	fmt.Fprintln(w, "MODEL\tREVISION\tWHAT\tON DISK\tLAST USED\tSTATE")
	for _, m := range all.Models {
		row(m.Model.Model, m.Revision, cmp.Or(m.Checkpoint, "all files"), m.DiskBytes, m.LastUsed, stateOf(m.Model))
	}
	for _, c := range all.StartCaches {
		row(c.Model, c.Revision, "start cache of "+c.Program, c.DiskBytes, c.LastUsed, stateOfStartCache(c))
	}
	if all.OtherBytes > 0 {
		row("-", "-", "indexes, and files of no model", all.OtherBytes, time.Time{}, "-")
	}
	fmt.Fprintf(w, "\t\ttotal\t%s\n", units.Size(total))
}

func stateOfStartCache(c api.StoredStartCache) string {
	owner := fmt.Sprint("user ", c.User)
	if c.Namespace != "" {
		owner = "namespace " + plain(c.Namespace)
	}
	if !c.Usable {
		return owner + ", unfinished or replaced"
	}
	return owner + ", " + count(c.Restores, "hit")
}

func ago(t time.Time) string {
	since := time.Since(t)
	switch {
	case t.IsZero():
		return "-"
	case since < time.Minute:
		return "just now"
	case since < 2*time.Hour:
		return count(int(since.Minutes()), "minute") + " ago"
	case since < 48*time.Hour:
		return count(int(since.Hours()), "hour") + " ago"
	}
	return count(int(since.Hours()/24), "day") + " ago"
}
