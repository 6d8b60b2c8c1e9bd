// Package config fills a command's flags from the environment and a YAML file.
// A flag beats the environment, which beats the file, and all three go through
// the flag's own parser.
package config

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// FileFlag is the flag that names the file.
const FileFlag = "config"

// EnvName gives a flag's name in the environment.
func EnvName(flag string) string {
	return "STOKE_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// Apply sets the flags that the command line left alone.
func Apply(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		text := strings.TrimSpace(os.Getenv(EnvName(flag.Name)))
		if flag.Changed || text == "" || err != nil || flag.Name == "help" {
			return
		}
		values := []string{text}
		if repeats(flag) {
			values = strings.Split(text, ",")
		}
		err = set(flag, values)
		if err != nil {
			err = fmt.Errorf("%s: %w", EnvName(flag.Name), err)
		}
	})
	if file := flags.Lookup(FileFlag); err == nil && file != nil && file.Value.String() != "" {
		return applyFile(flags, file.Value.String())
	}
	return err
}

func set(flag *pflag.Flag, values []string) error {
	for _, text := range values {
		if flag.Value.Type() == "bool" {
			on, err := Bool(text)
			if err != nil {
				return err
			}
			text = strconv.FormatBool(on)
		}
		if err := flag.Value.Set(strings.TrimSpace(text)); err != nil {
			return err
		}
		flag.Changed = true
	}
	return nil
}

func applyFile(flags *pflag.FlagSet, path string) error {
	root, err := ReadYAML(path)
	if err != nil {
		return err
	}
	var known []string
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Name != FileFlag && flag.Name != "help" {
			known = append(known, flag.Name)
		}
	})
	return root.Each(known, func(key string, value Node) error {
		flag := flags.Lookup(key)
		if tree, ok := flag.Value.(interface{ setTree(Node) error }); ok && value.Kind != yaml.ScalarNode {
			if flag.Changed {
				return nil
			}
			return tree.setTree(value)
		}
		items := []Node{value}
		if repeats(flag) {
			items = value.Items()
		}
		given := flag.Changed
		for _, item := range items {
			values, err := valuesOf(item, flag)
			if err != nil {
				return err
			} else if given {
				continue
			} else if err := set(flag, values); err != nil {
				return item.Errorf("%s: %w", key, err)
			}
		}
		return nil
	})
}

// valuesOf reads one value or, for a flag that takes them, also a map from NAME to value.
func valuesOf(n Node, flag *pflag.Flag) (values []string, err error) {
	_, takesURLs := flag.Value.(interface{ takesURLs() })
	switch list, _ := flag.Value.(interface{ takesPairs() bool }); {
	case n.Tag == "!!null":
	case takesURLs && n.Kind == yaml.MappingNode:
		return urlsOf(n)
	case list != nil && list.takesPairs() && n.Kind == yaml.MappingNode:
		err = n.Each(nil, func(name string, value Node) error {
			text, err := value.Text()
			values = append(values, name+"="+text)
			return err
		})
	default:
		text, err := n.Text()
		return []string{text}, err
	}
	return values, err
}
