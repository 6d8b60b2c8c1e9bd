package catalog

// Past revisions, from the history of a bucket that keeps old versions.

import (
	"context"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/origin"
)

// maxPastWork bounds the files that one search digests, over all the states that it tries. It is about a second.
const maxPastWork = 3_000_000

// FindPast gives the latest state of the model name whose revision begins with digits, or nil.
// The log says why if the history could not be searched to its start.
func (c *Catalog) FindPast(ctx context.Context, name, digits string) *Manifest {
	src, key := c.locateShown(name)
	if src == nil || key == "" {
		return nil
	}
	historian, ok := src.Source.(origin.Historian)
	if !ok {
		return nil
	}
	m, err := c.searchPast(ctx, historian, key+"/", digits)
	dir := name
	if m == nil && err == nil && !strings.Contains(key, "/") { // A file at the top is a model by itself.
		dir = src.Name
		m, err = c.searchPast(ctx, historian, key, digits)
	}
	if err != nil && ctx.Err() == nil {
		c.opts.Log.Warn("cannot search a model's history for a revision", "model", name, "cause", err)
	}
	if m == nil {
		return nil
	}
	m.Name = name
	m.Source = historian.ID()
	m.Dir = dir
	m.Folders = foldersOf(dir, m.Files)
	return m
}

// pathIn gives a key's path in the model that prefix stands for, or "".
func pathIn(prefix, key string) string {
	switch {
	case strings.HasSuffix(prefix, "/"):
		return strings.TrimPrefix(key, prefix)
	case key == prefix:
		return key
	}
	return ""
}

// searchPast gives a manifest's files and revision, or nil. prefix is a folder's key and a slash, or the key of one file.
func (c *Catalog) searchPast(ctx context.Context, src origin.Historian, prefix, digits string) (*Manifest, error) {
	var changes []origin.Change
	err := c.retry(ctx, c.opts.Patience, func(error) {}, func(ctx context.Context, _ func()) (err error) {
		changes, err = src.History(ctx, prefix)
		return err
	})
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(changes, func(a, b origin.Change) int { return a.At.Compare(b.At) })
	var state pastTree
	for _, change := range changes {
		change.Name = pathIn(prefix, change.Name)
		if !change.Dir && validPath(change.Name) {
			state.apply(change)
		}
	}
	for work := 0; len(state.undos) > 0; state.undo() {
		work += len(state.files)
		if work > maxPastWork {
			return nil, origin.ErrLongHistory
		}
		files := state.visible()
		if revision := model.Revision(files); len(files) > 0 && strings.HasPrefix(revision, digits) {
			return &Manifest{Revision: revision, Files: files}, nil
		}
	}
	return nil, nil
}

func validPath(p string) bool {
	return !slices.ContainsFunc(strings.Split(p, "/"), func(name string) bool { return !validName(name) })
}

// A pastTree is a model's files at one moment, and the way back to each earlier one.
type pastTree struct {
	files []model.File // Sorted by path.
	undos []model.File // What each change replaced. One with no version was absent.
}

func (t *pastTree) apply(change origin.Change) {
	before, _ := model.Find(t.files, change.Name)
	before.Path = change.Name
	after := fileOf("", change.Entry)
	if change.Ended {
		if change.Version != "" && change.Version != before.Version {
			return // Its successor has come first.
		}
		after.Version = ""
	}
	t.undos = append(t.undos, before)
	t.set(after)
}

func (t *pastTree) undo() {
	last := len(t.undos) - 1
	t.set(t.undos[last])
	t.undos = t.undos[:last]
}

func (t *pastTree) search(p string) (int, bool) {
	return slices.BinarySearchFunc(t.files, p, func(f model.File, p string) int { return strings.Compare(f.Path, p) })
}

func (t *pastTree) set(f model.File) {
	i, present := t.search(f.Path)
	switch {
	case present && f.Version == "":
		t.files = slices.Delete(t.files, i, i+1)
	case present:
		t.files[i] = f
	case f.Version != "":
		t.files = slices.Insert(t.files, i, f)
	}
}

// visible leaves out the files that a folder of the same name hides, as a listing does.
func (t *pastTree) visible() []model.File {
	return slices.DeleteFunc(slices.Clone(t.files), func(f model.File) bool {
		i, _ := t.search(f.Path + "/")
		return i < len(t.files) && model.Inside(t.files[i].Path, f.Path)
	})
}

// foldersOf gives dir and the folders in it that hold files, each after its parent.
func foldersOf(dir string, files []model.File) []string {
	folders := []string{dir}
	for _, f := range files {
		for sub := model.Parent(f.Path); sub != ""; sub = model.Parent(sub) {
			folders = append(folders, path.Join(dir, sub))
		}
	}
	slices.Sort(folders)
	return slices.Compact(folders)
}
