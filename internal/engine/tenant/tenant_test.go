package tenant

import (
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

const two = "a: {prefixes: [team, x/y/], reads: common, readers: {users: 7}, operators: {users: [8]}}\nb: {prefixes: common/*, cache-quota: 10%, readers: {users: 8}}"

func TestOwnersAndRoles(t *testing.T) {
	table, err := read(t, two)
	if err != nil {
		t.Fatal(err)
	}
	for model, want := range map[string]string{"team": "a", "team/m": "a", "x/y@v1": "a", "teams/m": "default", "x": "default", "common/m": "b"} {
		if got := table.Owner(model).Name; got != want {
			t.Errorf("%s is owned by %s", model, got)
		}
	}
	reader, both := table.User(7), table.User(8)
	if !reader.May(Reader, "common/m") || reader.May(Operator, "team/m") || !both.May(Operator, "team/m") || both.May(Operator, "common/m") || table.User(9).Has(Reader) {
		t.Error("a role is wrong")
	}
	if table.Acting(reader, "common/m").Name != "a" || table.Acting(both, "common/m").Name != "b" || table.Reserved(1000) != 100 {
		t.Error("the wrong tenant pays")
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	for text, want := range map[string]string{
		"a: {prefixes: t}\nb:\n  prefixes:\n  - t/sub": "line 4: prefixes: t/sub overlaps a prefix of a",
		"a: {prefixes: t}\na: {prefixes: u}":           "line 2: a is already set",
		"a: {prefixes: ../t}":                          "line 1: prefixes", "a: {prefixes: /models/t}": "under the mount", "a: {prefixes: team-*}": "whole folders",
		"a:\n  prefixes: t, u": "line 2: prefixes", "a: {prefixes: t, cache-quota: 500}": "less than 1MiB", "a: {prefixes: t, quota: 1G}": "unknown key",
		"a: {priority: 1}": "has no models", "default: {prefixes: t}": "cannot name", "a: {prefixes: t, namespaces: '*'}": "exact name",
		"a: {prefixes: t, readers: {users: no-such-user}}": "no user", "a: {prefixes: t, readers: [7]}": "line 1",
	} {
		if _, err := read(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v; want %s", text, err, want)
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
