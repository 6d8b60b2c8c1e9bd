package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

// The linter passes over a package that no rule names.
func TestEveryPackageHasAnImportRule(t *testing.T) {
	rules, err := os.ReadFile("../../.golangci.yml")
	if err != nil {
		t.Fatal(err)
	}
	packages, err := exec.Command("go", "list", "-f", "{{if .GoFiles}}{{.ImportPath}}{{end}}", "../../...").Output()
	if err != nil {
		t.Fatal(err)
	}
	for name := range strings.FieldsSeq(string(packages)) {
		folder := strings.TrimPrefix(name, "stoke.dev/stoke/")
		if !strings.Contains(string(rules), `"${config-path}/`+folder+`/*.go"`) {
			t.Errorf("%s has no rule in .golangci.yml; add one, and a row in docs/architecture.md", folder)
		}
	}
}
