//go:build real

package e2e

// Real vLLM under `stoke run`.

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/start/startbench"
)

// upload makes a model, and puts it in the origin.
func (r *vllmRig) upload(origin *s3stub.Server, name string, mib int) completion {
	dir := scratch(r.t)
	want := r.makeModel(dir, mib, 1)
	paths, _ := filepath.Glob(dir + "/*")
	for _, path := range paths {
		content, err := os.ReadFile(path)
		check(r.t, err)
		origin.Put(name+"/"+filepath.Base(path), text(string(content)))
	}
	return want
}

// A replica is one start of vLLM under `stoke run`, as in a new pod.
type replica struct {
	rig     *vllmRig
	tempDir string
	env     []string
	flags   []string
	want    completion
}

// serve gives what the start printed, once it has given the right tokens and has said what it compiled.
func (r replica) serve(n *node) string {
	t := r.rig.t
	t.Helper()
	port := freePort(t)
	ready := fmt.Sprint("http://127.0.0.1:", port, "/health")
	run := []string{stoke, "run", "m", "--socket", n.socket, "--temp-dir", r.tempDir, "--ready", ready, "--"}
	server := startVLLM(t, port, append(r.rig.podEnv(), r.env...), slices.Concat(run, r.rig.serveArgs("{}", port, r.flags...)))
	server.mustGenerate(r.want)
	awaitWords(t, server.process, "stoke: the engine compiled")
	if err := server.stop(); err != nil {
		t.Errorf("it ended with %v", err)
	}
	return server.process.Log()
}

func TestRealVLLMStartsColdAndWarm(t *testing.T) {
	rig, origin := newVLLMRig(t), newOrigin(t)
	r := replica{rig: rig, tempDir: scratch(t), want: rig.upload(origin, "m", 0)}
	n := serve(t, origin)
	expectWords(t, r.serve(n), "start cache: miss", "start cache: saved")
	expectWords(t, r.serve(n), "start cache: hit", "the engine compiled nothing")
}

// This is how vLLM compiles on a GPU, where a cache that has moved crashes it. The first
// start that loads those graphs builds their kernels once more, in the graphs' own folders.
func TestEngineKeepsWhatItCompiledPiecewise(t *testing.T) {
	rig, origin := newVLLMRig(t), newOrigin(t)
	r := replica{rig: rig, tempDir: scratch(t), env: []string{vllmPiecewise}, want: rig.upload(origin, "m", 0)}
	n := serve(t, origin)
	expectWords(t, r.serve(n), "start cache: miss", "start cache: saved")
	expectWords(t, r.serve(n), "start cache: hit", "Directly load the compiled graph")
	expectWords(t, r.serve(n), "start cache: hit", "the engine compiled nothing")
}

func TestEngineStartsFromAPeersCacheAndAttaches(t *testing.T) {
	rig, origin, hints := newVLLMRig(t), newOrigin(t), startHints(t)
	rig.installClient()
	r := replica{rig: rig, tempDir: scratch(t), flags: []string{"--load-format", "stoke"}, want: rig.upload(origin, "m", 0)}
	nodes := hints.join(origin, "a b")
	expectWords(t, r.serve(nodes[0]), "start cache: miss", "Stoke published", "start cache: saved")
	hints.awaitStartCache("a")
	expectWords(t, r.serve(nodes[1]), "from the node a", "Stoke published", "the engine compiled nothing")
	expectWords(t, r.serve(nodes[1]), "from this node", "Stoke attached", "the engine compiled nothing")
}

// benchStart runs `stoke bench start`, and prints its table.
func (r *vllmRig) benchStart(n *node, model string, flags ...string) *startbench.Report {
	port := freePort(r.t)
	args := []string{"bench", "start", model, "--json", "--socket", n.socket, "--ready", fmt.Sprint("http://127.0.0.1:", port, "/health")}
	cmd := exec.Command(stoke, slices.Concat(args, flags, []string{"--"}, r.serveArgs("{}", port))...)
	cmd.Env = r.podEnv()
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	check(r.t, err)
	report := &startbench.Report{}
	check(r.t, json.Unmarshal(out, report))
	report.Write(os.Stdout)
	return report
}

func BenchmarkEngineStart(b *testing.B) {
	rig, origin := newVLLMRig(b), newOrigin(b)
	rig.upload(origin, "small", 0)
	nodes := startHints(b).join(origin, "a b")
	small := rig.benchStart(nodes[0], "small", "--state", "plain,warm,peer", "--peer-socket", nodes[1].socket)
	warm := small.Median(startbench.Warm).FirstToken
	b.ReportMetric(warm/small.Median(startbench.Plain).FirstToken, "warm/plain")
	b.ReportMetric(small.Median(startbench.Peer).FirstToken/warm, "peer/warm")

	// The origin sends this model in the time that the engine's imports took.
	const size = 1024
	rig.upload(origin, "large", size)
	origin.SetShape(s3stub.Shape{Total: int64(size * MiB / small.Median(startbench.Plain).WeightsOpened)})
	large := rig.benchStart(serve(b, origin), "large", "--state", "cold,weights")
	share, _ := large.DownloadShare(startbench.Cold, startbench.Weights)
	b.ReportMetric(100*share, "%-of-download-added")
}
