package main

// The surface is every name that a user's scripts, configs and dashboards may rely on.
// These files derive it from the code, one name a line, and compare it with releases/.

import (
	"flag"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	moduleRoot     = "../.."
	commitsFile    = "releases/commits.txt"
	unreleasedFile = "releases/unreleased.txt"
)

var addNames = flag.Bool("add-names", false, "add the surface's new names to "+unreleasedFile+"; it never removes one")

// A surface is a set of lines. Each begins with its kind, such as "flag" or "route".
type surface map[string]bool

func (s surface) add(words ...string) { s[strings.Join(words, " ")] = true }

// without gives the lines that other lacks, sorted.
func (s surface) without(other surface) []string {
	lines := slices.Sorted(maps.Keys(s))
	return slices.DeleteFunc(lines, func(line string) bool { return other[line] })
}

func TestTheSurfaceIsKept(t *testing.T) {
	released, unreleased := readReleased(t), readList(t, unreleasedFile)
	listed := maps.Clone(unreleased)
	for _, names := range released {
		maps.Copy(listed, names)
	}

	today, code := surface{}, loadCode(t)
	today.addCommands(t)
	today.addNestedKeys(code)
	today.addNamedVariables(code)
	today.addJSON(t, code)
	today.addPython(t)
	servers := startServers(t)
	today.addRoutes(t, servers, candidateRoutes(t, code, listed))
	today.addMetrics(t, servers)

	for commit, names := range released {
		advice := "These names of the release " + commit + " are gone or changed; restore each, and add the new one beside it:"
		reportLines(t, names.without(today), advice)
	}
	reportLines(t, unreleased.without(today), "These names are gone or changed; if that is meant, delete them from "+unreleasedFile+":")
	added := today.without(listed)
	if !*addNames {
		reportLines(t, added, "These names are new; to list them, run `make surface`:")
		return
	}
	for _, line := range added {
		unreleased.add(line)
	}
	writeList(t, unreleasedFile, unreleased)
}

func reportLines(t *testing.T, lines []string, advice string) {
	t.Helper()
	if len(lines) > 0 {
		t.Errorf("%s\n%s", advice, strings.Join(lines, "\n"))
	}
}

// readReleased gives, by commit, the names that each release was the first to have.
func readReleased(t *testing.T) map[string]surface {
	released := map[string]surface{}
	for commit := range readList(t, commitsFile) {
		file := "releases/" + commit + ".txt"
		if !exists(filepath.Join(moduleRoot, file)) {
			t.Fatalf("the release %s has no list of names; run `git mv %s %s && touch %[2]s`", commit, unreleasedFile, file)
		}
		released[commit] = readList(t, file)
	}
	if len(released) == 0 {
		t.Fatalf("%s names no release", commitsFile)
	}
	return released
}

func readList(t *testing.T, file string) surface {
	text, err := os.ReadFile(filepath.Join(moduleRoot, file))
	must(t, err)
	list := surface{}
	list.addLines(string(text))
	return list
}

func (s surface) addLines(text string) {
	for line := range strings.Lines(text) {
		s.add(strings.Fields(line)...)
	}
	delete(s, "")
}

func writeList(t *testing.T, file string, list surface) {
	var text strings.Builder
	for _, line := range slices.Sorted(maps.Keys(list)) {
		text.WriteString(line + "\n")
	}
	must(t, os.WriteFile(filepath.Join(moduleRoot, file), []byte(text.String()), 0o644))
}

func (s surface) addPython(t *testing.T) {
	modules, err := filepath.Glob(moduleRoot + "/python/stoke/*.py")
	must(t, err)
	for _, module := range modules {
		_, err := os.Stat(module) // So that `go test` forgets its cached result when one changes.
		must(t, err)
	}
	s.addLines(string(output(t, "python3", "-B", "testdata/python_surface.py", moduleRoot+"/python/stoke")))
}

func output(t *testing.T, program string, args ...string) []byte {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, &stderr)
	}
	return out
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
