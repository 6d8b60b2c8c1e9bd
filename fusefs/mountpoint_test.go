package fusefs

import (
	"errors"
	"os"
	"strings"
	"testing"
)

func TestTheMountTableGivesAFoldersType(t *testing.T) {
	if got := mountedAs("/proc"); got != "proc" {
		t.Errorf("/proc is mounted as %q", got)
	}
	if got := mountedAs(t.TempDir()); got != "" {
		t.Errorf("a plain folder is mounted as %q", got)
	}
}

func TestPrepareFollowsLinksAndRefusesToHideFiles(t *testing.T) {
	dir := Resolve(t.TempDir())
	if err := errors.Join(os.Symlink("made/later", dir+"/link"), os.Symlink("loop", dir+"/loop")); err != nil {
		t.Fatal(err)
	}
	if got, err := Prepare(dir + "/link"); got != dir+"/made/later" || err != nil {
		t.Errorf("a link to a missing folder gave %q, %v", got, err)
	}
	for path, cause := range map[string]string{dir: "not empty", dir + "/loop": "cannot make"} {
		if _, err := Prepare(path); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s gave %v; want %q", path, err, cause)
		}
	}
}

func TestPrepareTakesATreeOfEmptyFolders(t *testing.T) {
	dir := Resolve(t.TempDir())
	if err := os.MkdirAll(dir+"/llama/3.1-8b", 0o755); err != nil {
		t.Fatal(err)
	}
	if _, err := Prepare(dir); err != nil {
		t.Error(err)
	}
	if err := os.WriteFile(dir+"/llama/3.1-8b/w", nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Prepare(dir); err == nil || !strings.Contains(err.Error(), "llama/3.1-8b/w") {
		t.Errorf("a file deep inside gave %v", err)
	}
}
