//go:build real

package e2e

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

// useHub points the real client, with an empty cache, at a server of the test's.
func useHub(t *testing.T, endpoint, token string) {
	t.Setenv("HF_ENDPOINT", endpoint)
	t.Setenv("HF_HOME", scratch(t))
	t.Setenv("HF_TOKEN", token)
}

// download gives the commit of org/m that the real client got.
func download(t *testing.T, revision string, want synth.Model) string {
	t.Helper()
	dir := scratch(t)
	commit := strings.TrimSpace(program(t, "python", "testdata/hub_client.py", "org/m", revision, dir))
	for name, content := range want {
		check(t, compareFile(dir+"/"+name, content))
	}
	return commit
}

func TestRealHubClient(t *testing.T) {
	old, files := twoShards(24*MiB, 0), twoShards(24*MiB, 1)
	files["sub/a b.txt"], files["empty"] = text("odd"), text("")
	hub := hubstub.Start(t)
	first, second := hub.Commit("org/m", "refs/pr/4", old), hub.Commit("org/m", "main", files)
	hub.Set(hubstub.Settings{PageSize: 2, Private: map[string]bool{"org/m": true}})

	t.Run("accepts the stand-in", func(t *testing.T) {
		useHub(t, hub.URL, hubstub.Token)
		if got := download(t, "main", files); got != second {
			t.Errorf("got commit %s", got)
		}
	})

	t.Run("a daemon in front of a Hub", func(t *testing.T) {
		n := hubNode(t, hub, "--no-mount", "--reader-token-file", tokenFile(t, "reader"))
		n.env = append(n.env, "HF_TOKEN="+hubstub.Token)
		useHub(t, n.listen(), "reader")
		n.start()
		if got := download(t, "main", files) + download(t, "refs/pr/4", old) + download(t, first, old); got != second+first+first {
			t.Errorf("got the commits %s", got)
		}
	})

	t.Run("a daemon in front of S3, a broken body and a pinned revision", func(t *testing.T) {
		origin := newOrigin(t)
		origin.PutModel("org/m", old)
		n := newNode(t, origin.URL, "--no-mount", "--metadata-ttl", "0")
		target, _ := url.Parse(n.listen())
		n.start()
		var cut, resumed atomic.Bool
		proxy := httputil.NewSingleHostReverseProxy(target)
		front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Range") != "" {
				resumed.Store(true)
			} else if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, shard1) && !cut.Swap(true) {
				w = &cutWriter{w, 11 * MiB, func() {}}
			}
			proxy.ServeHTTP(w, r)
		}))
		defer front.Close()
		useHub(t, front.URL, "")
		pinned := download(t, "main", old)
		origin.PutModel("org/m", files)
		useHub(t, front.URL, "")
		if latest := download(t, "main", files); latest == pinned || download(t, pinned, old) != pinned || !resumed.Load() {
			t.Errorf("got %s and then %s; resumed: %v", pinned, latest, resumed.Load())
		}
	})
}
