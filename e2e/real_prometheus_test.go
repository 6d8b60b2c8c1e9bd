//go:build real

package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

func TestRealPrometheus(t *testing.T) {
	promtool := needProgram(t, "promtool", "the prometheus package")
	origin, hints := newOrigin(t), startHints(t)
	origin.Put("busy/w", synth.Noise(MiB, 1))
	origin.Put("calm/w", synth.Noise(MiB, 1))
	nodes := hints.join(origin, "a b c d")
	program(t, promtool, "check", "rules", "../deploy/prometheus/alerts.yaml")
	program(t, promtool, "test", "rules", "testdata/alerts_test.yaml")

	served := "stoke_gpu_memory_free_bytes " // It needs NVML; package metrics tests it.
	for _, server := range []string{nodes[0].status().Peers.URL, hints.url} {
		_, _, body := ask(t, "GET "+server+"/metrics")
		lint := exec.Command(promtool, "check", "metrics")
		lint.Stdin, served = bytes.NewReader(body), served+strings.ReplaceAll(string(body), "{", " ")
		if out, err := lint.CombinedOutput(); err != nil {
			t.Errorf("%v: %s", err, out)
		}
	}
	dashboardText, _ := os.ReadFile("../deploy/grafana/dashboard.json")
	alertsText, _ := os.ReadFile("../deploy/prometheus/alerts.yaml")
	for _, name := range regexp.MustCompile(`stoke_\w+`).FindAllString(string(dashboardText)+string(alertsText), -1) {
		if !strings.Contains(served, name+" ") {
			t.Errorf("nothing serves %s", name)
		}
	}

	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "vllm:num_requests_waiting{model_name=\"/models/busy\"} 17\nvllm:num_requests_waiting{model_name=\"calm\"} 1\n")
	}))
	defer engine.Close()
	address := fmt.Sprint("127.0.0.1:", freePort(t))
	config := writeFile(t, fmt.Sprintf("{global: {scrape_interval: 1s}, scrape_configs: [{job_name: j, static_configs: [{targets: [%q]}]}]}",
		engine.Listener.Addr()))
	script := exec.Command("python3", "../deploy/prometheus/prewarm_on_queue.py", "http://"+address, "--every", "0.5")
	script.Env = child.Environ("STOKE_HINTS="+hints.url, "STOKE_TOKEN_FILE="+hints.tokenFile,
		"PATH="+filepath.Dir(stoke)+":"+os.Getenv("PATH"))
	for _, cmd := range []*exec.Cmd{
		exec.Command("prometheus", "--config.file", config, "--storage.tsdb.path", scratch(t), "--web.listen-address", address), script,
	} {
		process, err := child.Start(cmd)
		check(t, err)
		defer process.Kill()
	}
	eventually(t, "three nodes have the model whose queue grew", func() bool { return strings.Count(hints.tiers("busy"), "disk") == 3 })
	if tiers := hints.tiers("calm"); strings.Contains(tiers, "disk") {
		t.Errorf("the other model is on %s", tiers)
	}

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	check(t, json.Unmarshal(dashboardText, &dashboard))
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			query := strings.NewReplacer("$instance", ".*", "$__rate_interval", "1m", "$__range", "1h").Replace(target.Expr)
			rules += fmt.Sprintf("  - {record: r%d, expr: %q}\n", len(rules), query)
			if status, _, body := ask(t, "GET http://"+address+"/api/v1/query?query="+url.QueryEscape(query)); status != http.StatusOK {
				t.Errorf("%s gave %s", query, body)
			}
		}
	}
	program(t, promtool, "check", "rules", writeFile(t, rules))
}
