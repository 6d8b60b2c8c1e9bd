package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"strings"

	"go.yaml.in/yaml/v3"
)

const maxFile = 1 << 20

// A Node is a place in a YAML file. Its errors name the file and the line.
type Node struct {
	*yaml.Node
	path string
}

// ReadYAML reads a file that holds one document. An empty file is an empty map.
func ReadYAML(path string) (Node, error) {
	f, err := os.Open(path)
	if err != nil {
		return Node{}, fmt.Errorf("%w; check the path", err)
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxFile+1))
	if err != nil {
		return Node{}, err
	} else if len(text) > maxFile {
		return Node{}, fmt.Errorf("%s is over 1 MiB, which no config is; check the path", path)
	}
	root := Node{&yaml.Node{Kind: yaml.MappingNode}, path}
	for in, found := yaml.NewDecoder(bytes.NewReader(text)), false; ; {
		var document yaml.Node
		if err := in.Decode(&document); errors.Is(err, io.EOF) {
			return root, nil
		} else if err != nil {
			return root, fmt.Errorf("%s %s; it must be YAML in UTF-8, indented with spaces", path, withLine(err, text))
		}
		if content := root.at(document.Content[0]); content.Tag != "!!null" {
			if found {
				return root, content.Errorf("a second document begins; remove the --- before it")
			}
			root, found = content, true
		}
	}
}

// withLine adds the line where the parser leaves it out: on the first, at a byte that
// is not UTF-8 or not printable, and at an unknown anchor.
func withLine(err error, text []byte) string {
	cause := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.HasPrefix(cause, "line ") {
		return cause
	}
	lines := bytes.SplitAfter(text, []byte("\n"))
	at := sort.Search(len(lines)-1, func(i int) bool {
		shorter := yaml.Unmarshal(bytes.Join(lines[:i+1], nil), new(yaml.Node))
		return shorter != nil && shorter.Error() == err.Error()
	})
	return fmt.Sprintf("line %d: %s", at+1, cause)
}

func (n Node) at(child *yaml.Node) Node {
	if child.Kind == yaml.AliasNode {
		child = child.Alias
	}
	return Node{child, n.path}
}

// Errorf returns an error at the node's line.
func (n Node) Errorf(format string, args ...any) error {
	return fmt.Errorf("%s line %d: %w", n.path, n.Line, fmt.Errorf(format, args...))
}

// Text gives a single value.
func (n Node) Text() (string, error) {
	if n.Kind != yaml.ScalarNode {
		return "", n.Errorf("expected one value, not a list or a map")
	}
	return strings.TrimSpace(n.Value), nil
}

// Empty reports whether a key has no value.
func (n Node) Empty() bool { return n.Tag == "!!null" }

// Path gives a file's path, which is relative to the YAML file's folder unless it is absolute.
func (n Node) Path(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(filepath.Dir(n.path), name)
}

// EachText calls f for each value of the list called key, and puts its line on an error.
func (n Node) EachText(key string, f func(string) error) error {
	for _, item := range n.Items() {
		text, err := item.Text()
		if err != nil {
			return err
		} else if item.Empty() {
			continue
		} else if err := f(text); err != nil {
			return item.Errorf("%s: %w", key, err)
		}
	}
	return nil
}

// Items gives a list's items. Any other value is a list of one.
func (n Node) Items() []Node {
	if n.Tag == "!!null" {
		return nil
	} else if n.Kind != yaml.SequenceNode {
		return []Node{n}
	}
	items := make([]Node, len(n.Content))
	for i, child := range n.Content {
		items[i] = n.at(child)
	}
	return items
}

// Each calls f for each key of a map. Unless known is nil, a key must be in it,
// though case, and "_" for "-", do not matter.
func (n Node) Each(known []string, f func(key string, value Node) error) error {
	if n.Kind != yaml.MappingNode {
		return n.Errorf("expected lines of `key: value`, with a space after the colon")
	}
	seen := map[string]int{}
	for i := 0; i < len(n.Content); i += 2 {
		at := n.at(n.Content[i])
		key := strings.TrimSpace(at.Value)
		if known != nil {
			key = strings.ToLower(strings.ReplaceAll(key, "_", "-"))
			if !slices.Contains(known, key) {
				return at.Errorf("unknown key %q; %s", at.Value, Suggest(key, known))
			}
		}
		if line, twice := seen[key]; twice {
			return at.Errorf("%s is already set on line %d; keep one, or make it a list", key, line)
		}
		seen[key] = at.Line
		if err := f(key, n.at(n.Content[i+1])); err != nil {
			return err
		}
	}
	return nil
}

const maxSlips = 2

// Resembles reports whether a key is a known one, or a few slips of the finger away.
func Resembles(key string, known []string) bool {
	return slices.ContainsFunc(known, func(other string) bool { return distance(key, other) <= maxSlips })
}

// Suggest names the known key that is a few slips of the finger away, or them all.
func Suggest(key string, known []string) string {
	best := slices.MinFunc(known, func(a, b string) int { return distance(key, a) - distance(key, b) })
	if distance(key, best) <= maxSlips {
		return fmt.Sprintf("did you mean %q?", best)
	}
	return "the keys are " + strings.Join(known, ", ")
}

// distance is the Levenshtein distance.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
