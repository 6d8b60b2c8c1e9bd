package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/internal/start/launch"
	"stoke.dev/stoke/internal/start/startbench"
)

// serverEnv makes the test binary a small engine, whose arguments are its model's path and its port.
const serverEnv = "STOKE_TEST_SERVER"

func runServer() {
	kernel := os.Getenv("TORCHINDUCTOR_CACHE_DIR") + "/kernel"
	_, err := os.ReadFile(os.Args[1] + "/w.safetensors")
	if _, missing := os.Stat(kernel); err == nil && missing != nil {
		err = os.WriteFile(kernel, []byte("compiled"), 0o600)
	}
	if err != nil {
		panic(err)
	}
	time.Sleep(300 * time.Millisecond)
	http.HandleFunc("GET /health", func(http.ResponseWriter, *http.Request) {})
	http.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"data": [{"id": "served"}]}`) })
	http.HandleFunc("POST /v1/completions", func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); !strings.Contains(string(body), `"model":"served"`) {
			w.WriteHeader(http.StatusNotFound)
		}
	})
	panic(http.ListenAndServe("127.0.0.1:"+os.Args[2], nil))
}

func TestBenchStartMakesEachState(t *testing.T) {
	t.Parallel()
	nodes := startHints(t).join(oneModel(t), "a b")
	n, port := nodes[0], strconv.Itoa(freePort(t))
	n.env = append(n.env, serverEnv+"=1", "TORCHINDUCTOR_CACHE_DIR=")
	bench := func(flags ...string) []string {
		usual := []string{"bench", "start", "m", "--runs", "1", "--temp-dir", scratch(t), "--ready", "http://127.0.0.1:" + port + "/health"}
		return slices.Concat(usual, flags, []string{"--", os.Args[0], "{}", port})
	}
	var report startbench.Report
	check(t, json.Unmarshal([]byte(n.run(bench("--state", "all", "--peer-socket", nodes[1].socket, "--json")...)), &report))
	var got []string
	for _, s := range report.Medians {
		got = append(got, fmt.Sprint(s.State, ":", s.StartCache, ":", s.Peer, ":", s.CompiledFiles, ":", s.Fetched > 0))
		if !slices.IsSorted([]float64{s.Command, s.WeightsOpened, s.Ready, s.FirstToken}) {
			t.Errorf("the timeline is out of order: %+v", s)
		}
	}
	want := "plain:::0:false cold:miss::1:true weights:miss::1:false warm:hit::0:false start-cache:hit::0:true peer:hit:b:0:true"
	if strings.Join(got, " ") != want {
		t.Errorf("got %q", got)
	}
	expectWords(t, n.run(bench("--state", "plain,warm")...), "FIRST TOKEN", "hit, 8 B", "###")
	n.fails(1, bench("--state", "plain", "--body", "{}"), "404", "--request")
	n.fails(1, bench("--state", "peer"), "no peer gave a start cache")
	n.fails(1, []string{"bench", "start", "m", "--ready", "tcp://127.0.0.1:" + port, "--", "sh", "-c", "echo no GPU; exit 1"}, "no GPU")
}

// BenchmarkRunOverhead times `stoke run` until its command begins, less the start of that command alone.
func BenchmarkRunOverhead(b *testing.B) {
	origin := newOrigin(b)
	origin.Put("m/w.safetensors", weightsFile(4*MiB, 1))
	e := serve(b, origin).engine()
	// It is shaped like vLLM's: thousands of small files of bytecode, and a few large ones.
	e.script = `date +%s%N; [ -z "$FILL" ] && exit; for d in $(seq 500); do dir=$VLLM_CACHE_ROOT/a/b/c/d/$d; mkdir -p $dir
		head -c 200000 /dev/urandom | split -b 20000 - $dir/; done; head -c 100000000 /dev/urandom >$TRITON_CACHE_DIR/large`
	e.tempDir = launch.DefaultTempDir
	median := func(command func() *exec.Cmd) time.Duration {
		var took []time.Duration
		for range 9 {
			time.Sleep(3 * time.Second) // Free pages go back to the host, as on a node at rest.
			began := time.Now()
			out, err := command().Output()
			check(b, err)
			nanoseconds, err := strconv.ParseInt(strings.TrimSpace(string(out)), 10, 64)
			check(b, err)
			took = append(took, time.Unix(0, nanoseconds).Sub(began))
		}
		slices.Sort(took)
		return took[len(took)/2]
	}
	alone := median(func() *exec.Cmd { return exec.Command("sh", "-c", e.script) })
	report := func(unit string) {
		b.ReportMetric(1000*(median(func() *exec.Cmd { return e.command() })-alone).Seconds(), unit)
	}
	report("ms-with-none")
	e.says("FILL=1", "in 5001 files")
	report("ms-with-200MB")
}
