//go:build real

package e2e

// The real loaders, given a Hub's id and the mount's Hub cache.

import (
	"bufio"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// useHubCache points the real client at a node's cache. With no endpoint it is offline. It gives
// the folder of everything else that the client could write.
func useHubCache(t *testing.T, n *node, endpoint string) (elsewhere string) {
	elsewhere = scratch(t)
	useHub(t, endpoint, "")
	if endpoint == "" {
		t.Setenv("HF_ENDPOINT", "http://localhost:1") // So program sets HF_HUB_OFFLINE.
	}
	for _, name := range []string{"HF_HOME", "HOME", "TMPDIR", "XDG_CACHE_HOME"} {
		t.Setenv(name, elsewhere)
	}
	t.Setenv("HF_HUB_CACHE", n.path(".hf-cache"))
	return elsewhere
}

func mustHoldLittle(t *testing.T, dir string) {
	t.Helper()
	size, err := strconv.Atoi(strings.Fields(shell(t, `du -sb "$1"`, dir))[0])
	if err != nil || size >= 1e6 {
		t.Errorf("the loader wrote %d bytes outside the cache: %v", size, err)
	}
}

func TestRealTransformersLoadsByID(t *testing.T) {
	local := scratch(t)
	program(t, "python", "testdata/by_id.py", "make", local)
	old, latest := folderAsModel(t, local+"/old"), folderAsModel(t, local+"/new")

	t.Run("in memory once, from a Hub API that sends nothing", func(t *testing.T) {
		origin := newOrigin(t)
		origin.PutModel("prod/llama/8b", old)
		n := newNode(t, origin.URL, "--hub-alias", "org/name=prod/llama/8b")
		url := n.listen()
		n.keep()
		n.start()
		elsewhere := useHubCache(t, n, url)
		var mapped map[string]string // From a path to its device and inode.
		out := program(t, "python", "testdata/by_id.py", "share", "org/name", n.path("prod/llama/8b"), local+"/old")
		check(t, json.Unmarshal([]byte(out), &mapped))
		mustHoldLittle(t, elsewhere)
		if files := slices.Compact(slices.Sorted(maps.Values(mapped))); len(files) != 2 {
			t.Errorf("two loads of two shards have mapped %v", mapped)
		}
		n.awaitWritten("prod/llama/8b")
		if twice := n.blobsInMemory(); twice > fewPages {
			t.Errorf("%d bytes are in memory twice", twice)
		}
		n.mustHaveFetchedOnce(origin.Requests(), old.Size())
	})

	t.Run("offline, and overtaken by an upload", func(t *testing.T) {
		origin := newOrigin(t)
		origin.PutModel("org/name", old)
		n := serve(t, origin, "--metadata-ttl", "0")
		first := n.pull("org/name").Revision
		elsewhere := useHubCache(t, n, "")
		cmd := exec.CommandContext(t.Context(), needProgram(t, "python", fromTools), "testdata/by_id.py", "overtaken", "org/name", local+"/old")
		cmd.Env = append(os.Environ(), "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1", "PYTHONDONTWRITEBYTECODE=1")
		var stderr strings.Builder
		cmd.Stderr = &stderr
		stdin, err := cmd.StdinPipe()
		check(t, err)
		stdout, err := cmd.StdoutPipe()
		check(t, err)
		check(t, cmd.Start())
		if bufio.NewScanner(stdout).Scan() {
			origin.PutModel("org/name", latest)
			repo := repoIn(t, n.mount, "org/name")
			eventually(t, "main moves on", func() bool { time.Sleep(100 * time.Millisecond); return repo.ref("main") != first })
			fmt.Fprintln(stdin)
		}
		if err := cmd.Wait(); err != nil {
			t.Fatalf("%v\n%s", err, &stderr)
		}
		mustHoldLittle(t, elsewhere)
	})
}

// loadEachLayoutByID runs in TestRealLoadersOpenEachLayoutWithoutItsSource, which has made the models.
func loadEachLayoutByID(t *testing.T, n *node, endpoint string, want map[string]string) {
	elsewhere := useHubCache(t, n, endpoint)
	var jobs [][2]string
	for _, l := range realLayouts {
		if l.hubID {
			jobs = append(jobs, [2]string{l.name, "org/" + l.name})
		}
	}
	for i, got := range loadLayouts(t, jobs) {
		if got != want[jobs[i][0]] {
			t.Errorf("%s gives another output than its local files", jobs[i][1])
		}
	}
	mustHoldLittle(t, elsewhere)
}

func TestEngineLoadsByID(t *testing.T) {
	rig, origin := newVLLMRig(t), newOrigin(t)
	want := rig.upload(origin, "org/name", 8)
	n := newNode(t, origin.URL)
	url := n.listen()
	n.start()
	compiled := vllmCacheEnv(t, scratch(t))
	for name, env := range map[string][]string{"offline": nil, "with the Hub API": {"HF_HUB_OFFLINE=0", "HF_ENDPOINT=" + url}} {
		t.Run(name, func(t *testing.T) {
			port, home := freePort(t), scratch(t)
			env := slices.Concat(rig.podEnv(), compiled, env, []string{"HF_HUB_CACHE=" + n.path(".hf-cache"), "HF_HOME=" + home})
			server := startVLLM(t, port, env, rig.serveArgs("org/name", port, "--enforce-eager"))
			server.mustGenerate(want)
			mustHoldLittle(t, home)
		})
	}
}
