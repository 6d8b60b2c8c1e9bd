package model

// What a bare name means.

import (
	"fmt"
	"path"
	"slices"
	"strings"
)

// An AmbiguousError lists one file of each checkpoint that could be meant.
type AmbiguousError struct {
	Choices []string
	rivals  []Checkpoint // One of each group of alternatives among them.
	aside   bool         // None of them is a model's own weights.
	parts   bool         // They are not alternatives, so a pull takes them all.
}

func (e *AmbiguousError) Error() string {
	if e.aside {
		return "it has no weights of its own, only adapters, projectors or training checkpoints; " +
			"name one by adding its file to the model's path: " + listOf(e.Choices)
	}
	return fmt.Sprintf("it holds %d checkpoints; name one by adding its file to the model's path: %s", len(e.Choices), listOf(e.Choices))
}

// An IncompleteError names the files that a checkpoint needs, and its source lacks.
type IncompleteError struct{ Missing []string }

func (e *IncompleteError) Error() string {
	return "its source lacks " + listOf(e.Missing) + "; wait for the upload to end, or upload it again"
}

func listOf(names []string) string {
	const most = 20
	if len(names) > most {
		return strings.Join(names[:most], ", ") + ", …"
	}
	return strings.Join(names, ", ")
}

// maxRivals bounds the groups that each checkpoint is compared with.
const maxRivals = 64

func ambiguous(choices []Checkpoint) *AmbiguousError {
	err := &AmbiguousError{parts: true}
	seen := map[group]Checkpoint{}
	for _, c := range choices {
		err.Choices = append(err.Choices, c.Weights[0].Path)
		own, rivals := c.sets[0].groups()
		hasRival := slices.ContainsFunc(rivals, func(g group) bool { return !seen[g].IsZero() && seen[g].rivals(c) })
		if hasRival && len(err.rivals) < maxRivals && !slices.ContainsFunc(err.rivals, c.rivals) {
			err.rivals = append(err.rivals, c)
		}
		err.parts = err.parts && !hasRival
		for _, g := range own {
			seen[g] = c
		}
	}
	return err
}

// preferences are what a loader that is told nothing looks for, in order. Each narrows
// the checkpoints of one folder, unless none of them passes.
var preferences = []func(Checkpoint) bool{
	func(c Checkpoint) bool { return c.pipeline },
	func(c Checkpoint) bool { return c.pipeline || !c.sets[0].leftover },
	func(c Checkpoint) bool { return c.pipeline || !c.sets[0].inFormatFolder() },
	func(c Checkpoint) bool { return c.hasUsualName() && isTorch(c.Format) },
	func(c Checkpoint) bool { return c.Format == safetensors },
	Checkpoint.hasUsualName,
	func(c Checkpoint) bool { return c.sets[0].family == mainFamily && c.Format != gguf },
	func(c Checkpoint) bool { return c.sets[0].variant == "" && c.Format != gguf },
	func(c Checkpoint) bool { return c.Format == pickle },
	func(c Checkpoint) bool { return c.hasUsualName() && c.sets[0].isSingleFile() },
}

// hasUsualName reports whether a loader that is told nothing would look for c.
func (c Checkpoint) hasUsualName() bool {
	name := path.Base(c.Name)
	if !c.pipeline {
		name = path.Base(c.sets[0].plain)
	}
	switch strings.TrimSuffix(name, path.Ext(name)) {
	case "model":
		return c.Format != pickle // That name is CTranslate2's.
	case "pytorch_model", "diffusion_pytorch_model", "pipeline":
		return true
	}
	return false
}

// isFirstChoice reports whether a loader would prefer no other checkpoint in its folder.
func (c Checkpoint) isFirstChoice() bool {
	if c.IsZero() || c.pipeline {
		return false
	}
	return c.Format == safetensors && c.hasUsualName() && !c.sets[0].inFormatFolder()
}

// keep narrows checkpoints to those that pass, unless none does.
func keep(checkpoints []Checkpoint, passes func(Checkpoint) bool) []Checkpoint {
	kept := slices.DeleteFunc(slices.Clone(checkpoints), func(c Checkpoint) bool { return !passes(c) })
	if len(kept) == 0 {
		return checkpoints
	}
	return kept
}

// An outcome is what defaultIn gives for one folder.
type outcome struct {
	checkpoint Checkpoint
	ambiguous  *AmbiguousError
}

// defaultIn gives the checkpoint that a loader takes from a folder when it is told
// nothing. A folder with no weights that Stoke knows gives the zero Checkpoint.
func (t *Tree) defaultIn(dir string) (Checkpoint, *AmbiguousError) {
	known, ok := t.defaults.Load(dir)
	if !ok {
		known = t.findDefault(dir)
		t.defaults.Store(dir, known)
	}
	return known.(*outcome).checkpoint, known.(*outcome).ambiguous
}

func (t *Tree) findDefault(dir string) *outcome {
	candidates, all := t.candidatesIn(dir)
	if len(candidates) == 0 && len(all) > 0 {
		err := ambiguous(all)
		err.aside = true
		err.parts = t.folders[dir].opaque
		return &outcome{ambiguous: err}
	}

	byHome := map[string][]Checkpoint{}
	var homes []string
	for _, c := range candidates {
		if byHome[c.home] == nil {
			homes = append(homes, c.home)
		}
		byHome[c.home] = append(byHome[c.home], c)
	}
	var best []Checkpoint
	for _, home := range homes {
		best = append(best, preferred(byHome[home])...)
	}
	switch len(best) {
	case 0:
		return &outcome{}
	case 1:
		return &outcome{checkpoint: best[0]}
	}
	return &outcome{ambiguous: ambiguous(best)}
}

// candidatesIn gives the checkpoints under a folder that its name could mean, and all that it has.
func (t *Tree) candidatesIn(dir string) (candidates, all []Checkpoint) {
	var models, adapters []Checkpoint
	for _, c := range t.Checkpoints {
		s := c.sets[0]
		if !slices.ContainsFunc(c.sets, func(s *set) bool { return Inside(s.folder.path, dir) }) {
			continue
		}
		aside := s.folder.asideOf(dir)
		if aside != Sidecar {
			all = append(all, c)
		}
		if aside == "" && s.role == roleModel {
			models = append(models, c)
		} else if aside == "" && s.role == roleAdapter && (c.home == dir || t.isOwnPart(s.folder)) {
			adapters = append(adapters, c)
		}
	}
	atHome := func(c Checkpoint) bool { return c.home == homeOf(dir, c.Format) }
	hasOwnAdapter := slices.ContainsFunc(adapters, atHome)
	hasOwnModel := slices.ContainsFunc(models, atHome)
	isAdapter := hasOwnAdapter && (!hasOwnModel || t.isAdaptersOwn(t.folders[dir]))
	if len(models) == 0 || isAdapter {
		models = adapters
	}
	return keep(models, atHome), all
}

// preferred narrows the checkpoints of one home to those that a loader would look for first.
func preferred(checkpoints []Checkpoint) []Checkpoint {
	best := checkpoints
	for _, prefers := range preferences {
		best = keep(best, prefers)
	}
	if best[0].Format == gguf || best[0].pipeline || best[0].sets[0].isWholeModel() {
		return best
	}
	// Beside parts such as a VAE, a GGUF file is the model itself, and no copy of them.
	models := slices.DeleteFunc(slices.Clone(checkpoints), func(c Checkpoint) bool {
		return c.Format != gguf || c.sets[0].leftover || slices.ContainsFunc(best, c.rivals)
	})
	return append(slices.DeleteFunc(slices.Clone(best), func(c Checkpoint) bool { return c.Format == gguf }), models...)
}

// asideOf gives why a load of the folder base does not read f, or "".
func (f *folder) asideOf(base string) Reason {
	if f.aside == nil || Inside(base, f.aside.path) {
		return ""
	}
	return f.aside.reason
}

// currentVersion gives the folder of the version that the model's own files name, or "".
func (t *Tree) currentVersion() string {
	name := strings.TrimSpace(t.facts.Refs[t.layout.current])
	if name == "" || strings.Contains(name, "/") {
		return ""
	}
	return t.layout.versionOf("snapshots/" + name)
}

// IsAlternative reports whether c is the model's weights: the default, or another format,
// precision or version of that. Adapters, projectors, components and training state are not.
func (t *Tree) IsAlternative(c Checkpoint) bool {
	if c.IsZero() {
		return false
	}
	s := c.sets[0]
	usual, err := t.defaultIn(s.folder.version)
	switch {
	case err != nil: // Several parts of one model are no alternatives.
		return !err.parts && c.IsModel() && slices.ContainsFunc(err.rivals, func(other Checkpoint) bool {
			return c.Name == other.Name || c.rivals(other)
		})
	case usual.IsZero():
		return false
	}
	if c.Name == usual.Name {
		return true
	}
	sameWeights := c.rivals(usual) || s.plain == usual.sets[0].plain
	return sameWeights && s.folder.aside == nil
}
