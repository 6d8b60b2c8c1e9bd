package model

import (
	"path"
	"slices"
)

// FormatOneFiles gives the files of a tree, sorted by path, that a revision of cache
// format 1's first release covered. Those revision names are in users' scripts.
//
// That release took all of a pipeline. Of a folder with config.json it left out each
// subfolder with such a marker of its own, and of any other folder it left out all subfolders.
func FormatOneFiles(tree []File) []File {
	has := func(dir, name string) bool {
		_, ok := Find(tree, path.Join(dir, name))
		return ok
	}
	if has("", pipelineMarker) {
		return tree
	}
	configured := has("", configMarker)
	return slices.DeleteFunc(slices.Clone(tree), func(f File) bool {
		for dir := Parent(f.Path); dir != ""; dir = Parent(dir) {
			if !configured || has(dir, configMarker) || has(dir, pipelineMarker) {
				return true
			}
		}
		return false
	})
}
