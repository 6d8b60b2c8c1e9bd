//go:build real

package e2e

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/internal/sim/hubstub"
)

// quickStart gives the README's section of that name.
func quickStart(t *testing.T) string {
	readme, err := os.ReadFile("../README.md")
	check(t, err)
	_, rest, found := strings.Cut(string(readme), "\n## Quick start\n")
	if !found {
		t.Fatal("the README has no section named Quick start")
	}
	section, _, _ := strings.Cut(rest, "\n## ")
	return section
}

// matches gives the first group of each match, of which there must be one.
func matches(t *testing.T, pattern, text string) (groups []string) {
	t.Helper()
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	if len(groups) == 0 {
		t.Fatalf("nothing matches %s in:\n%s", pattern, text)
	}
	return groups
}

// newMachine makes a new mount namespace look like a machine with a checkout and no Stoke,
// then runs $1 as the user $2. The user gets the tools, which may be in a private home
// folder, and a layer over the build cache, which spares minutes of compiling.
const newMachine = `
	mkdir tools tools/python tools/go tools/modules tools/cache layer var-cache home home/stoke
	tar -c -C "$CHECKOUT" --exclude-caches-all --exclude ./.git --exclude ./bin --exclude ./dist . | tar -x -C home/stoke
	mount --bind -o ro "$PYTHON_PREFIX" tools/python
	mount --bind -o ro "$GO_ROOT" tools/go
	mount --bind -o ro "$GO_MODULES" tools/modules
	mount -t tmpfs tmpfs layer
	mkdir layer/upper layer/work
	mount -t overlay overlay -o "lowerdir=$GO_CACHE,upperdir=layer/upper,workdir=layer/work" tools/cache
	date +%s >tools/cache/trim.txt # Or go would trim files that are not the user's.
	chown "$2" tools/cache tools/cache/??
	chown -R "$2" home

	mount --bind var-cache /var/cache
	mount -t tmpfs -o mode=755 tmpfs /run
	mknod -m 666 layer/fuse c 10 229
	mount --bind layer/fuse /dev/fuse
	cd home/stoke
	exec setpriv --reuid "$2" --regid "$2" --clear-groups bash -exc "$1"`

// afterQuickStart shows what the quick start has left.
const afterQuickStart = `
	echo "mounts left: $(grep -c " $HOME/models " /proc/self/mountinfo)"
	echo "jobs left: $(jobs -r | wc -l)"
	ls -d ~/.cache/stoke/blobs /var/cache/stoke/blobs 2>/dev/null || true`

func TestRealQuickStartWorksAsTyped(t *testing.T) {
	needRoot(t)
	needProgram(t, "fusermount3", "the fuse3 package")
	script := strings.Join(matches(t, "(?s)```sh\n(.*?)```", quickStart(t)), "")
	repo := matches(t, `~/models/(\S+/\S+)`, script)[0]

	for _, user := range []struct{ name, id, cache string }{
		{"root", "0", "/var/cache/stoke"},
		{"another user", "65534", "/home/.cache/stoke"},
	} {
		t.Run(user.name, func(t *testing.T) {
			t.Parallel()
			hub := hubstub.Start(t)
			hub.Commit(repo, "main", twoShards(2*MiB, 1))
			out := typeOnNewMachine(t, script+afterQuickStart, user.id, hub)
			for _, want := range []string{
				`^Source +hf://`,
				`^` + shard2 + `$`,
				`^LlamaForCausalLM\(`,
				`^` + regexp.QuoteMeta(repo) + ` +\w+ +(disk|partial) `,
				`^mounts left: 0$`,
				`^jobs left: 0$`,
				regexp.QuoteMeta(user.cache) + `/blobs$`,
			} {
				if !regexp.MustCompile("(?m)" + want).MatchString(out) {
					t.Errorf("no line matches %s in:\n%s", want, out)
				}
			}
		})
	}
}

// typeOnNewMachine gives what a script prints. Whatever it starts ends with it.
func typeOnNewMachine(t *testing.T, script, userID string, hub *hubstub.Hub) string {
	ctx, cancel := context.WithTimeout(t.Context(), 6*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, needProgram(t, "unshare", "the util-linux package"),
		"--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec", newMachine, "sh", script, userID)
	cmd.Dir = scratch(t)
	cmd.Env = append(toolSettings(t, cmd.Dir+"/tools"), offlineSettings(t, hub)...)
	cmd.Env = append(cmd.Env, "HOME="+cmd.Dir+"/home")
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("the quick start failed: %v\n%s\n%s", err, tail(string(out)), tail(stderr.String()))
	}
	return string(out)
}

// toolSettings say where newMachine finds each tool, and where the user then does.
func toolSettings(t *testing.T, tools string) []string {
	goEnv := func(name string) string { return strings.TrimSpace(shell(t, `go env "$1"`, name)) }
	python := func(code string) string { return strings.TrimSpace(program(t, "python", "-c", code)) }
	prefix := python("import sys; print(sys.prefix)")
	packages := strings.TrimPrefix(python("import importlib.metadata as m; print(m.distribution('torch').locate_file(''))"), prefix)
	return []string{
		"CHECKOUT=" + strings.TrimSpace(shell(t, "realpath ..")),
		"PYTHON_PREFIX=" + prefix,
		"GO_ROOT=" + goEnv("GOROOT"),
		"GO_MODULES=" + goEnv("GOMODCACHE"),
		"GO_CACHE=" + goEnv("GOCACHE"),

		fmt.Sprintf("PATH=%[1]s/go/bin:%[1]s/python/bin:/usr/sbin:/usr/bin:/sbin:/bin", tools),
		"GOMODCACHE=" + tools + "/modules",
		"GOCACHE=" + tools + "/cache",
		"PYTHONPATH=" + tools + "/python" + packages, // pip finds there what it is asked for.
	}
}

// offlineSettings leave the stand-in as the only server. A request for any other fails the test.
func offlineSettings(t *testing.T, hub *hubstub.Hub) []string {
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		t.Errorf("the quick start asked for %s", r.Host)
		w.WriteHeader(http.StatusForbidden)
	}))
	t.Cleanup(proxy.Close)
	return []string{
		"HF_ENDPOINT=" + hub.URL, "HF_HUB_DISABLE_TELEMETRY=1", "AWS_EC2_METADATA_DISABLED=true",
		"GOPROXY=off", "GOTOOLCHAIN=local", "PIP_NO_INDEX=1", "PIP_DISABLE_PIP_VERSION_CHECK=1", "PIP_CONFIG_FILE=/dev/null",
		"http_proxy=" + proxy.URL, "https_proxy=" + proxy.URL, "no_proxy=127.0.0.1",
	}
}

// These are too slow to run here, or change the machine.
func TestRealQuickStartNamesOnlyCommandsThatExist(t *testing.T) {
	section := quickStart(t)
	for _, target := range matches(t, "`(?:sudo )?make ([a-z-]+)`", section) {
		shell(t, `make -C .. --dry-run "$1"`, target)
	}
	for _, command := range matches(t, "`bin/stoke ([a-z]+)`", section) {
		shell(t, `"$1" "$2" --help`, stoke, command)
	}
}
