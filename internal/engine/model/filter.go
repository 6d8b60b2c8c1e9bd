package model

import (
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// Limits on the patterns of one flag, since each is tried on every file.
const (
	maxGlobs     = 64
	maxGlobBytes = 256
)

// Globs is a list of patterns, as one string so that it can be compared. In JSON it is a list.
type Globs string

// NewGlobs checks the patterns.
func NewGlobs(patterns []string) (Globs, error) {
	if len(patterns) > maxGlobs {
		return "", fmt.Errorf("there are %d patterns, and the limit is %d", len(patterns), maxGlobs)
	}
	clean := make([]string, len(patterns))
	for i, pattern := range patterns {
		clean[i] = strings.TrimPrefix(strings.TrimSuffix(pattern, "/"), "./")
		switch {
		case len(pattern) > maxGlobBytes || strings.Count(pattern, "{") > 2 || strings.Count(pattern, "**") > 2:
			return "", fmt.Errorf("the pattern %.40q is past the limit of %d bytes, two {} and two **", pattern, maxGlobBytes)
		case clean[i] == "" || path.IsAbs(pattern) || strings.Contains(pattern, "\x00") || !doublestar.ValidatePattern(pattern):
			return "", fmt.Errorf("%q is not a pattern; write a path in the model's folder, like '*.json' or 'adapters/*'", pattern)
		}
	}
	return Globs(strings.Join(clean, "\x00")), nil
}

// List gives the patterns.
func (g Globs) List() []string {
	if g == "" {
		return nil
	}
	return strings.Split(string(g), "\x00")
}

// MarshalJSON implements json.Marshaler.
func (g Globs) MarshalJSON() ([]byte, error) { return json.Marshal(g.List()) }

// UnmarshalJSON implements json.Unmarshaler.
func (g *Globs) UnmarshalJSON(text []byte) error {
	var patterns []string
	err := json.Unmarshal(text, &patterns)
	if err == nil {
		*g, err = NewGlobs(patterns)
	}
	return err
}

// matchesAny reports whether one of the patterns matches the file or a folder above it.
// A pattern with no slash matches a name at any depth.
func matchesAny(patterns []string, file string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		for p := file; p != ""; p = Parent(p) {
			name := p
			if !strings.Contains(pattern, "/") {
				name = path.Base(p)
			}
			if doublestar.MatchUnvalidated(pattern, name) {
				return true
			}
		}
		return false
	})
}

// Unmatched gives the first pattern that matches none of the files, or "".
func (g Globs) Unmatched(files []File) string {
	for _, pattern := range g.List() {
		if !slices.ContainsFunc(files, func(f File) bool { return matchesAny([]string{pattern}, f.Path) }) {
			return pattern
		}
	}
	return ""
}
