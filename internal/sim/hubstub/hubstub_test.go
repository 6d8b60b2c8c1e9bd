package hubstub

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/internal/sim/synth"
)

type answer struct {
	status int
	header http.Header
	body   string
}

// get follows no redirect. Each header is a name and a value.
func get(t *testing.T, url string, header ...string) answer {
	t.Helper()
	req, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return answer{resp.StatusCode, resp.Header, string(body)}
}

var files = synth.Model{"config.json": synth.Bytes([]byte("{}")), "sub/w.bin": synth.Noise(1<<20, 1)}

func TestALinkResolvedWithARangeIsBoundToIt(t *testing.T) {
	hub := Start(t)
	hub.Commit("org/m", "main", files)
	resolve := hub.URL + "/org/m/resolve/main/sub/w.bin"
	free := get(t, resolve).header.Get("Location")
	bound := get(t, resolve, "Range", "bytes=0-9").header.Get("Location")
	for _, c := range []struct {
		link, span string
		want       int
	}{{free, "bytes=10-19", 206}, {bound, "bytes=0-9", 206}, {bound, "bytes=10-19", 403}} {
		if got := get(t, c.link, "Range", c.span); got.status != c.want {
			t.Errorf("%+v gave %d", c, got.status)
		}
	}
}

func TestBucketsAreSeparate(t *testing.T) {
	hub := Start(t)
	hub.Commit("org/m", "main", files)
	hub.Limit(API, 1, time.Hour)
	first, second := get(t, hub.URL+"/api/models/org/m"), get(t, hub.URL+"/api/models/org/m")
	if first.status != 200 || second.status != 429 || !strings.HasPrefix(second.header.Get("RateLimit"), `"api";r=0;t=3`) {
		t.Errorf("got %+v, and then %+v", first, second)
	}
	if got := get(t, hub.URL+"/org/m/resolve/main/sub/w.bin"); got.status != 302 {
		t.Errorf("a resolve gave %+v", got)
	}
}

func TestWhatTheAPIShows(t *testing.T) {
	hub := Start(t)
	commit := hub.Commit("gpt2", "main", files)
	hub.Set(Settings{Xet: true, Gated: map[string]bool{"gpt2": true}})
	large, stars := newFile(files["sub/w.bin"]), strings.Repeat("*", 64)
	for _, c := range []struct{ route, token, has, lacks string }{
		{"refs", "", `"name":"main","ref":"refs/heads/main","targetCommit":"` + commit, `"name":"` + commit},
		{"tree/main", "", `"path":"sub","size":0,"type":"directory"`, "w.bin"},
		{"tree/main?recursive=True", "", `"xetHash":"` + stars, large.sha256},
		{"tree/main/sub", Token, `"xetHash":"` + large.xetHash(), stars},
	} {
		got := get(t, hub.URL+"/api/models/gpt2/"+c.route, "Authorization", "Bearer "+c.token)
		if !strings.Contains(got.body, c.has) || strings.Contains(got.body, c.lacks) {
			t.Errorf("%s gave %s", c.route, got.body)
		}
	}
}
