package model

// What makes a selection incomplete.

import (
	"maps"
	"path"
	"slices"
)

// missing gives the files that the taken weights need, and the tree lacks.
func (s *selector) missing(c Checkpoint, whole func([]File) bool) (missing []string) {
	if s.version != "" && s.folders[s.version] == nil {
		return []string{s.version + "/"}
	}
	// A pull of all files takes the alternatives too, but a broken alternative harms no load.
	needed := c.sets
	plainPull := !s.choice.All && !s.choice.Load && s.choice.Include == ""
	if plainPull && (s.ambiguous == nil || s.ambiguous.parts) {
		needed = s.sets
	}
	for _, other := range needed {
		if len(missing) < maxMissing && whole(other.weights) {
			missing = append(missing, other.missing...)
		}
	}
	for _, index := range slices.Sorted(maps.Keys(s.facts.Indexes)) {
		f, exists := Find(s.files, index)
		if !exists || s.setOf[index] != nil || !whole([]File{f}) || s.choice.Include != "" {
			continue
		}
		dir := s.folders[Parent(index)]
		inVersion := s.version == "" || dir.version == s.version
		isLoadedPart := dir.part && inVersion
		isLoaded := plainPull || dir.path == s.base || isLoadedPart
		if isLoaded && !s.hasOtherWeights(dir) {
			for _, shard := range s.facts.Indexes[index] {
				missing = append(missing, path.Join(dir.path, shard))
			}
		}
	}
	return missing[:min(len(missing), maxMissing)]
}

// surelyAModel is the size from which a file of any name may be what replaced some shards.
const surelyAModel = 1 << 30

// hasOtherWeights reports whether an index with none of its shards is merely stale: its
// folder has weights that could have replaced them. A small file,
// such as a speaker's voice or a classifier's head, could not.
func (s *selector) hasOtherWeights(dir *folder) bool {
	couldReplace := func(other *set) bool {
		isModel := other.home == dir.path && other.role == roleModel
		hasWeightsFormat := other.format == safetensors || other.format == gguf || other.format == onnx
		return isModel && (other.isNamedAsModel() || hasWeightsFormat)
	}
	return slices.ContainsFunc(s.sets, couldReplace) || slices.ContainsFunc(dir.files, func(f File) bool { return f.Size >= surelyAModel })
}

// Missing gives the shards that the checkpoint needs, and its tree lacks.
func (c Checkpoint) Missing() (missing []string) {
	for _, s := range c.sets {
		missing = append(missing, s.missing...)
	}
	return missing
}
