package model

// What a loader is expected to read: less than a pull takes, since a read of one file
// must not fetch a data set, or every model, that happens to lie beside it.

import (
	"cmp"
	"path"
	"slices"
)

// What a loader is expected to read besides weights comes smallest first, within these
// limits. A folder may also hold a data set.
const (
	smallFilesBytes = 256 << 20
	smallFilesCount = 512
)

// isLoaded reports whether a loader of the chosen checkpoint is expected to read f, which
// is no alternative to it.
func (s *selector) isLoaded(f File, dir *folder) bool {
	if dir.opaque || s.chosen.IsZero() {
		return true
	}
	if dir.part {
		outsideVersions := s.layout.versions != nil && dir.version == ""
		return !outsideVersions || f.Size <= smallFile
	}
	lead, own := s.chosen.sets[0], s.setOf[f.Path]
	inOtherModel := dir.nested != nil && !Inside(lead.folder.path, dir.nested.path)
	marked := s.folders[s.base].layout != unmarked
	switch {
	case inOtherModel:
		return false
	case own == nil:
		return f.Size <= smallFile || dir == lead.folder && isCompanion(lead.format, path.Base(f.Path))
	case own.role == roleProjector:
		// A loader takes one projector. Where there are several, only its read of one says which.
		return isCompanion(lead.format, path.Base(f.Path)) && (!s.choice.Load || s.projectorsAt(own.home) == 1)
	case !s.isLoadable(s.chosen) || own.plain == lead.plain:
		return false
	case lead.format == onnx && own.format == onnx:
		return marked
	}
	return marked && own.weights[0].Size <= smallFile && len(own.weights) == 1
}

func (s *selector) projectorsAt(home string) (n int) {
	for _, other := range s.sets {
		if other.role == roleProjector && other.home == home {
			n++
		}
	}
	return n
}

// limitSmallFiles leaves out the largest of the small files that pass the limits.
func (s *selector) limitSmallFiles(reasons []Reason) {
	if s.chosen.IsZero() || s.chosen.sets[0].folder.opaque {
		return
	}
	var small []int
	for i, f := range s.files {
		isGraphData := s.chosen.Format == onnx && Parent(f.Path) == s.chosen.sets[0].folder.path
		isNeeded := isGraphData || s.setOf[f.Path] != nil || f.Path == s.choice.File
		if reasons[i] == "" && !isNeeded && f.Size <= smallFile {
			small = append(small, i)
		}
	}
	// The files beside the weights come before those of a subfolder, which may be a data set.
	depth := func(i int) int { return demerit(!Inside(s.chosen.sets[0].folder.path, Parent(s.files[i].Path))) }
	slices.SortStableFunc(small, func(a, b int) int {
		return cmp.Or(cmp.Compare(depth(a), depth(b)), cmp.Compare(s.files[a].Size, s.files[b].Size))
	})
	var bytes int64
	for n, i := range small {
		bytes += s.files[i].Size
		if n >= smallFilesCount || bytes > smallFilesBytes {
			reasons[i] = Unnamed
		}
	}
}
