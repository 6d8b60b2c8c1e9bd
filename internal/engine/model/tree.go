package model

import (
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
)

// A Tree is a model's files, sorted into folders and checkpoints. It never changes.
type Tree struct {
	// Checkpoints has every loadable set of weights, adapters and training state too.
	Checkpoints []Checkpoint

	files   []File
	facts   Facts
	layout  *layout // Of the root.
	folders map[string]*folder
	sets    []*set          // In natural order.
	setOf   map[string]*set // By the path of a shard or an index.
	holder  map[string]int  // The same, to the first of Checkpoints that has the file.

	defaults sync.Map // From a folder's path to its *outcome, once that has been asked for.
}

// A folder is one folder of a Tree, its root included.
type folder struct {
	path   string
	parent *folder // Nil for the root.
	files  []File
	sets   []*set
	layout *layout

	hasGraph    bool    // It holds an ONNX graph.
	hasTraining bool    // It holds what is surely training state.
	part        bool    // The root's layout loads it.
	opaque      bool    // It is, or lies in, a model whose own code decides what is loaded.
	pipeline    *folder // The outermost pipeline that it is, or lies in.
	version     string  // The folder of the model's version that it lies in.
	// aside is the deepest folder, of itself and those above it, that no plain load reads.
	aside  *folder
	reason Reason // Why this folder is aside, if aside points at it.
	// nested is the deepest folder, of itself and those above it, that holds a model or weights
	// of its own and is not one of the root layout's parts.
	nested *folder
}

// Arrange sorts files, which are in the order of their paths, into a tree. An index that
// has been read says which files belong together; names say it otherwise.
func Arrange(files []File, facts Facts) *Tree {
	t := &Tree{files: files, facts: facts, folders: map[string]*folder{"": {}}, setOf: map[string]*set{}, holder: map[string]int{}}
	for _, f := range files {
		dir := t.folder(Parent(f.Path))
		dir.files = append(dir.files, f)
		dir.hasTraining = dir.hasTraining || trainingName.MatchString(path.Base(f.Path))
		dir.hasGraph = dir.hasGraph || strings.HasSuffix(f.Path, ".onnx")
	}
	t.layout = layoutOf("", t.has)

	paths := slices.Sorted(maps.Keys(t.folders)) // A folder comes after those above it.
	for _, p := range paths {
		t.placeFolder(t.folders[p])
	}
	t.findSets()
	for _, p := range paths {
		t.judgeFolder(t.folders[p])
	}
	t.findCheckpoints()
	return t
}

// folder gives the folder at a path, and makes it and those above it if need be.
func (t *Tree) folder(p string) *folder {
	if t.folders[p] == nil {
		t.folders[p] = &folder{path: p, parent: t.folder(Parent(p))}
	}
	return t.folders[p]
}

func (t *Tree) has(dir, name string) bool {
	if strings.HasSuffix(name, "/") {
		return t.folders[path.Join(dir, name)] != nil
	}
	_, ok := Find(t.folders[dir].files, path.Join(dir, name))
	return ok
}

// placeFolder notes what the layouts around a folder make of it.
func (t *Tree) placeFolder(f *folder) {
	f.layout = layoutOf(f.path, t.has)
	if f.parent != nil {
		f.part = t.layout.hasPart(f.path)
		f.version = t.layout.versionOf(f.path)
		f.opaque = f.parent.opaque
		f.pipeline = f.parent.pipeline
	}
	f.opaque = f.opaque || f.layout.opaque
	if f.pipeline == nil && f.layout.pipeline {
		f.pipeline = f
	}
}

// judgeFolder notes whether a folder belongs to a plain load of the model.
func (t *Tree) judgeFolder(f *folder) {
	if f.parent == nil {
		return
	}
	f.aside = f.parent.aside
	f.nested = f.parent.nested
	if !f.part && (f.layout != unmarked || len(f.sets) > 0) {
		f.nested = f
	}
	switch {
	case sidecarFolder.MatchString(f.path):
		f.reason = Sidecar
	case trainingFolder.MatchString(path.Base(f.path)):
		f.reason = Training
	case t.isAdapter(f):
		f.reason = Adapter
	}
	if f.reason != "" {
		f.aside = f
	}
}

// isAdapter reports whether a subfolder holds an adapter for the model. One that is a
// version or a module of the model is the model's own.
func (t *Tree) isAdapter(f *folder) bool {
	if t.isOwnPart(f) {
		return false
	}
	if t.has(f.path, adapterMarker) {
		return t.isAdaptersOwn(f)
	}
	hasOther := slices.ContainsFunc(f.sets, func(s *set) bool { return s.role != roleAdapter })
	return f.layout == unmarked && len(f.sets) > 0 && !hasOther
}

// isAdaptersOwn reports whether a folder has an adapter's config, and no whole model beside it.
func (t *Tree) isAdaptersOwn(f *folder) bool {
	isModel := func(s *set) bool { return s.role == roleModel && s.isWholeModel() }
	return t.has(f.path, adapterMarker) && !slices.ContainsFunc(f.sets, isModel)
}

// isOwnPart reports whether a folder is one of the model's versions or modules, and not just inside one.
func (t *Tree) isOwnPart(f *folder) bool {
	return f.part && !t.layout.pipeline && (f.version == f.path || f.parent.parent == nil)
}

// Owns reports whether reading the files of a folder is a load of this model, and not
// of one that is nested in it.
func (t *Tree) Owns(dir string) bool {
	const root = "root" // Loaded takes "" for the top of a source.
	has := func(d, name string) bool {
		d = strings.TrimPrefix(d[len(root):], "/")
		return t.folders[d] != nil && t.has(d, name)
	}
	return Loaded(path.Join(root, dir), has) == root
}

// IsMarked reports whether the tree's root has a layout's markers.
func (t *Tree) IsMarked() bool { return t.layout != unmarked }

// IsCollection reports whether the tree only holds other models.
func (t *Tree) IsCollection() bool {
	root := t.folders[""]
	if len(t.folders) == 1 || t.layout != unmarked || slices.ContainsFunc(root.files, isBulk) {
		return false
	}
	for _, f := range t.folders {
		if f.layout != unmarked {
			return true
		}
	}
	if slices.ContainsFunc(t.sets, func(s *set) bool { return s.home == "" }) {
		return false
	}
	return !slices.ContainsFunc(root.files, func(f File) bool {
		return !documentName.MatchString(f.Path) && !sidecarName.MatchString(f.Path)
	})
}
