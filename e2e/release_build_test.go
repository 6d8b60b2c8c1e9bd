package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

const releaseList = "../releases/commits.txt"

// eachRelease marks a test as parallel, and runs a subtest for every released commit.
func eachRelease(t *testing.T, test func(t *testing.T, commit string)) {
	t.Parallel()
	list, err := os.ReadFile(releaseList)
	check(t, err)
	commits := strings.Fields(string(list))
	if len(commits) == 0 {
		t.Fatalf("%s names no release", releaseList)
	}
	for _, commit := range commits {
		t.Run(commit, func(t *testing.T) { test(t, commit) })
	}
}

var releaseBuilds sync.Map // From a commit to its func() (string, error), which builds once.

// releasedStoke gives the path of a release's binary, whose version is its commit. To have
// a node run it, set the node's binary.
func releasedStoke(t testing.TB, commit string) string {
	t.Helper()
	needProgram(t, "git", "the git package")
	out, err := exec.Command("git", "cat-file", "-e", commit+"^{commit}").CombinedOutput()
	if err != nil {
		lacks(t, "this test builds the release %s from git's history, which lacks it (%s); use a full clone, or run `git fetch --unshallow`",
			commit, strings.TrimSpace(string(out)))
	}
	build, _ := releaseBuilds.LoadOrStore(commit, sync.OnceValues(func() (string, error) { return buildRelease(commit) }))
	binary, err := build.(func() (string, error))()
	check(t, err)
	return binary
}

// buildRelease works in the folder of today's binary, which TestMain removes.
func buildRelease(commit string) (string, error) {
	const script = `mkdir "$2"
		git -C .. archive -o "$2.tar" "$1"
		tar -xf "$2.tar" -C "$2"
		go build -C "$2" -race=false -trimpath -buildvcs=false -ldflags "-X main.release=$1" -o stoke ./cmd/stoke`
	dir := filepath.Join(filepath.Dir(stoke), commit)
	out, err := exec.Command("sh", "-ec", script, "sh", commit, dir).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("build the release %s: %w\n%s", commit, err, out)
	}
	return filepath.Join(dir, "stoke"), nil
}

// startAs starts a release's daemon. Later commands and daemons are today's again.
func (n *node) startAs(commit string) *node {
	n.t.Helper()
	n.binary = releasedStoke(n.t, commit)
	n.start()
	n.binary = ""
	version := n.status().Version
	if version != commit {
		n.t.Fatalf("the daemon is of version %s; want %s", version, commit)
	}
	return n
}
