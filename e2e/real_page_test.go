//go:build real

package e2e

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

var screenshots = flag.String("screenshots", "", "a folder to save pictures of the status page in")

// A browser is Chromium, driven by WebDriver.
type browser struct {
	t   *testing.T
	url string
}

func startBrowser(t *testing.T) *browser {
	port := freePort(t)
	driver, err := child.Start(exec.Command(needProgram(t, "chromedriver", "the chromium-driver package"), fmt.Sprint("--port=", port)))
	check(t, err)
	t.Cleanup(driver.Kill)
	check(t, driver.Ready(t.Context(), func() bool { return strings.Contains(driver.Log(), "successfully") }))
	b := &browser{t, fmt.Sprintf("http://127.0.0.1:%d/session", port)}
	args := append(strings.Fields(`--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking
		--disable-component-update --disable-sync --window-size=1280,1000`),
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--user-data-dir="+scratch(t))
	session := b.do("", map[string]any{"capabilities": map[string]any{"alwaysMatch": map[string]any{
		"goog:chromeOptions": map[string]any{"binary": needProgram(t, "chromium", "the chromium package"), "args": args},
		"goog:loggingPrefs":  map[string]string{"browser": "SEVERE"},
	}}})
	b.url += "/" + session.(map[string]any)["sessionId"].(string)
	return b
}

func (b *browser) do(route string, in map[string]any) any {
	b.t.Helper()
	body, _ := json.Marshal(in)
	resp, err := http.Post(b.url+route, "application/json", bytes.NewReader(body))
	check(b.t, err)
	defer resp.Body.Close()
	var out struct{ Value any }
	check(b.t, json.NewDecoder(resp.Body).Decode(&out))
	if resp.StatusCode != http.StatusOK {
		b.t.Fatalf("%s %s: %v", route, body, out.Value)
	}
	return out.Value
}

func (b *browser) eval(expression string) any {
	return b.do("/execute/sync", map[string]any{"script": "return " + expression, "args": []any{}})
}

func (b *browser) await(condition string) {
	b.t.Helper()
	eventually(b.t, condition, func() bool { return b.eval(condition) == true })
}

// enter types into a field, and presses Enter.
func (b *browser) enter(selector, text string) {
	for _, id := range b.do("/element", map[string]any{"using": "css selector", "value": selector}).(map[string]any) {
		b.do(fmt.Sprint("/element/", id, "/clear"), map[string]any{})
		b.do(fmt.Sprint("/element/", id, "/value"), map[string]any{"text": text + "\uE007"})
	}
}

// inBothSchemes checks that the page follows the system's colours, and took nothing from elsewhere.
func (b *browser) inBothSchemes(name string) {
	colours := map[any]bool{}
	for _, scheme := range []string{"light", "dark"} {
		b.do("/goog/cdp/execute", map[string]any{
			"cmd":    "Emulation.setEmulatedMedia",
			"params": map[string]any{"features": []any{map[string]string{"name": "prefers-color-scheme", "value": scheme}}},
		})
		colours[b.eval("getComputedStyle(document.body).backgroundColor")] = true
		if *screenshots != "" {
			picture := b.do("/goog/cdp/execute", map[string]any{
				"cmd":    "Page.captureScreenshot",
				"params": map[string]any{},
			}).(map[string]any)["data"]
			png, _ := base64.StdEncoding.DecodeString(picture.(string))
			check(b.t, os.WriteFile(*screenshots+"/"+name+"-"+scheme+".png", png, 0o644))
		}
	}
	if len(colours) != 2 || b.eval(`performance.getEntriesByType("resource").every(r => r.name.startsWith(location.origin)) && `+
		`!document.querySelector("main img")`) != true {
		b.t.Errorf("%s has the colours %v, or loaded something", name, colours)
	}
	for _, line := range b.do("/se/log", map[string]any{"type": "browser"}).([]any) {
		if !strings.Contains(fmt.Sprint(line), "401") {
			b.t.Errorf("the console says %v", line)
		}
	}
}

func TestRealBrowserShowsTheStatusPage(t *testing.T) {
	const hostile = `<img src=x onerror=alert(1)> "&amp;`
	origin, hints, b := newOrigin(t), startHints(t), startBrowser(t)
	for _, name := range []string{hostile, "llama/3.1-8b", "whisper/large"} {
		origin.Put(name+"/w.safetensors", weightsFile(8*MiB, 1))
	}
	origin.Put("qwen/72b/w", synth.Noise(128*MiB, 1))
	release := make(chan struct{})
	origin.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		var off int64
		_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d", &off)
		if off/(8*MiB)%3 == 2 {
			select {
			case <-release:
			case <-r.Context().Done():
			}
		}
		return false
	})
	other := hints.join(origin, "gpu-node-2 <b>3</b>")[0]
	n := newNode(t, origin.URL, "--node", "gpu-node-1", "--hints", hints.url, "--token-file", hints.tokenFile, "--read-timeout", "5m")
	n.env = append(n.env, fakeCUDA(t))
	url := n.listen()
	n.start().run("pull", hostile, "--pin")
	n.run("pull", "llama/3.1-8b", "--to", "gpu")
	other.run("pull", "llama/3.1-8b")
	files := synth.Llama(synth.Spec{Size: 24 * MiB, Shards: 2})
	origin.PutModel("mistral/7b", files)
	n.run("pull", "mistral/7b")
	n.run("evict", "mistral/7b")
	origin.SetShape(s3stub.Shape{Total: 40e6})
	n.loadInShell("mistral/7b", "0.3")
	origin.SetShape(s3stub.Shape{})
	other.run("pull", "whisper/large", "--to", "memory")

	b.do("/url", map[string]any{"url": url})
	b.await(`!document.getElementById("login").hidden`)
	b.enter("#token", "wrong")
	b.await(`document.body.innerText.includes("not accepted")`)
	b.enter("#token", token)
	b.await(fmt.Sprintf("document.body.innerText.includes(%q)", hostile))
	go func() { _, _ = n.Pull(t.Context(), api.ModelRequest{Model: "qwen/72b"}, nil) }()
	const full = `[...document.querySelectorAll(".map.partial i")].filter(i => i.style.getPropertyValue("--full") == 1).length`
	b.await(full + " == 88")
	b.await(fmt.Sprintf("document.body.innerText.includes(%q)", n.model("llama/3.1-8b").Revision[:12]))
	b.await(`!!document.querySelector(".timeline .cause-source") && !!document.querySelector(".timeline .cause-loader") && ` +
		`/evicted .* by stoke evict/.test(document.body.innerText) && document.body.innerText.includes("w.safetensors")`)
	b.inBothSchemes("node")
	// With no NVML here, the node lists no GPU.
	rows := b.eval(`[{uuid: "u", kind: "mig", total_bytes: 4096, free_bytes: 1024}, {uuid: "v", kind: "whole", utilization: 0}]` +
		`.map(g => el("p", "", ...gpuRow(g)).textContent).join()`)
	if rows != " umig3 KiB of 4 KiBunknown, vwholeunknown0%" {
		t.Errorf("the GPUs show as %q", rows)
	}
	b.do("/url", map[string]any{"url": hints.url})
	b.await(`!document.getElementById("login").hidden`)
	b.enter("#token", token)
	b.await(`["gpu", "memory", "disk", "partial"].every(tier => document.querySelector("td ." + tier)) && ` +
		`document.body.innerText.includes("<b>3</b>")`)
	b.inBothSchemes("hints")
	close(release)
	b.await(`!document.querySelector("td .partial")`)
	b.enter("#model", "llama")
	b.await(`document.querySelectorAll("tbody tr").length == 1`)
}
