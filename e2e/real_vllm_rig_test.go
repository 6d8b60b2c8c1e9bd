//go:build real

package e2e

// Helpers that run real vLLM on a CPU. testdata/vllm has the plug-in that makes it possible.

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/internal/util/child"
)

const (
	// vllmPiecewise, in a start's environment, makes vLLM compile as on a GPU, into VLLM_CACHE_ROOT.
	vllmPiecewise = "COMPILE_PIECEWISE=1"

	// vllmPatience ends a hang. A cold start on a busy machine takes minutes.
	vllmPatience = 10 * time.Minute
)

// A vllmRig is an installed vLLM. It stands for an image with no bytecode, so nothing may write any there.
type vllmRig struct {
	t          testing.TB
	bin        string // The folder of its vllm and its python.
	pythonPath string
	bytecode   string // Where the rig's own scripts keep theirs.
}

func newVLLMRig(t testing.TB) *vllmRig {
	t.Helper()
	vllm, err := filepath.EvalSymlinks(needProgram(t, "vllm", "`scripts/tools vllm`"))
	check(t, err)
	site, err := filepath.Abs("testdata/vllm/site")
	check(t, err)
	r := &vllmRig{t: t, bin: filepath.Dir(vllm), pythonPath: site, bytecode: scratch(t)}
	t.Cleanup(r.checkNoBytecode)
	return r
}

// checkNoBytecode looks beside a module that every Python imports as it starts.
func (r *vllmRig) checkNoBytecode() {
	written, _ := filepath.Glob(r.bin + "/../lib/python3*/encodings/__pycache__")
	if len(written) > 0 {
		r.t.Errorf("a Python ran without PYTHONPYCACHEPREFIX and wrote %s; remove every __pycache__ of that environment", written[0])
	}
}

// podEnv is the whole environment of one start, as in a new pod. It names no cache: add
// vllmCacheEnv, or start the engine under `stoke run`.
func (r *vllmRig) podEnv() []string {
	return []string{
		"PATH=" + r.bin + ":/usr/local/bin:/usr/bin:/bin",
		"HOME=" + scratch(r.t),
		"PYTHONPATH=" + r.pythonPath,
		"PYTHONUNBUFFERED=1",
		"HF_HUB_OFFLINE=1",
		"HF_HUB_DISABLE_TELEMETRY=1",
		"VLLM_NO_USAGE_STATS=1",
		"DO_NOT_TRACK=1",
		"VLLM_HOST_IP=127.0.0.1", // Without it, vLLM finds its address by a socket towards a public one.
		"GLOO_SOCKET_IFNAME=lo",
		"OMP_NUM_THREADS=1",
		"VLLM_CPU_OMP_THREADS_BIND=all", // Binding needs a compiled extension.
		"VLLM_CPU_KVCACHE_SPACE=1",
	}
}

// vllmCacheEnv keeps all that a start compiles under dir. A new dir gives a cold start.
func vllmCacheEnv(t testing.TB, dir string) []string {
	t.Helper()
	check(t, os.MkdirAll(dir+"/tmp", 0o755))
	return []string{
		"VLLM_CACHE_ROOT=" + dir + "/vllm",
		"TORCHINDUCTOR_CACHE_DIR=" + dir + "/inductor",
		"TMPDIR=" + dir + "/tmp",
		"PYTHONPYCACHEPREFIX=" + dir + "/bytecode",
	}
}

// python runs the rig's Python to its end, and returns its stdout.
func (r *vllmRig) python(args ...string) []byte {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), vllmPatience)
	defer cancel()
	cmd := exec.CommandContext(ctx, r.bin+"/python", args...)
	cmd.Env = append(r.podEnv(), "PYTHONPYCACHEPREFIX="+r.bytecode)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		r.t.Fatalf("python %q: %v\n%s%s", args, err, out, &stderr)
	}
	return out
}

// installClient installs Stoke's Python package with pip, for the starts whose podEnv is taken afterwards.
func (r *vllmRig) installClient() {
	r.t.Helper()
	source, target := scratch(r.t), scratch(r.t)
	shell(r.t, `cp -r ../python/pyproject.toml ../python/stoke* "$1"`, source) // pip builds in the source's folder.
	r.python("-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile",
		"--disable-pip-version-check", "--target", target, source)
	r.pythonPath += ":" + target
}

// A completion is a prompt, and the tokens that transformers generates from it.
type completion struct {
	Prompt []int `json:"prompt"`
	Tokens []int `json:"tokens"`
}

// makeModel writes a random Llama of about mib MiB, and at least 2, to folder. Its size does not change its graph.
func (r *vllmRig) makeModel(folder string, mib, seed int) completion {
	r.t.Helper()
	out := r.python("testdata/vllm/make_model.py", folder, "--mib", strconv.Itoa(mib), "--seed", strconv.Itoa(seed))
	var want completion
	check(r.t, json.Unmarshal(out, &want))
	return want
}

// serveArgs is the command line of a server for a model of makeModel.
func (r *vllmRig) serveArgs(model string, port int, more ...string) []string {
	args := []string{
		r.bin + "/vllm", "serve", model, "--host", "127.0.0.1", "--port", strconv.Itoa(port),
		"--served-model-name", vllmModelName, "--dtype", "float32", "--max-num-seqs", "4",
	}
	return append(args, more...)
}

// vllmModelName is what requests call the model.
const vllmModelName = "llama"

// A vllmServer is a command that is, or runs, `vllm serve`.
type vllmServer struct {
	t       testing.TB
	url     string
	process *child.Process
	family  []*os.Process // The descendants seen so far. They may outlive the command.
}

// spawnVLLM starts a command line whose server will listen on port. The test's end kills it.
func spawnVLLM(t testing.TB, port int, env, args []string) *vllmServer {
	t.Helper()
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = env
	cmd.Dir = scratch(t)
	process, err := child.Start(cmd)
	check(t, err)
	s := &vllmServer{t: t, url: fmt.Sprint("http://127.0.0.1:", port), process: process}
	t.Cleanup(func() {
		s.kill()
		if t.Failed() {
			t.Logf("the log of %q:\n%s", args, tail(process.Log()))
		}
	})
	return s
}

// startVLLM is spawnVLLM, and then awaitHealth.
func startVLLM(t testing.TB, port int, env, args []string) *vllmServer {
	t.Helper()
	s := spawnVLLM(t, port, env, args)
	s.awaitHealth()
	return s
}

func (s *vllmServer) awaitHealth() {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), vllmPatience)
	defer cancel()
	check(s.t, s.process.Ready(ctx, func() bool {
		time.Sleep(40 * time.Millisecond)
		_, err := s.request(ctx, http.MethodGet, "/health", nil)
		return err == nil
	}))
	s.noteFamily()
}

func (s *vllmServer) request(ctx context.Context, method, route string, body []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, s.url+route, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s %s: %s: %s", method, route, response.Status, answer)
	}
	return answer, err
}

// generate asks for the count most likely tokens after prompt.
func (s *vllmServer) generate(prompt []int, count int) []int {
	s.t.Helper()
	body, err := json.Marshal(map[string]any{
		"model": vllmModelName, "prompt": prompt, "max_tokens": count, "temperature": 0, "return_token_ids": true,
	})
	check(s.t, err)
	ctx, cancel := context.WithTimeout(s.t.Context(), vllmPatience)
	defer cancel()
	answer, err := s.request(ctx, http.MethodPost, "/v1/completions", body)
	check(s.t, err)
	var reply struct {
		Choices []struct {
			Tokens []int `json:"token_ids"`
		} `json:"choices"`
	}
	check(s.t, json.Unmarshal(answer, &reply))
	if len(reply.Choices) != 1 {
		s.t.Fatalf("vLLM answered %s", answer)
	}
	return reply.Choices[0].Tokens
}

// mustGenerate fails the test unless the server gives transformers' tokens.
func (s *vllmServer) mustGenerate(want completion) {
	s.t.Helper()
	got := s.generate(want.Prompt, len(want.Tokens))
	if !slices.Equal(got, want.Tokens) {
		s.t.Errorf("vLLM gave %v; transformers gives %v", got, want.Tokens)
	}
}

// pids lists the command and its living descendants.
func (s *vllmServer) pids() []int {
	select {
	case <-s.process.Done():
		return nil // Its id may be another's by now.
	default:
	}
	children := map[int][]int{}
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range stats {
		stat, err := os.ReadFile(path)
		if err != nil {
			continue // It has ended.
		}
		afterName := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
		pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
		parent, _ := strconv.Atoi(afterName[1])
		children[parent] = append(children[parent], pid)
	}
	pids := []int{s.process.PID()}
	for i := 0; i < len(pids); i++ {
		pids = append(pids, children[pids[i]]...)
	}
	return pids
}

// noteFamily takes a handle on each process, which cannot come to mean another.
func (s *vllmServer) noteFamily() {
	for _, pid := range s.pids() {
		process, err := os.FindProcess(pid)
		if err == nil {
			s.family = append(s.family, process)
		}
	}
}

// stop sends SIGTERM and waits, then kills what is left. It returns how the command ended.
func (s *vllmServer) stop() error {
	s.noteFamily()
	err := s.process.Stop()
	s.kill()
	return err
}

// kill ends the command and all its descendants at once, in whichever process group.
func (s *vllmServer) kill() {
	s.noteFamily()
	for _, process := range s.family {
		_ = process.Kill() // It may have ended.
		_ = process.Release()
	}
	s.family = nil
	s.process.Kill()
}
