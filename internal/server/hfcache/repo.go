package hfcache

import (
	"context"
	"io/fs"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/server/hubserver"
)

// A repo is the revisions that one id has in one cache. What it lacks is an fs.ErrNotExist.
type repo interface {
	branch(ctx context.Context, name string) (store.Snapshot, error)
	commit(ctx context.Context, commit string) (store.Snapshot, error)
	// known asks no source.
	known() []store.Snapshot
	// isAtPlainPath reports whether the cache's users have a snapshot at its model's plain path too.
	isAtPlainPath(ctx context.Context, snapshot store.Snapshot) bool
	// whyMissing gives the cause and the fix, for a repo that has nothing.
	whyMissing() string
}

// anyRevision is a repo of the cache at the top.
type anyRevision struct {
	repos hubserver.Repos
	id    string
}

func (r anyRevision) branch(ctx context.Context, name string) (store.Snapshot, error) {
	return r.repos.Find(ctx, r.id, name)
}

func (r anyRevision) commit(ctx context.Context, commit string) (store.Snapshot, error) {
	if !isCommit(commit) {
		return store.Snapshot{}, fs.ErrNotExist
	}
	known := r.known()
	i := slices.IndexFunc(known, func(s store.Snapshot) bool { return s.HubCommit() == commit })
	isOfBranch := i >= 0 && known[i].Name != r.repos.Place(r.id)
	if isOfBranch { // Find would ask the Hub, and make a second model of it.
		return known[i], nil
	}
	return r.repos.Find(ctx, r.id, commit)
}

func (r anyRevision) known() []store.Snapshot {
	name, revision := model.CutRevision(r.repos.Place(r.id))
	known := r.repos.Store.Snapshots(name)
	if revision == "" {
		return known
	}
	return slices.DeleteFunc(known, func(s store.Snapshot) bool { return !isNamed(s, revision) })
}

func (r anyRevision) isAtPlainPath(ctx context.Context, snapshot store.Snapshot) bool {
	shown, err := r.repos.Store.Shown(ctx, snapshot.Name)
	return err == nil && shown.Revision == snapshot.Revision
}

func (anyRevision) whyMissing() string {
	return "a loader asked .hf-cache for an id that leads to no model; correct the id, or map it with --hub-alias"
}

// oneRevision is a repo of the cache inside a revision. It reaches nothing else, and asks no source.
type oneRevision struct {
	snapshot store.Snapshot
	place    string // What the id stands for.
}

// ownBranch gives the branch that the snapshot's model was named by, if the id stands for that model.
func (r oneRevision) ownBranch() (branch string, ok bool) {
	name, revision := model.CutRevision(r.place)
	if revision != "" && !isNamed(r.snapshot, revision) {
		return "", false
	}
	if r.snapshot.Name == name {
		return mainBranch, true
	}
	branch, ok = strings.CutPrefix(r.snapshot.Name, name+"@")
	return strings.ReplaceAll(branch, "%2F", "/"), ok && r.snapshot.Commit() != ""
}

func (r oneRevision) branch(_ context.Context, name string) (store.Snapshot, error) {
	own, ok := r.ownBranch()
	if !ok || name != own && name != mainBranch {
		return store.Snapshot{}, fs.ErrNotExist
	}
	return r.snapshot, nil
}

func (r oneRevision) commit(ctx context.Context, commit string) (store.Snapshot, error) {
	if commit != r.snapshot.HubCommit() {
		return store.Snapshot{}, fs.ErrNotExist
	}
	return r.branch(ctx, mainBranch)
}

func (r oneRevision) known() []store.Snapshot {
	if _, ok := r.ownBranch(); !ok {
		return nil
	}
	return []store.Snapshot{r.snapshot}
}

func (oneRevision) isAtPlainPath(context.Context, store.Snapshot) bool { return false }

func (r oneRevision) whyMissing() string {
	return "a loader asked the .hf-cache of a volume of " + r.snapshot.Name + " for another model; correct the id, or map it with --hub-alias"
}

// isNamed reports whether what follows the @ of an alias means a snapshot.
func isNamed(snapshot store.Snapshot, revision string) bool {
	return revision == snapshot.Revision || revision == snapshot.Commit()
}
