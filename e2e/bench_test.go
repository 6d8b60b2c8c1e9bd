package e2e

import (
	"encoding/json"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/bench"
	"stoke.dev/stoke/internal/sim/synth"
)

func TestBenchMeasuresARunningMount(t *testing.T) {
	eachMode(t, func(t *testing.T, flags ...string) {
		origin, files := newOrigin(t), mixedFolder()
		origin.PutModel("m", files)
		n, page := serve(t, origin, flags...), scratch(t)+"/report.html"
		n.run("pull", "m/consolidated.safetensors", "--pin")
		var report bench.Report
		n.runJSON(&report, "bench", "m/model.safetensors.index.json", "--pattern", "all", "--runs", "1", "--rest", "0", "--html", page)
		if len(report.Results) != len(bench.Patterns())*3 {
			t.Fatalf("%d results: %q", len(report.Results), report.Notes)
		}
		for _, r := range report.Results {
			ordered := 0 < r.FirstByteSeconds.Median && r.FirstByteSeconds.Median <= r.FirstTensorSeconds.Median &&
				r.FirstTensorSeconds.Median <= r.Seconds.Median
			if !r.Checked || !ordered || r.PeakMemoryBytes == 0 || (r.OriginBytes >= report.Bytes) != (r.State == bench.Cold) {
				t.Errorf("got %+v", r)
			}
		}
		html, _ := os.ReadFile(page)
		text := string(html)
		if strings.Count(text, `<path class="fetch" d="M`) != len(bench.Patterns()) || strings.Contains(text, "http") ||
			strings.Contains(text, "ZgotmplZ") {
			t.Errorf("the page lacks timelines, or needs something else:\n%.2000s", text)
		}
		if m := n.model("m/consolidated.safetensors"); m.Tier != api.TierDisk {
			t.Errorf("the folder's other checkpoint is now %+v", m)
		}
	})
}

func TestBenchSparesWhatIsPinnedOrInUse(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.PutModel("my model", synth.Llama(synth.Spec{Size: 8 * MiB, Shards: 2, GGUF: true}))
	n := serve(t, origin)
	n.run("pull", "my model", "--pin")
	origin.Reset()
	out := n.run("bench", "my model", "--runs", "2", "--exec", "cat {}/*.gguf >/dev/null")
	if !strings.Contains(out, "cold state is skipped: my model is pinned") || !strings.Contains(out, "\npage-cache  exec") {
		t.Errorf("got\n%s", out)
	}
	n.run("unpin", "my model")
	n.open("my model/model-00001-of-00002.gguf")
	n.fails(1, []string{"bench", "my model", "--state", "cold,disk"}, "in use")
	if gets, _ := origin.Sent(""); gets > 0 {
		t.Errorf("%d GETs", gets)
	}
}

func TestBenchFailsOnARegression(t *testing.T) {
	t.Parallel()
	origin, baseline := newOrigin(t), scratch(t)+"/old.json"
	origin.Put("m/w", synth.Noise(MiB, 1))
	n := serve(t, origin)
	args := []string{"bench", "m", "--state", "page-cache", "--runs", "1", "--exec", "sleep 0.2"}
	var report bench.Report
	n.runJSON(&report, args...)
	for seconds, want := range map[float64]int{0.1: 1, 1000: 0} {
		report.Results[0].Seconds = bench.Spread{Median: seconds}
		text, _ := json.Marshal(report)
		check(t, os.WriteFile(baseline, text, 0o600))
		_, errOut, code := n.try(append(args, "--baseline", baseline)...)
		if code != want || strings.Contains(errOut, "slower than the baseline") != (want == 1) {
			t.Errorf("against %v s: %d, %s", seconds, code, errOut)
		}
	}
}

func TestCompareReadsThroughAKeeper(t *testing.T) {
	t.Parallel()
	var report bench.Report
	newNode(t, "").runJSON(&report,
		strings.Fields("bench compare --rest 0 --keeper --size 8MiB --runs 1 --state cold --pattern safetensors --peers none")...)
	if !report.Results[0].Checked || !strings.Contains(report.Subjects[0].Settings, "stoke keep") {
		t.Errorf("got %+v", report)
	}
}

func TestCompareServesOverTLSAndSaysHowItRested(t *testing.T) {
	t.Parallel()
	n, peers := newNode(t, ""), scratch(t)+"/peers.yaml"
	const download = `python3 -c "import sys, urllib.request as u; assert sys.argv[1].startswith('https:'); ` +
		`u.urlretrieve(sys.argv[1], sys.argv[2])" {endpoint}/{bucket}/{model}/model.safetensors {dir}/model.safetensors`
	config, _ := json.Marshal(map[string]any{"peers": []map[string]any{{"name": "download", "download": download}}})
	check(t, os.WriteFile(peers, config, 0o600))
	args := strings.Fields("bench compare --tls --size 8MiB --shards 1 --runs 1 --state cold --pattern safetensors --peers-file " + peers)
	began := time.Now()
	out := n.run(append(args, "--rest", "2s")...)
	if time.Since(began) < 3*2*time.Second {
		t.Error("it did not rest before the wire and both tools")
	}
	if strings.Contains(out, "failed") || !strings.Contains(out, "over TLS") || !strings.Contains(out, "2 s before each cold run") {
		t.Errorf("got\n%s", out)
	}
}

// Other tests change the page cache too, so this one runs by itself.
func TestCompareSeesASecondCopyAndTheWorkOfOtherProcesses(t *testing.T) {
	n, peers := newNode(t, ""), scratch(t)+"/peers.yaml"
	const download = `python3 -c "import sys, urllib.request as u; u.urlretrieve(sys.argv[1], sys.argv[2])" ` +
		`{endpoint}/{bucket}/{model}/model.safetensors {dir}/model.safetensors`
	config, _ := json.Marshal(map[string]any{"peers": []map[string]any{
		{"name": "once", "download": download},
		{"name": "twice", "download": download + " && cp --reflink=never {dir}/model.safetensors {dir}/copy && sleep 0.2 && rm {dir}/copy"},
	}})
	check(t, os.WriteFile(peers, config, 0o600))
	var report bench.Report
	n.runJSON(&report, strings.Fields("bench compare --rest 0 --size 256MiB --shards 1 --runs 1 --state cold --pattern safetensors "+
		"--first-byte 0 --connection-speed 0 --total-speed 0 --peers-file "+peers)...)
	for i, copies := range []float64{1, 2} {
		r := report.Results[1+i]
		if math.Abs(r.PageCacheCopies-copies) > 0.45 || r.Runs[0].MachineCPUSeconds <= r.Runs[0].LoaderCPUSeconds {
			t.Errorf("%s has %.2f copies, and %+v", r.Subject, r.PageCacheCopies, r.Runs[0])
		}
	}
}

func TestBenchRefusesAPythonWithNoTransformers(t *testing.T) {
	t.Parallel()
	newNode(t, "").fails(1, []string{"bench", "compare", "--real-loader", "false"}, "needs a Python with torch and transformers")
}

func TestCompareChecksBytesAndCleansUp(t *testing.T) {
	t.Parallel()
	n, dir, peers := newNode(t, ""), scratch(t), scratch(t)+"/peers.yaml"
	const serve = " serve --source s3://{bucket} --s3-endpoint {endpoint} --mount {mount} --cache-dir {cache} --socket {cache}/s"
	const download = `python3 -c "import sys, urllib.request as u; ` +
		`[u.urlretrieve(sys.argv[1] + n, sys.argv[2] + n) for n in ('/model.safetensors',)]" {endpoint}/{bucket}/{model} {dir}`
	config, _ := json.Marshal(map[string]any{"peers": []map[string]any{
		{"name": "<fallback>", "mount": stoke + serve, "env": map[string]string{"STOKE_PASSTHROUGH": "off"}},
		{"name": "download", "download": download},
		{"name": "liar", "download": download + " && printf lie | dd of={dir}/model.safetensors bs=1 seek=999999 conv=notrunc"},
		{"name": "broken", "mount": "echo no licence for {mount}; exit 3"},
	}})
	check(t, os.WriteFile(peers, config, 0o600))
	args := strings.Fields("bench compare --rest 0 --size 8MiB --shards 1 --runs 1 --pattern transformers --dir " + dir +
		" --peers-file " + peers)
	var report bench.Report
	n.runJSON(&report, append(args, "--html", peers+".html")...)
	if report.Limits.WireSeconds == 0 || len(report.Results) != 5+6+6 {
		t.Fatalf("got %+v", report)
	}
	for _, r := range report.Results {
		want := map[string]string{"liar": "WRONG BYTES", "broken": "no licence"}[r.Subject]
		if !strings.Contains(r.Error, want) || want == "" && (!r.Checked || r.Ratio == 0) {
			t.Errorf("got %+v", r)
		}
	}
	if html, _ := os.ReadFile(peers + ".html"); strings.Contains(string(html), "<fallback>") {
		t.Error("a name is markup in the page")
	}

	check(t, os.WriteFile(peers, []byte("peers:\n- name: hung\n  download: sleep 1000; ls {dir}\n"), 0o600))
	out, _, _ := n.try(append(args, "--state", "cold", "--timeout", "3s")...)
	if !strings.Contains(out, "hung failed: not done in 3s") {
		t.Errorf("got\n%s", out)
	}
	if left := shell(t, `ls "$1"; grep "$1" /proc/self/mountinfo || true`, dir); left != "" {
		t.Errorf("left behind: %s", left)
	}
	check(t, os.WriteFile(peers, []byte("peers:\n- name: x\n  mount: x {mount} {bukcet}\n"), 0o600))
	n.fails(2, args, "line 2", "{bukcet}")
}
