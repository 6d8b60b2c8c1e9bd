package config

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/spf13/pflag"

	"stoke.dev/stoke/internal/util/units"
)

func load(t *testing.T, text string) (string, error) {
	t.Helper()
	path := t.TempDir() + "/c.yaml"
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	var sources []string
	var size int64
	ListVar(flags, &sources, "source", "", Text, "")
	Var(flags, &size, "cache-size", "", "1", units.ParseSize, "")
	anonymous := flags.Bool("anonymous", false, "")
	flags.String(FileFlag, path, "")
	err := Apply(flags)
	return fmt.Sprint(sources, size, *anonymous), err
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const clean = "source: [a=x, b=y]\ncache-size: 2Ki\nanonymous: true\n"
	wide := "\xff\xfe"
	for _, unit := range utf16.Encode([]rune(clean)) {
		wide += string([]byte{byte(unit), byte(unit >> 8)})
	}
	for _, text := range []string{
		clean, wide, "\uFEFF" + strings.ReplaceAll(clean, "\n", "\r\n"), "---\n# note\n" + clean + "---\n",
		"source:\n  a: x\n  b: y\nCache_Size: '2 KiB'\nanonymous: Yes",
		"source:\n- a: x\n- b=y\ncache-size: 2048\nanonymous: on\n",
		`{"source": ["a=x", "b=y"], "cache-size": 2048, "anonymous": 1}`,
	} {
		if got, err := load(t, text); err != nil || got != "[a=x b=y] 2048 true" {
			t.Errorf("%q gave %s, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "# nothing\n", "cache-size:\n"} {
		if got, err := load(t, text); err != nil || got != "[] 1 false" {
			t.Errorf("%q gave %s, %v", text, got, err)
		}
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	for text, want := range map[string]string{
		"source: x\nsorce: y":                          `line 2: unknown key "sorce"; did you mean "source"?`,
		"source: x\n\nsource: y":                       "line 3: source is already set on line 1",
		"\ncache-size: 1,5G":                           `line 2: cache-size: "1,5G" is not a size`,
		"source: x\r\n# caf\xe9 noir\r\nanonymous: no": "line 2: invalid", "```yaml\nsource: x": "line 1:",
		"source: x\ncache-size: *big\n\n":     "line 2: unknown anchor",
		"anonymous: maybe":                    "line 1: anonymous:",
		"cache-size: [1, 2]":                  "line 1: expected one value",
		"source:\n\t- x":                      "line 2",
		"cache-size:5":                        "line 1: expected lines of `key: value`",
		"source: x\n---\ncache-size: 1":       "line 3: a second document",
		"source: &a\n  x: *a\nanonymous: no ": "expected one value",
	} {
		if _, err := load(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v; want %s", text, err, want)
		}
	}
}

func TestEnvironmentBeatsTheFile(t *testing.T) {
	t.Setenv("STOKE_SOURCE", "c=z, d=w")
	t.Setenv("STOKE_ANONYMOUS", "off")
	if got, err := load(t, "source: a\nanonymous: true\ncache-size: 5"); err != nil || got != "[c=z d=w] 5 false" {
		t.Errorf("got %s, %v", got, err)
	}
}

func FuzzFile(f *testing.F) {
	for _, seed := range []string{
		"source:\n- a: x\n- b=y\ncache-size: 2 KiB\nanonymous: on\n", "\uFEFFsource: &a {x: *a}\r\n---\r\n", "? [a]\n: b",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := load(t, text); err != nil && !strings.Contains(err.Error(), "c.yaml") {
			t.Errorf("the error names no file: %v", err)
		}
	})
}
