package main

// Routes. A server cannot list its own, so each is asked for every route that there may be.

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

var (
	routePattern = regexp.MustCompile(`^(GET|HEAD|POST|PUT|PATCH|DELETE) /\S*$`)
	placeholder  = regexp.MustCompile(`\{[^}]*\}`)
)

// candidateRoutes gives the patterns in the code, and those already listed. The Hub API
// parses its paths itself, so its new routes are found through the OpenAPI file.
func candidateRoutes(t *testing.T, code codebase, listed surface) []string {
	candidates := surface{}
	for _, pattern := range code.constants(routePattern) {
		candidates.add(strings.TrimSuffix(pattern, "{$}"))
	}
	for line := range listed {
		words := strings.Fields(line)
		if words[0] == "route" {
			candidates.add(words[2:]...)
		}
	}
	text, err := os.ReadFile(moduleRoot + "/docs/openapi.yaml")
	must(t, err)
	var described struct{ Paths map[string]map[string]any }
	must(t, yaml.Unmarshal(text, &described))
	for path, operations := range described.Paths {
		for method := range operations {
			route := strings.ToUpper(method) + " " + path
			if routePattern.MatchString(route) {
				candidates.add(route)
			}
		}
	}
	return slices.Sorted(maps.Keys(candidates))
}

// samplePath fills in a route's placeholders.
func samplePath(pattern string) string {
	path := sampleFile
	if strings.Contains(pattern, "/tree/") {
		path = sampleFolder
	}
	filled := strings.NewReplacer("{repo}", sampleRepo, "{path}", path).Replace(pattern)
	return placeholder.ReplaceAllString(filled, "main")
}

func (s surface) addRoutes(t *testing.T, servers map[string]server, candidates []string) {
	for name, server := range servers {
		for _, route := range candidates {
			method, pattern, _ := strings.Cut(route, " ")
			status, body := server.ask(t, method, samplePath(pattern))
			if !isRouted(method, status, body) {
				continue
			}
			s.add("route", name, route)
			if status == http.StatusOK && strings.Contains(pattern, "{repo}") {
				s.addHubAnswer(route, body)
			}
		}
	}
}

func isRouted(method string, status int, body []byte) bool {
	if status == http.StatusNotFound {
		return method != http.MethodHead && !bytes.Contains(body, []byte("there is no route"))
	}
	return status != http.StatusMethodNotAllowed
}

// addHubAnswer takes the fields from a real answer, since the Hub's are not types of package api.
func (s surface) addHubAnswer(route string, body []byte) {
	s.add("hub", route, "succeeds")
	var answer any
	err := json.Unmarshal(body, &answer)
	if err == nil {
		s.addDecoded("hub "+route+" ", answer)
	}
}

func (s surface) addDecoded(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		for key, field := range value {
			s.addDecoded(path+"."+key, field)
		}
	case []any:
		s.add(strings.TrimSpace(path), "array")
		for _, item := range value {
			s.addDecoded(path+"[]", item)
		}
	case nil:
		s.add(path, "null")
	default:
		kinds := map[string]string{"float64": "number", "bool": "boolean", "string": "string"}
		s.add(path, kinds[fmt.Sprintf("%T", value)])
	}
}
