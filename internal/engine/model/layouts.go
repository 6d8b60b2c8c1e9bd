package model

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

// A layout is how one kind of loader expects a model's files to lie. To add one, add an
// entry to the table, and a real tree to layouts_test.go.
type layout struct {
	name string

	// markers are the children, all of them, that make a folder the root of such a
	// model. The name of a folder ends in a slash.
	markers []string
	// parts matches the paths of the subfolders that are loaded with the model,
	// whatever markers they have themselves.
	parts *regexp.Regexp
	// versions matches the start of a path in a folder that holds one version of the model.
	versions *regexp.Regexp
	// current is the file that holds the name of the version which a loader takes.
	current string
	// pipeline says that a checkpoint is the weights of all of its parts together.
	pipeline bool
	// opaque says that the model's own code decides what is loaded, so that no file
	// is known to be an alternative.
	opaque bool

	// format stands in for the markers where one file of weights is a model, in any folder.
	format string
	// companions matches the names of the files beside such weights that load with them.
	companions *regexp.Regexp
}

const (
	pipelineMarker = "model_index.json"
	configMarker   = "config.json"
	adapterMarker  = "adapter_config.json"
)

var (
	anything      = regexp.MustCompile(``)
	projectorName = regexp.MustCompile(`(?i)(^|[-_.])mmproj.*\.gguf$`)
	cacheParts    = regexp.MustCompile(`^(snapshots|refs|blobs|\.no_exist)(/|$)`)
	cacheSnapshot = regexp.MustCompile(`^snapshots/[^/]+`)
)

// layouts is in order: a folder has the first whose markers it has.
var layouts = []layout{
	{name: "diffusers", markers: []string{pipelineMarker}, parts: anything, pipeline: true},
	{name: "MLflow", markers: []string{"MLmodel"}, parts: anything, opaque: true},
	{
		name: "Triton", markers: []string{"config.pbtxt"}, opaque: true,
		parts: regexp.MustCompile(`^\d+(/|$)`), versions: regexp.MustCompile(`^\d+`),
	},
	{name: "Hugging Face cache", markers: []string{"snapshots/", "refs/"}, parts: cacheParts, versions: cacheSnapshot, current: "refs/main"},
	{name: "Hugging Face cache of one commit", markers: []string{"snapshots/", "blobs/"}, parts: cacheParts, versions: cacheSnapshot},
	{name: "sentence-transformers", markers: []string{"modules.json"}, parts: regexp.MustCompile(`^([a-z]+_)?\d+_\w`)},
	{name: "transformers", markers: []string{configMarker}},
	{name: "PEFT", markers: []string{adapterMarker}},
	{name: "TensorFlow", markers: []string{"saved_model.pb"}, parts: regexp.MustCompile(`^(variables|assets)(/|$)`), opaque: true},
	{name: "GGUF", format: gguf, companions: projectorName},
	{name: "ONNX", format: onnx, companions: anything}, // A graph may give its external data any name.
}

// unmarked is the layout of a folder with no markers.
var unmarked = &layout{}

// A Has reports whether a folder has a child of this name. A subfolder's name ends in a slash.
type Has func(dir, name string) bool

func layoutOf(dir string, has Has) *layout {
	lacks := func(name string) bool { return !has(dir, name) }
	for i := range layouts {
		if len(layouts[i].markers) > 0 && !slices.ContainsFunc(layouts[i].markers, lacks) {
			return &layouts[i]
		}
	}
	return unmarked
}

// hasPart reports whether a subfolder, by its path from the root, is one of the layout's parts.
func (l *layout) hasPart(dir string) bool { return l.parts != nil && l.parts.MatchString(dir) }

// versionOf gives the folder of the version that a subfolder lies in, or "".
func (l *layout) versionOf(dir string) string {
	if l.versions == nil || !l.hasPart(dir) {
		return ""
	}
	return l.versions.FindString(dir)
}

// isCompanion reports whether a file of this name loads with weights of this format beside it.
func isCompanion(format, name string) bool {
	return slices.ContainsFunc(layouts, func(l layout) bool {
		return l.companions != nil && l.format == format && l.companions.MatchString(name)
	})
}

// Named gives the folder of the model that a user means by naming dir, or a file in it:
// the outermost pipeline around it; else the nearest folder with config.json or an
// adapter's config, if dir has no markers of its own; else dir itself. The source's
// root, "", is never a model; each file there is its own.
func Named(dir string, has Has) string {
	var pipeline, configured string
	for d := dir; d != ""; d = Parent(d) {
		if has(d, pipelineMarker) {
			pipeline = d
		}
		if configured == "" && (has(d, configMarker) || has(d, adapterMarker)) {
			configured = d
		}
	}
	if pipeline == "" && dir != "" && layoutOf(dir, has) != unmarked {
		return dir
	}
	return cmp.Or(pipeline, configured, dir)
}

// Loaded gives the folder of the model that is being loaded when a file in dir is read:
// the outermost whose layout has dir among its parts, else the one that dir names.
func Loaded(dir string, has Has) string {
	root := Named(dir, has)
	for d := Parent(dir); d != ""; d = Parent(d) {
		if len(d) < len(root) && layoutOf(d, has).hasPart(strings.TrimPrefix(dir, d+"/")) {
			root = d
		}
	}
	return root
}

// LooksLikeModel reports whether a folder's own children show that it is a model. Any
// other folder may hold a whole bucket of models, which is too much to list unasked.
func LooksLikeModel(files []File, folders []string) bool {
	isCopy := func(name string) bool { return isFormatFolder(name, gguf) }
	return len(folders) == 0 || IsMarked(files, folders) ||
		slices.ContainsFunc(files, isBulk) || slices.ContainsFunc(folders, isCopy)
}

// IsMarked reports whether a folder with these children, sorted by name, has a layout's markers.
func IsMarked(files []File, folders []string) bool {
	has := func(_, name string) bool {
		if folder, ok := strings.CutSuffix(name, "/"); ok {
			return slices.Contains(folders, folder)
		}
		_, ok := Find(files, name)
		return ok
	}
	return layoutOf("", has) != unmarked
}
