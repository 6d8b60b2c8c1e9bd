package config

// Values of the form [NAME=]URL?KEY=VALUE, which a file may also give as maps.

import (
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// URLsVar is ListVar for URLs with settings. In a file, each may be a map of its url, its
// settings and perhaps its name. parse gets those as the query of the URL.
func URLsVar[T any](flags *pflag.FlagSet, target *[]T, name, kind string, parse func(string) (T, error), usage string) {
	flags.Var(&urls[T]{list[T]{target, kind, parse, true}}, name, usage)
}

type urls[T any] struct{ list[T] }

func (*urls[T]) takesURLs() {}

// urlsOf reads a map that is one URL with its settings, or that has URLs by name.
func urlsOf(n Node) (values []string, err error) {
	if isOneURL(n) {
		text, err := urlOf(n, "")
		return []string{text}, err
	}
	err = n.Each(nil, func(name string, value Node) error {
		if value.Kind == yaml.MappingNode {
			text, err := urlOf(value, name)
			values = append(values, text)
			return err
		}
		text, err := value.Text()
		values = append(values, name+"="+text)
		return err
	})
	return values, err
}

// isOneURL reports whether a map has a url and its settings. Alone, or beside the names of other URLs, url is a name too.
func isOneURL(n Node) bool {
	hasURL := false
	for i := 0; i < len(n.Content); i += 2 {
		key, value := n.Content[i].Value, n.at(n.Content[i+1])
		isNamedURL := strings.Contains(value.Value, "://") && !strings.HasPrefix(value.Value, "http")
		switch {
		case value.Kind == yaml.MappingNode:
			return false
		case strings.EqualFold(key, "url"):
			hasURL = true
		case isNamedURL:
			return false
		}
	}
	hasOtherKeys := len(n.Content) > 2
	return hasURL && hasOtherKeys
}

var escapeSetting = strings.NewReplacer("%", "%25", "&", "%26", "?", "%3F")

func urlOf(n Node, name string) (string, error) {
	var url string
	var settings []string
	err := n.Each(nil, func(key string, value Node) error {
		text, err := value.Text()
		switch {
		case strings.EqualFold(key, "url"):
			url = text
		case strings.EqualFold(key, "name") && name == "":
			name = text
		case !value.Empty():
			settings = append(settings, escapeSetting.Replace(key+"="+text))
		}
		return err
	})
	if err != nil {
		return "", err
	}
	if url == "" {
		return "", n.Errorf("%s has no url; add one, like `url: s3://bucket/prefix`", name)
	}
	if len(settings) > 0 && strings.HasPrefix(strings.ToLower(url), "file:") {
		return "", n.Errorf("a file:// URL has no settings; keep only its url")
	}
	for _, setting := range settings {
		if strings.Contains(url, "?") {
			url += "&" + setting
		} else {
			url += "?" + setting
		}
	}
	if name != "" {
		url = name + "=" + url
	}
	return url, nil
}
