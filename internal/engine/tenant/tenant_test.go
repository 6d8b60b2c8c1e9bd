package tenant

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/util/config"
)

func read(t *testing.T, text string) (*Table, error) {
	path := t.TempDir() + "/tenants.yaml"
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	root, err := config.ReadYAML(path)
	if err != nil {
		return nil, err
	}
	return Read(root)
}

const two = "a: {prefixes: [team, x/y/], reads: common, readers: {users: 7}, operators: {users: [8]}}\n" +
	"b: {prefixes: common/*, cache-quota: 10%, readers: {users: 8}}"

func TestOwnersAndRoles(t *testing.T) {
	table, err := read(t, two)
	if err != nil {
		t.Fatal(err)
	}
	for model, want := range map[string]string{
		"team": "a", "team/m": "a", "x/y@v1": "a", "teams/m": "default", "x": "default", "common/m": "b", "": "default",
	} {
		if got := table.Owner(model).Name; got != want {
			t.Errorf("%s is owned by %s", model, got)
		}
	}
	reader, both := table.User(7), table.User(8)
	if !reader.May(Reader, "common/m") || reader.May(Operator, "team/m") {
		t.Error("the reader's role is wrong")
	}
	if !both.May(Operator, "team/m") || both.May(Operator, "common/m") {
		t.Error("the operator's role is wrong")
	}
	if table.User(9).Has(Reader) {
		t.Error("a stranger has a role")
	}
	if table.Acting(reader, "common/m").Name != "a" || table.Acting(both, "common/m").Name != "b" || table.Reserved(1000) != 100 {
		t.Error("the wrong tenant pays")
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	for text, want := range map[string]string{
		"a: {prefixes: t}\nb:\n  prefixes:\n  - t/sub":     "line 4: prefixes: t/sub overlaps a prefix of a",
		"a: {prefixes: t}\na: {prefixes: u}":               "line 2: a is already set",
		"a: {prefixes: ../t}":                              "line 1: prefixes",
		"a: {prefixes: /models/t}":                         "under the mount",
		"a: {prefixes: team-*}":                            "whole folders",
		"a:\n  prefixes: t, u":                             "line 2: prefixes",
		"a: {prefixes: t, cache-quota: 500}":               "less than 1MiB",
		"a: {prefixes: t, quota: 1G}":                      "unknown key",
		"a: {priority: 1}":                                 "has no models",
		"default: {prefixes: t}":                           "cannot name",
		"a: {prefixes: t, namespaces: '*'}":                "exact name",
		"a: {prefixes: t, readers: {users: no-such-user}}": "no user",
		"a: {prefixes: t, readers: [7]}":                   "line 1",
	} {
		if _, err := read(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v; want %s", text, err, want)
		}
	}
}

func TestAFileIsTakenAtEachLimitAndNotPastIt(t *testing.T) {
	letters := func(n int) string { return strings.Repeat("x", n) }
	for _, c := range []struct {
		limit int
		words string
		file  func(n int) string
	}{
		{128, "1 to 128", func(n int) string { return letters(n) + ": {prefixes: t}" }},
		{1024, "limit of 1024 bytes", func(n int) string { return "a: {reads: " + letters(n) + "}" }},
		{63, "at most 63", func(n int) string { return "a: {prefixes: t, namespaces: " + letters(n) + "}" }},
		{1000, "limit of 1000 tenants", func(n int) (text string) {
			for i := range n {
				text += fmt.Sprintf("t%d: {prefixes: p%d}\n", i, i)
			}
			return text
		}},
		{10, "limit of 10000 entries", func(n int) string { // Each alias counts for all that it stands for.
			text := "t0: {reads: &all [" + strings.Repeat("p,", 1000) + "]}\n"
			for i := 1; i < n; i++ {
				text += fmt.Sprintf("t%d: {reads: *all}\n", i)
			}
			return text
		}},
	} {
		if _, err := read(t, c.file(c.limit)); err != nil {
			t.Errorf("at %s: %v", c.words, err)
		}
		if _, err := read(t, c.file(c.limit+1)); err == nil || !strings.Contains(err.Error(), c.words) {
			t.Errorf("got %v; want %s", err, c.words)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(two)
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(strings.ToLower(text), "token") { // It would open whatever file it named.
			return
		}
		table, err := read(t, text)
		for i := 0; err == nil && i < len(table.Tenants); i++ {
			for _, prefix := range table.Tenants[i].Prefixes {
				if table.Owner(prefix+"/m") != table.Tenants[i] {
					t.Errorf("%s has two owners", prefix)
				}
			}
		}
	})
}
