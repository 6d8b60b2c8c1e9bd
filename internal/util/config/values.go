package config

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

type value[T any] struct {
	target     *T
	kind, text string
	parse      func(string) (T, error)
}

// Var defines a flag that parse reads into target. kind is its word in the help.
// An empty default leaves target as it is.
func Var[T any](flags *pflag.FlagSet, target *T, name, kind, byDefault string, parse func(string) (T, error), usage string) {
	v := &value[T]{target: target, kind: kind, parse: parse}
	if byDefault != "" {
		if err := v.Set(byDefault); err != nil {
			panic(err)
		}
	}
	flags.Var(v, name, usage)
}

func (v *value[T]) Type() string   { return v.kind }
func (v *value[T]) String() string { return v.text }

func (v *value[T]) Set(text string) error {
	parsed, err := v.parse(text)
	if err == nil {
		*v.target, v.text = parsed, text
	}
	return err
}

type list[T any] struct {
	target *[]T
	kind   string
	parse  func(string) (T, error)
	pairs  bool
}

// ListVar defines a flag that repeats. In the environment its values are
// separated by commas, and in a file they are a list, or a map for NAME=VALUE.
func ListVar[T any](flags *pflag.FlagSet, target *[]T, name, kind string, parse func(string) (T, error), usage string) {
	flags.Var(&list[T]{target, kind, parse, true}, name, usage)
}

// NamesVar is ListVar for values that are never NAME=VALUE.
func NamesVar[T any](flags *pflag.FlagSet, target *[]T, name, kind string, parse func(string) (T, error), usage string) {
	flags.Var(&list[T]{target, kind, parse, false}, name, usage)
}

func (l *list[T]) Type() string     { return l.kind }
func (l *list[T]) String() string   { return "" }
func (l *list[T]) takesPairs() bool { return l.pairs }

func (l *list[T]) Set(text string) error {
	parsed, err := l.parse(text)
	if err == nil {
		*l.target = append(*l.target, parsed)
	}
	return err
}

func repeats(flag *pflag.Flag) bool {
	_, ok := flag.Value.(interface{ takesPairs() bool })
	return ok
}

// Text is the parser of a value that is taken as it is.
func Text(text string) (string, error) { return text, nil }

// Bool reads true and false in any of their usual spellings.
func Bool(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "true", "t", "yes", "y", "on", "1":
		return true, nil
	case "false", "f", "no", "n", "off", "0":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither true nor false", text)
}

// AutoOrOff reads "auto" as true and "off" as false. YAML tools often turn a bare
// off into false, so Bool's spellings count too.
func AutoOrOff(text string) (bool, error) {
	if strings.EqualFold(strings.TrimSpace(text), "auto") {
		return true, nil
	}
	on, err := Bool(text)
	if err != nil {
		return false, fmt.Errorf("%q is neither auto nor off", text)
	}
	return on, nil
}

// OneOf returns a parser of the given words, in any case.
func OneOf(words ...string) func(string) (string, error) {
	return func(text string) (string, error) {
		if word := strings.ToLower(strings.TrimSpace(text)); slices.Contains(words, word) {
			return word, nil
		}
		return "", fmt.Errorf("%q is not one of %s", text, strings.Join(words, ", "))
	}
}

// Count returns a parser of whole numbers from least to most.
func Count(least, most int) func(string) (int, error) {
	return func(text string) (int, error) {
		n, err := strconv.Atoi(strings.TrimSpace(text))
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("%q is not a whole number from %d to %d", text, least, most)
		}
		return n, nil
	}
}

type tree[T any] struct {
	target *T
	name   string
	read   func(Node) (T, error)
}

// TreeVar defines a flag that names a YAML file. In the config file, its key may also
// hold that YAML itself. The file may repeat the key at its top.
func TreeVar[T any](flags *pflag.FlagSet, target *T, name string, read func(Node) (T, error), usage string) {
	flags.Var(&tree[T]{target, name, read}, name, usage)
}

// unwrap allows for a file that repeats the setting's name at its top.
func (t *tree[T]) unwrap(n Node) Node {
	if n.Kind == yaml.MappingNode && len(n.Content) == 2 && n.Content[0].Value == t.name {
		return n.at(n.Content[1])
	}
	return n
}

func (t *tree[T]) Type() string   { return "file" }
func (t *tree[T]) String() string { return "" }

func (t *tree[T]) Set(path string) error {
	root, err := ReadYAML(path)
	if err != nil {
		return err
	}
	hasNoDocument := root.Line == 0
	if hasNoDocument || t.unwrap(root).Empty() { // It may have been cut short, and to go on would drop all of its rules.
		return fmt.Errorf("%s has no %s; if there are to be none, write {} in it", path, t.name)
	}
	return t.setTree(root)
}

func (t *tree[T]) setTree(n Node) (err error) {
	*t.target, err = t.read(t.unwrap(n))
	return err
}
