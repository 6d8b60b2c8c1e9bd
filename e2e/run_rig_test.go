package e2e

// Helpers for `stoke run`, with a shell script for an engine.

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/child"
)

// compile says what an earlier start left, and otherwise leaves $WORD. Variables are no part of a start cache's key.
const compile = `k=$TORCHINDUCTOR_CACHE_DIR/kernel; if [ -e $k ]; then echo "found $(head -c 9 $k)"; else
	(printf %-9s "$WORD"; head -c ${BYTES:-0} /dev/urandom) >$k; echo compiled; fi; eval "$THEN"`

// An engine is a command that can be run again and again.
type engine struct {
	n       *node
	model   string
	script  string
	tempDir string
	flags   []string
	user    uint32
}

// engine runs the model m.
func (n *node) engine(flags ...string) *engine {
	tempDir := scratch(n.t)
	check(n.t, os.Chmod(tempDir, 0o777|os.ModeSticky))
	return &engine{n: n, model: "m", script: compile, tempDir: tempDir, flags: flags}
}

// with gives the same command with a change.
func (e engine) with(change func(*engine)) *engine {
	change(&e)
	return &e
}

func (e *engine) on(n *node) *engine { return e.with(func(e *engine) { e.n = n }) }

func (e *engine) flagged(flags ...string) *engine {
	return e.with(func(e *engine) { e.flags = slices.Concat(e.flags, flags) })
}

func (e *engine) command(env ...string) *exec.Cmd {
	args := slices.Concat([]string{"run", e.model, "--temp-dir", e.tempDir}, e.flags, []string{"--", "sh", "-c", e.script, "sh", "{}"})
	cmd := e.n.command(e.n.t.Context(), args...)
	cmd.Env = slices.Concat(cmd.Env, []string{"STOKE_MOUNT=", "TMPDIR=", "TORCHINDUCTOR_CACHE_DIR="}, env)
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	if e.user != 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: e.user}
	}
	return cmd
}

// spawn starts it in the background. The test's end kills it.
func (e *engine) spawn(env ...string) *child.Process {
	e.n.t.Helper()
	process, err := child.Start(e.command(env...))
	check(e.n.t, err)
	e.n.t.Cleanup(process.Kill)
	return process
}

// says runs it, and checks that it exits with 0 and has printed all of the words.
func (e *engine) says(env string, words ...string) string {
	e.n.t.Helper()
	return e.exits(0, env, words...)
}

// exits takes variables that are separated by semicolons.
func (e *engine) exits(status int, env string, words ...string) string {
	e.n.t.Helper()
	cmd := e.command(strings.Split(env, ";")...)
	out, _ := cmd.CombinedOutput() // The status tells.
	if got := cmd.ProcessState.ExitCode(); got != status {
		e.n.t.Errorf("it exited with %d, not %d:\n%s", got, status, out)
	}
	expectWords(e.n.t, string(out), words...)
	return string(out)
}

func expectWords(t testing.TB, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("this lacks %q:\n%s", word, text)
		}
	}
}

func awaitWords(t testing.TB, p *child.Process, words string) {
	t.Helper()
	if err := p.Ready(t.Context(), func() bool { return strings.Contains(p.Log(), words) }); err != nil && !strings.Contains(p.Log(), words) {
		t.Fatalf("it never said %q: %v\n%s", words, err, p.Log())
	}
}

// A health stands for an engine's health route.
type health struct {
	url     string
	isReady atomic.Bool
}

func newHealth(t testing.TB) *health {
	h := &health{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if !h.isReady.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	t.Cleanup(server.Close)
	h.url = fmt.Sprint("http://127.0.0.1:", server.Listener.Addr().(*net.TCPAddr).Port, "/health")
	return h
}

func (n *node) contents() (all api.Contents) {
	n.t.Helper()
	n.runJSON(&all, "ls", "--all")
	return all
}

func (n *node) expectStartCaches(want int) []api.StoredStartCache {
	n.t.Helper()
	got := n.contents().StartCaches
	if len(got) != want {
		n.t.Fatalf("want %d start caches, and there are %+v", want, got)
	}
	return got
}
