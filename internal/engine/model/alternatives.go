package model

// Which sets of weights a selection leaves out as copies of those that it takes.

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// judgeSets picks one of each group of rivals.
func (s *selector) judgeSets() {
	s.verdicts = map[*set]Reason{}
	want := flavour{format: safetensors}
	if !s.chosen.IsZero() {
		want = s.chosen.sets[0].flavour()
	}
	var open []*set
	for _, other := range s.sets {
		s.verdicts[other] = s.judgeBesideChosen(other)
		if s.verdicts[other] == "" && !s.inChosen[other] && other.role != roleProjector {
			open = append(open, other)
		}
	}
	winners := map[*set]bool{}
	flavours := map[[2]string]flavour{} // Of the winners, by home and family.
	for _, winner := range closest(open, want) {
		winners[winner] = true
		flavours[[2]string{winner.home, winner.family}] = winner.flavour()
	}
	for _, other := range open {
		if !winners[other] {
			s.verdicts[other] = differenceOf(other, cmp.Or(flavours[[2]string{other.home, other.family}], want))
		}
	}

	// A format folder with weights goes whole, unless some of those are taken.
	s.dropped = map[string]Reason{}
	for _, other := range s.sets {
		if reason := s.verdicts[other]; other.inFormatFolder() && reason != "" {
			s.dropped[other.formatFolder()] = reason
		}
	}
	for _, other := range s.sets {
		if other.inFormatFolder() && s.verdicts[other] == "" {
			delete(s.dropped, other.formatFolder())
		}
	}
}

// formatFolder gives the folder directly under the set's home that it lies in.
func (s *set) formatFolder() string {
	rest := strings.TrimPrefix(s.folder.path[len(s.home):], "/")
	name, _, _ := strings.Cut(rest, "/")
	return path.Join(s.home, name)
}

// judgeBesideChosen gives why the chosen checkpoint makes a set needless, or "".
func (s *selector) judgeBesideChosen(other *set) Reason {
	switch {
	case s.inChosen[other] || other.folder.opaque:
		return ""
	case other.role == roleTraining:
		return Training
	case s.chosen.IsZero():
		return ""
	}
	lead := s.chosen.sets[0]
	want := flavour{s.chosen.Format, lead.variant}
	root := lead.folder.pipeline
	inPipeline := root != nil && other.folder.pipeline == root && other.folder.aside == root.aside && s.chosen.home == root.path
	switch {
	case other.role == roleProjector && other.home == lead.home && lead.format != gguf:
		return OtherFormat
	case inPipeline && other.role == roleAdapter:
		return Adapter
	case inPipeline && other.home == root.path && s.isLargeAsAComponent(other): // It is a copy of the whole.
		return differenceOf(other, want)
	case slices.ContainsFunc(s.chosen.sets, other.rivals):
		return differenceOf(other, want)
	}
	return ""
}

// isLargeAsAComponent reports whether a set could hold the chosen pipeline's largest
// component, even in half of its precision.
func (s *selector) isLargeAsAComponent(other *set) bool {
	return !slices.ContainsFunc(s.chosen.sets, func(component *set) bool { return component.bytes() > 2*other.bytes() })
}

func (s *set) bytes() (sum int64) {
	for _, f := range s.weights {
		sum += f.Size
	}
	return sum
}

// differenceOf gives how a set that is left out differs from what is wanted.
func differenceOf(s *set, want flavour) Reason {
	switch {
	case s.leftover:
		return OtherVersion
	case s.format == want.format && (s.format == gguf || s.variant != want.variant || s.inFormatFolder()):
		return OtherPrecision
	}
	return OtherFormat
}
