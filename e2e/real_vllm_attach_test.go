//go:build real

package e2e

// Tests of --load-format stoke. Those named Real use a stand-in for vLLM, and take seconds.
// Those named Engine use vLLM itself, and take minutes.

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// What the load format logs.
const (
	saysPublished = "Stoke published"
	saysAttached  = "Stoke attached"
	saysOrdinary  = "Stoke leaves the weights to vLLM's ordinary loader"
)

func TestRealLoadFormatOnAStandIn(t *testing.T) {
	source := scratch(t)
	n := newNode(t, "", "--source", "file://"+source, "--metadata-ttl", "1ms", "--memory-size", "64MiB").start()
	t.Setenv("STOKE_SOCKET", n.socket)
	for _, version := range []string{"old", "new"} {
		t.Run(version, func(t *testing.T) {
			program(t, "python", "testdata/vllm/load_format.py", version, source, n.mount)
		})
	}
}

// standInWeights writes a checkpoint of the stand-in's model.
func standInWeights(t *testing.T) string {
	t.Helper()
	file := scratch(t) + "/model.safetensors"
	const script = `import sys, torch, safetensors.torch
safetensors.torch.save_file({"weight": torch.rand(4, 4), "k_scale": torch.tensor(0.5)}, sys.argv[1])`
	program(t, "python", "-c", script, file)
	weights, err := os.ReadFile(file)
	check(t, err)
	return string(weights)
}

// expectStarts starts the stand-in on each path. Each start must log its words, and all must give one output.
func expectStarts(t *testing.T, paths, words []string) {
	t.Helper()
	out := program(t, "python", append([]string{"testdata/vllm/one_start.py"}, paths...)...)
	lines := strings.Split(strings.TrimSpace(out), "\n")
	if len(lines) != 2*len(paths) {
		t.Fatalf("want a log line and an output for each of %q:\n%s", paths, out)
	}
	for i := range paths {
		if !strings.Contains(lines[2*i], words[i]) || lines[2*i+1] != lines[1] {
			t.Errorf("start %d lacks %q, or has another output:\n%s", i, words[i], out)
		}
	}
}

func TestRealLoadFormatGoesByWhoAsks(t *testing.T) {
	origin := newOrigin(t)
	origin.Put("m/model.safetensors", text(standInWeights(t)))
	reader := tokenFile(t, "reads-everything")
	k := newKubelet(t, origin, "--reader-token-file", reader)

	t.Run("pods share within their namespace", func(t *testing.T) {
		k.pod("first", "ours", "m")
		k.pod("second", "ours", "m")
		k.pod("third", "theirs", "m")
		paths := []string{k.pods + "/first", k.pods + "/second", k.pods + "/third"}
		expectStarts(t, paths, []string{saysPublished, saysAttached, saysPublished})
	})
	t.Run("a reader attaches and does not publish", func(t *testing.T) {
		t.Setenv("STOKE_SOCKET", k.socket)
		paths := []string{k.path("m")}
		t.Setenv("STOKE_TOKEN_FILE", reader)
		expectStarts(t, paths, []string{saysOrdinary})
		t.Setenv("STOKE_TOKEN_FILE", "")
		expectStarts(t, paths, []string{saysPublished})
		t.Setenv("STOKE_TOKEN_FILE", reader)
		expectStarts(t, paths, []string{saysAttached})
	})
}

func TestEngineAttachesEachArchitectureExactly(t *testing.T) {
	rig, source := newVLLMRig(t), scratch(t)
	rig.installClient()
	n := newNode(t, "", "--source", "file://"+source, "--metadata-ttl", "1ms").start()
	rig.python("testdata/vllm/architectures.py", source, n.mount, n.socket)
}

// A replicaSet starts servers of one model with --load-format stoke. They share their compile caches.
type replicaSet struct {
	t        *testing.T
	rig      *vllmRig
	node     *node
	source   string
	cacheDir string
	workers  int
	want     completion
}

func newReplicaSet(t *testing.T, mib int) *replicaSet {
	t.Helper()
	r := &replicaSet{t: t, rig: newVLLMRig(t), source: scratch(t), cacheDir: scratch(t), workers: 1}
	r.rig.installClient()
	r.want = r.rig.makeModel(r.source+"/llama", mib, 1)
	r.node = newNode(t, "", "--source", "file://"+r.source).start()
	return r
}

// start starts a server, whose workers must each log one line with those words. It must give transformers' tokens.
func (r *replicaSet) start(model, words string, env []string, flags ...string) *vllmServer {
	r.t.Helper()
	port := freePort(r.t)
	env = slices.Concat(r.rig.podEnv(), vllmCacheEnv(r.t, r.cacheDir), env)
	env = append(env, "STOKE_SOCKET="+r.node.socket, "VLLM_SERVER_DEV_MODE=1") // That mode has the probe's route.
	flags = append(flags, "--load-format", "stoke", "--worker-extension-cls", "vllm_on_cpu.probe.Probe")
	flags = append(flags, "--tensor-parallel-size", strconv.Itoa(r.workers))
	server := startVLLM(r.t, port, env, r.rig.serveArgs(model, port, flags...))
	log := server.process.Log()
	if strings.Count(log, "] Stoke ") != r.workers || strings.Count(log, words) != r.workers {
		r.t.Fatalf("want one line about Stoke from each worker, with %q:\n%s", words, log)
	}
	server.mustGenerate(r.want)
	return server
}

// mustShareWeights checks that a server has all its parameters in an arena, no buffer there, and no meta tensor.
func mustShareWeights(t *testing.T, server *vllmServer) {
	t.Helper()
	answer, err := server.request(t.Context(), http.MethodPost, "/collective_rpc", []byte(`{"method": "count_tensors"}`))
	check(t, err)
	var reply struct{ Results []map[string]int }
	check(t, json.Unmarshal(answer, &reply))
	if len(reply.Results) == 0 {
		t.Fatalf("no worker answered: %s", answer)
	}
	for _, counts := range reply.Results {
		allShared := counts["parameters"] > 0 && counts["shared_parameters"] == counts["parameters"]
		if !allShared || counts["meta"] != 0 || counts["shared_buffers"] != 0 {
			t.Errorf("a worker's tensors are %v", counts)
		}
	}
}

// memoryMiB is the anonymous and shared memory of some servers. A page that several processes map counts once.
func memoryMiB(t *testing.T, servers ...*vllmServer) int {
	t.Helper()
	kib := 0
	for _, server := range servers {
		for _, pid := range server.pids() {
			rollup, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
			check(t, err)
			for line := range strings.Lines(string(rollup)) {
				fields := strings.Fields(line)
				if fields[0] == "Pss_Anon:" || fields[0] == "Pss_Shmem:" {
					size, err := strconv.Atoi(fields[1])
					check(t, err)
					kib += size
				}
			}
		}
	}
	return kib >> 10
}

func TestEngineReplicasHoldTheWeightsOnce(t *testing.T) {
	const mib = 256
	replicas := newReplicaSet(t, mib)
	model := replicas.node.path("llama")

	// This start also compiles the bytecode, which would add to the memory of a later one.
	port := freePort(t)
	env := slices.Concat(replicas.rig.podEnv(), vllmCacheEnv(t, replicas.cacheDir))
	fromTheMount := startVLLM(t, port, env, replicas.rig.serveArgs(model, port, "--enforce-eager"))
	fromTheMount.mustGenerate(replicas.want)
	check(t, fromTheMount.stop())

	first := replicas.start(model, saysPublished, nil, "--enforce-eager")
	second := replicas.start(model, saysAttached, nil, "--enforce-eager")
	both := memoryMiB(t, first, second)
	mustShareWeights(t, first)
	check(t, first.stop())
	second.mustGenerate(replicas.want)
	mustShareWeights(t, second)
	check(t, second.stop())

	outside := replicas.start(replicas.source+"/llama", saysOrdinary, nil, "--enforce-eager")
	ordinary := memoryMiB(t, outside)
	saved := 2*ordinary - both
	t.Logf("with %d MiB of weights, an ordinary server takes %d MiB, and two that share take %d: %d less than two ordinary ones",
		mib, ordinary, both, saved)
	if saved < mib*3/4 {
		t.Errorf("sharing saves %d MiB; want about %d", saved, mib)
	}
}

func TestEngineAttachesAndCompilesAfterThePublisherHasGone(t *testing.T) {
	replicas := newReplicaSet(t, 0)
	model := replicas.node.path("llama")
	for _, env := range [][]string{nil, {vllmPiecewise}} {
		replicas.start(model, saysPublished, env).kill()
		attached := replicas.start(model, saysAttached, env)
		mustShareWeights(t, attached)
		check(t, attached.stop())
	}
	for _, folder := range []string{"/inductor/fxgraph", "/vllm/torch_compile_cache"} {
		compiled, _ := os.ReadDir(replicas.cacheDir + folder)
		if len(compiled) == 0 {
			t.Errorf("nothing was compiled into %s", folder)
		}
	}
}

func TestEngineAttachesEachTensorParallelRank(t *testing.T) {
	replicas := newReplicaSet(t, 0)
	replicas.workers = 2
	env := []string{"VLLM_CPU_OMP_THREADS_BIND=all|all"}
	for _, words := range []string{saysPublished, saysAttached} {
		server := replicas.start(replicas.node.path("llama"), words, env, "--enforce-eager")
		mustShareWeights(t, server)
		check(t, server.stop())
	}
}
