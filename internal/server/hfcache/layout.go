package hfcache

// What each path in a cache is.

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/fusefs"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/server/hubserver"
)

// The folders of a repo.
const (
	absencesFolder  = ".no_exist"
	blobsFolder     = "blobs"
	refsFolder      = "refs"
	snapshotsFolder = "snapshots"
)

const (
	locksFolder = ".locks"
	mainBranch  = "main"

	// optionalFolder is one that transformers looks in, and few models have.
	optionalFolder = "custom_generate"
)

// refFolders hold the branches that a Hub makes itself, such as refs/pr/4.
var refFolders = []string{"refs", "refs/pr", "refs/convert"}

// An entry is a file or a folder of a cache.
type entry struct {
	fusefs.Attr
	list func() ([]fusefs.Attr, error) // Nil unless it is a folder that lists anything.
}

func folder(list func() ([]fusefs.Attr, error)) entry {
	return entry{fusefs.Attr{Dir: true}, list}
}

func folderOf(children ...fusefs.Attr) entry {
	return folder(func() ([]fusefs.Attr, error) { return children, nil })
}

func subfolders(names ...string) (list []fusefs.Attr) {
	for _, name := range names {
		list = append(list, fusefs.Attr{Name: name, Dir: true})
	}
	return list
}

func (c *withCaches) find(ctx context.Context, at *location) (entry, error) {
	if len(at.parts) == 0 {
		return folder(nil), nil // To list the repos would be to walk every source.
	}
	if at.parts[0] == locksFolder {
		return c.findLocks(ctx, at)
	}
	id, isRepo := idOf(at.parts[0])
	if !isRepo {
		return entry{}, fs.ErrNotExist
	}
	var r repo = anyRevision{c.repos, id}
	if at.only != nil {
		r = oneRevision{*at.only, c.repos.Place(id)}
	}
	if len(at.parts) == 1 {
		return c.findRepo(ctx, r, id)
	}

	switch kind, rest := at.parts[1], at.parts[2:]; {
	case kind == refsFolder:
		return findRef(ctx, r, path.Join(rest...))
	case kind == snapshotsFolder && len(rest) == 0:
		return folder(func() ([]fusefs.Attr, error) { return listCommits(ctx, r) }), nil
	case kind == snapshotsFolder:
		return c.findInSnapshot(ctx, r, rest[0], path.Join(rest[1:]...))
	case len(rest) == 0 && (kind == absencesFolder || kind == blobsFolder):
		return folder(nil), nil
	case kind == absencesFolder:
		return findAbsence(ctx, r, rest[0], path.Join(rest[1:]...))
	}
	return entry{}, fs.ErrNotExist
}

// findLocks has an empty folder for each repo.
func (c *withCaches) findLocks(ctx context.Context, at *location) (entry, error) {
	rest := at.parts[1:]
	if len(rest) > 1 || slices.Contains(rest, locksFolder) {
		return entry{}, fs.ErrNotExist
	}
	_, err := c.find(ctx, &location{at.only, rest})
	return folder(nil), err
}

// idOf reads models--ORG--NAME. No id has two dashes in a row.
func idOf(name string) (id string, ok bool) {
	rest, isModel := strings.CutPrefix(name, "models--")
	id = strings.ReplaceAll(rest, "--", "/")
	return id, isModel && hubserver.IsID(id)
}

func (c *withCaches) findRepo(ctx context.Context, r repo, id string) (entry, error) {
	var err error
	if len(r.known()) == 0 { // Or else it is there, even if its source has lost it.
		_, err = r.branch(ctx, mainBranch)
	}
	if errors.Is(err, fs.ErrNotExist) { // The loader will blame its connection.
		c.warnings.Do(func() { c.log.Warn(r.whyMissing(), "id", id, "model", c.repos.Place(id)) })
	}
	return folderOf(subfolders(absencesFolder, blobsFolder, refsFolder, snapshotsFolder)...), err
}

func findRef(ctx context.Context, r repo, branch string) (entry, error) {
	switch {
	case branch == "":
		return folderOf(fusefs.Attr{Name: mainBranch}), nil
	case slices.Contains(refFolders, branch):
		return folder(nil), nil
	case isCommit(branch):
		return entry{}, fs.ErrNotExist
	}
	snapshot, err := r.branch(ctx, branch)
	if err != nil {
		return entry{}, err
	}
	return entry{Attr: textFile(snapshot.HubCommit())}, nil
}

// listCommits has the outdated ones too. A client takes a file from no commit that is not
// listed, so a load that began at one would go on at another.
func listCommits(ctx context.Context, r repo) ([]fusefs.Attr, error) {
	_, err := r.branch(ctx, mainBranch) // That makes it known.
	var commits []string
	for _, snapshot := range r.known() {
		commits = append(commits, snapshot.HubCommit())
	}
	if len(commits) == 0 {
		return nil, err
	}
	slices.Sort(commits)
	return subfolders(slices.Compact(commits)...), nil
}

func (c *withCaches) findInSnapshot(ctx context.Context, r repo, commit, name string) (entry, error) {
	snapshot, err := r.commit(ctx, commit)
	if err != nil {
		return entry{}, err
	}
	f, isFile := model.Find(snapshot.Files, name)
	switch {
	case isFile:
		return c.link(ctx, r, snapshot, f)
	case !has(snapshot, name):
		return entry{}, fs.ErrNotExist
	case snapshot.Dir != snapshot.Name: // The model is one file.
		return folderOf(fusefs.Attr{Name: snapshot.Files[0].Path}), nil
	}
	exact := snapshot.Path(model.File{Path: name})
	return folder(func() ([]fusefs.Attr, error) { return c.Backend.List(ctx, exact) }), nil
}

// link leads to the plain path while that shows the snapshot. Loads by id and by path then share
// their pages, and both keep the name at its revision. If the path has moved on by the open,
// that is refused as stale, and the kernel looks the link up again.
func (c *withCaches) link(ctx context.Context, r repo, snapshot store.Snapshot, f model.File) (entry, error) {
	if r.isAtPlainPath(ctx, snapshot) {
		found, err := c.linkTo(ctx, path.Join(snapshot.Dir, f.Path))
		if err == nil && found.Version == f.Version {
			return found, nil
		}
	}
	return c.linkTo(ctx, snapshot.Path(f))
}

func (c *withCaches) linkTo(ctx context.Context, p string) (entry, error) {
	attr, err := c.Backend.Lookup(ctx, p)
	attr.SameAs = p
	return entry{Attr: attr}, err
}

// findAbsence spares a client its question to the Hub about each optional file, and its attempt to record the answer.
func findAbsence(ctx context.Context, r repo, commit, name string) (entry, error) {
	snapshot, err := r.commit(ctx, commit)
	if err != nil {
		return entry{}, err
	}
	_, isFile := model.Find(snapshot.Files, name)
	switch {
	case isFile || snapshot.Partial:
		return entry{}, fs.ErrNotExist
	case has(snapshot, name) || name == optionalFolder:
		return folder(nil), nil
	}
	mark := textFile("")
	mark.SameAs = path.Join(cacheFolder, absencesFolder) // There is no end to these names, so they share a node.
	return entry{Attr: mark}, nil
}

// has reports whether a name is a snapshot's root, or a file or folder in it.
func has(snapshot store.Snapshot, name string) bool {
	_, isFile := model.Find(snapshot.Files, name)
	return isFile || len(model.Under(snapshot.Files, name)) > 0
}

func isCommit(text string) bool {
	name, commit := model.CutRevision("m@" + text)
	return name == "m" && commit != ""
}
