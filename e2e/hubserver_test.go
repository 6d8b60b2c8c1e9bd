package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

// listen gives the node a TCP address, for its next start.
func (n *node) listen() (url string) {
	address := fmt.Sprint("127.0.0.1:", freePort(n.t))
	n.flags = append(n.flags, "--listen", address)
	return "http://" + address
}

// ask takes a method and a URL, and headers as names and values in turn.
func ask(t testing.TB, request string, header ...string) (status int, reply http.Header, body []byte) {
	t.Helper()
	method, url, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(t.Context(), method, url, nil)
	check(t, err)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := http.DefaultClient.Do(req)
	check(t, err)
	defer resp.Body.Close()
	body, _ = io.ReadAll(resp.Body) // One that broke off is short.
	return resp.StatusCode, resp.Header, body
}

func TestTheDaemonAnswersAsAHub(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), twoShards(4*MiB, 0)
	files["sub/a b.txt"] = text("odd")
	origin.PutModel("prod/llama/8b", files)
	origin.PutModel("plain", files)
	n := newNode(t, origin.URL, "--no-mount", "--hub-alias", "meta/llama=prod/llama/8b", "--token-file", tokenFile(t, token),
		"--reader-token-file", tokenFile(t, "reader"))
	url := n.listen()
	revision := n.start().model("prod/llama/8b").Revision
	as := []string{"Authorization", "Bearer reader"}

	for route, want := range map[string]string{
		"/api/models/meta/llama": "200 ", "/api/models/plain/revision/main": "200 ", "/meta/llama/resolve/" + revision + "/sub/a%20b.txt": "200 ",
		"/api/models/meta/nope": "404 RepoNotFound", "/api/models/prod": "404 RepoNotFound", "/api/models/plain/sub": "404 RepoNotFound",
		"/api/models/meta/llama/revision/refs%2Fpr%2F4":                   "404 RevisionNotFound",
		"/meta/llama/resolve/" + strings.Repeat("0", 40) + "/config.json": "404 RevisionNotFound",
		"/meta/llama/resolve/main/nope":                                   "404 EntryNotFound",
		"/api/models/meta/llama/tree/main/nope":                           "404 EntryNotFound",
		"/plain/resolve/main/..%2Fprod%2Fllama%2F8b%2Fconfig.json":        "404 EntryNotFound",
		"/plain/resolve/..%2F..%2Fprod/config.json":                       "404 RevisionNotFound",
	} {
		if status, header, body := ask(t, "GET "+url+route, as...); fmt.Sprint(status, " ", header.Get("X-Error-Code")) != want {
			t.Errorf("%s gave %d %s; want %s", route, status, body, want)
		}
	}
	for _, other := range []string{token, "wrong", ""} {
		if status, _, _ := ask(t, "GET "+url+"/api/models/plain", "Authorization", "Bearer "+other); status != http.StatusUnauthorized {
			t.Errorf("the token %q gave %d", other, status)
		}
	}
	for query, want := range map[string]int{"?recursive=True": len(files) + 1, "": len(files), "/sub": 1} {
		var tree []any
		_, _, body := ask(t, "GET "+url+"/api/models/meta/llama/tree/main"+query, as...)
		if json.Unmarshal(body, &tree) != nil || len(tree) != want {
			t.Errorf("the tree %s is %s", query, body)
		}
	}
	route, shard := url+"/meta/llama/resolve/main/"+shard1, files[shard1]
	origin.Reset()
	_, header, _ := ask(t, "HEAD "+route, as...)
	gets, _ := origin.Sent("")
	if gets > 0 || header.Get("X-Repo-Commit") != revision || header.Get("Content-Length") != fmt.Sprint(shard.Size) ||
		len(header.Get("ETag")) != 66 {
		t.Errorf("a HEAD gave %v, for %d GETs", header, gets)
	}
	for spec, want := range map[string][3]int64{
		"": {200, 0, shard.Size}, "bytes=1000-": {206, 1000, shard.Size - 1000}, "bytes=5-9": {206, 5, 5}, "bytes=-7": {206, shard.Size - 7, 7},
		"bytes=1-2,4-5": {200, 0, shard.Size},
	} {
		if status, _, body := ask(t, "GET "+route, append(as, "Range", spec)...); int64(status) != want[0] || int64(len(body)) != want[2] ||
			!shard.Matches(body, want[1]) {
			t.Errorf("%q gave %d, and %d bytes", spec, status, len(body))
		}
	}
	origin.SetFault(refuseAll(403, "AccessDenied"))
	if status, _, body := ask(t, "GET "+url+"/plain/resolve/main/"+shard2, as...); status != http.StatusBadGateway {
		t.Errorf("a failing source gave %d %s", status, body)
	}
}

func TestAColdDownloadStreamsAtOnce(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(64*MiB, 1)
	origin.Put("org/m/w", file)
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		spec := r.Header.Get("Range")
		return spec != "" && !strings.HasPrefix(spec, "bytes=0-") && hangAll(w, r, nil)
	})
	n := newNode(t, origin.URL)
	url := n.listen()
	n.start()
	resp, err := http.Get(url + "/org/m/resolve/main/w")
	check(t, err)
	defer resp.Body.Close()
	start := make([]byte, MiB)
	if _, err := io.ReadFull(resp.Body, start); err != nil || !file.Matches(start, 0) {
		t.Errorf("the start is wrong: %v", err)
	}
}

func TestOneDaemonIsAnothersHub(t *testing.T) {
	t.Parallel()
	hub, files := hubstub.Start(t), twoShards(16*MiB, 0)
	commit := hub.Commit("org/m", "refs/pr/1", files)
	first := hubNode(t, hub, "--no-mount")
	url := first.listen()
	first.start()
	second := hubNode(t, hub, "--hf-endpoint", url).start()
	second.mustReadModel("org/m@refs/pr/1", files)
	_, header, _ := ask(t, "HEAD "+url+"/org/m/resolve/refs%2Fpr%2F1/"+shard1)
	if header.Get("X-Repo-Commit") != commit || len(header.Get("ETag")) != 66 {
		t.Errorf("got %v", header)
	}
	first.stop()
	first.fails(1, []string{"serve", "--listen", url[len("http://"):], "--hf-endpoint", url}, "this daemon itself")
}

func TestADamagedDownloadIsNeverFinished(t *testing.T) {
	t.Parallel()
	hub, file := hubstub.Start(t), synth.Noise(72*MiB, 1)
	hub.Commit("org/m", "main", synth.Model{"w.bin": file})
	hub.Set(hubstub.Settings{Files: flipping})
	n := hubNode(t, hub, "--no-mount")
	url := n.listen()
	n.start()
	if _, _, body := ask(t, "GET "+url+"/org/m/resolve/main/w.bin"); int64(len(body)) == file.Size {
		t.Error("the whole of a wrong file was sent")
	}
}
