package e2e

import (
	"cmp"
	"crypto/sha1"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// hubOverS3 starts a daemon with no mount, and gives its URL.
func hubOverS3(t *testing.T, origin *s3stub.Server, flags ...string) (n *node, url string) {
	n = newNode(t, origin.URL, append(flags, "--no-mount")...)
	url = n.listen()
	return n.start(), url
}

func askHub[Reply any](t *testing.T, url string, header ...string) (reply Reply, replyHeader http.Header) {
	t.Helper()
	status, replyHeader, body := ask(t, "GET "+url, header...)
	if status != http.StatusOK {
		t.Fatalf("%s gave %d %s", url, status, body)
	}
	check(t, json.Unmarshal(body, &reply))
	return reply, replyHeader
}

func postToHub(t *testing.T, url, contentType, body string) (status int, reply []byte) {
	t.Helper()
	resp, err := http.Post(url, contentType, strings.NewReader(body))
	check(t, err)
	defer resp.Body.Close()
	reply, err = io.ReadAll(resp.Body)
	check(t, err)
	return resp.StatusCode, reply
}

type hubTreeEntry struct {
	Type, Path, OID string
	LFS             struct{ OID string }
}

// hubFileIDs gives each file's id in the tree of org/m, and checks that its ETag is the same.
func hubFileIDs(t *testing.T, url string) map[string]string {
	t.Helper()
	ids := map[string]string{}
	tree, _ := askHub[[]hubTreeEntry](t, url+"/api/models/org/m/tree/main")
	for _, e := range tree {
		ids[e.Path] = cmp.Or(e.LFS.OID, e.OID)
		_, header, _ := ask(t, "HEAD "+url+"/org/m/resolve/main/"+e.Path)
		if header.Get("ETag") != `"`+ids[e.Path]+`"` {
			t.Errorf("%s is %s in the tree, and has the ETag %s", e.Path, ids[e.Path], header.Get("ETag"))
		}
	}
	return ids
}

func TestHubIDsAreRightWhereTheyCanBeKnown(t *testing.T) {
	t.Parallel()
	origin, summed := newOrigin(t), weightsFile(2*MiB, 1)
	origin.PutModel("org/m", synth.Model{
		"config.json": text("{}"), "empty": text(""), "summed.safetensors": summed,
		"plain.safetensors": weightsFile(2*MiB, 2), "external-data": synth.Noise(7*MiB, 3),
	})
	origin.SetFault(statingSHA256(synth.Model{"summed.safetensors": summed}, nil))
	n, url := hubOverS3(t, origin, "--metadata-ttl", "0")
	ids := hubFileIDs(t, url)
	for name, want := range map[string]string{
		"config.json":        fmt.Sprintf("%x", sha1.Sum([]byte("blob 2\x00{}"))),
		"empty":              fmt.Sprintf("%x", sha1.Sum([]byte("blob 0\x00"))),
		"summed.safetensors": fmt.Sprintf("%x", sha256OfContent(summed)),
	} {
		if ids[name] != want {
			t.Errorf("%s has the id %s; want %s", name, ids[name], want)
		}
	}
	if _, sent := origin.Sent(""); sent > 100 {
		t.Errorf("a listing fetched %d bytes", sent)
	}
	usage, err := n.Usage(t.Context(), api.UsageRequest{})
	check(t, err)
	if slices.ContainsFunc(usage.Tenants, func(u api.TenantUsage) bool { return u.Starts > 0 }) {
		t.Errorf("a listing counted as a start: %+v", usage)
	}

	const plain = "plain.safetensors"
	n.run("pull", "org/m/"+plain)
	n.stop()
	n.start()
	if again := hubFileIDs(t, url); len(ids[plain]) != 64 || fmt.Sprint(again) != fmt.Sprint(ids) {
		t.Errorf("the ids were %v, and after a pull and a restart %v", ids, again)
	}
	origin.Put("org/m/"+plain, weightsFile(2*MiB, 4))
	if hubFileIDs(t, url)[plain] == ids[plain] {
		t.Error("one id names two contents")
	}
}

func TestHubIDsGivenInAnOutageStand(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), twoShards(4*MiB, 0)
	origin.PutModel("org/m", files)
	origin.SetFault(statingSHA256(files, nil))
	n, url := hubOverS3(t, origin)
	n.run("pull", "org/m")
	origin.Close()
	during := hubFileIDs(t, url)
	for name, content := range files {
		mustGetWhole(t, url+"/org/m/resolve/main/"+name, content)
	}
	check(t, origin.Restart())
	after := hubFileIDs(t, url)
	if len(during["config.json"]) != 40 || fmt.Sprint(during) != fmt.Sprint(after) {
		t.Errorf("the ids were %v, and then %v", during, after)
	}
}

// A daemon checks each file against the ids in its Hub's tree, so a made-up id must not pass for a hash.
func TestADaemonOverS3IsAnothersHub(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), twoShards(4*MiB, 0)
	origin.PutModel("org/m", files)
	origin.SetFault(statingSHA256(synth.Model{shard1: files[shard1]}, nil))
	_, url := hubOverS3(t, origin)
	second := hubNode(t, hubstub.Start(t), "--hf-endpoint", url).start()
	second.run("pull", "org/m")
	second.mustReadModel("org/m", files)
}

func TestAHubTreeComesInPagesOfOneCommit(t *testing.T) {
	t.Parallel()
	hub, files := hubstub.Start(t), synth.Model{}
	var want []string
	for i := range 2500 {
		name := fmt.Sprintf("a b>/%d/%d", i%7, i)
		files[name] = text("x")
		want = append(want, name)
	}
	want = append(want, "a b>", "a b>/0", "a b>/1", "a b>/2", "a b>/3", "a b>/4", "a b>/5", "a b>/6")
	slices.Sort(want)
	hub.Commit("org/m", "main", files)
	n := hubNode(t, hub, "--no-mount", "--metadata-ttl", "0")
	url := n.listen()
	n.start()

	var got []string
	pages := 0
	for next := url + "/api/models/org/m/tree/main?recursive=true"; next != ""; pages++ {
		page, header := askHub[[]hubTreeEntry](t, next)
		for _, e := range page {
			got = append(got, e.Path)
		}
		next = strings.TrimSuffix(strings.TrimPrefix(header.Get("Link"), "<"), `>; rel="next"`)
		hub.Commit("org/m", "main", synth.Model{"other": text("y")})
	}
	slices.Sort(got)
	if pages != 3 || !slices.Equal(got, want) {
		t.Errorf("got %d entries in %d pages; want %d in 3", len(got), pages, len(want))
	}
	if status, _, _ := ask(t, "GET "+url+"/api/models/org/m/tree/main?cursor=-1"); status != http.StatusBadRequest {
		t.Errorf("a bad cursor gave %d", status)
	}
}

func TestHubInfoNamesTheTask(t *testing.T) {
	t.Parallel()
	origin, config := newOrigin(t), text(`{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}`)
	const card = "---\npipeline_tag: fill-mask\ntags: [mine]\nbase_model: org/base\n---\n"
	origin.PutModel("org/config", synth.Model{"config.json": config})
	origin.PutModel("org/card", synth.Model{"config.json": config, "README.md": text(card)})
	origin.PutModel("org/long", synth.Model{"config.json": config, "README.md": text(card + strings.Repeat("x", MiB))})
	_, url := hubOverS3(t, origin)
	for repo, want := range map[string]string{
		"config": "{text-generation transformers [transformers llama text-generation]}",
		"card":   "{fill-mask transformers [transformers llama fill-mask mine base_model:org/base]}",
		"long":   "{text-generation transformers [transformers llama text-generation]}",
	} {
		info, _ := askHub[struct {
			Task    string `json:"pipeline_tag"`
			Library string `json:"library_name"`
			Tags    []string
		}](t, url+"/api/models/org/"+repo)
		if fmt.Sprint(info) != want {
			t.Errorf("%s gave %v; want %s", repo, info, want)
		}
	}
}

func TestHubPathsInfo(t *testing.T) {
	t.Parallel()
	const form = "application/x-www-form-urlencoded"
	origin := newOrigin(t)
	origin.PutModel("org/m", synth.Model{"config.json": text("{}"), "sub/a b": text("x"), "sub.txt": text("y")})
	_, url := hubOverS3(t, origin)
	route := url + "/api/models/org/m/paths-info/main"
	for contentType, body := range map[string]string{
		form:               "paths=sub%2Fa+b&paths=nope&paths=su&paths=sub&expand=False",
		"application/json": `{"paths": ["sub/a b", "nope", "su", "sub"], "expand": false}`,
	} {
		var entries []struct{ Type, Path string }
		_, reply := postToHub(t, route, contentType, body)
		if json.Unmarshal(reply, &entries) != nil || fmt.Sprint(entries) != "[{file sub/a b} {directory sub}]" {
			t.Errorf("%s gave %s", body, reply)
		}
	}
	for body, want := range map[string]int{
		"paths=" + strings.Repeat("x", MiB): http.StatusRequestEntityTooLarge,
		strings.Repeat("paths=x&", 1001):    http.StatusRequestEntityTooLarge,
		"paths=%zz":                         http.StatusBadRequest,
	} {
		if status, reply := postToHub(t, route, form, body); status != want {
			t.Errorf("%.20s gave %d %s; want %d", body, status, reply, want)
		}
	}
}

func TestEveryHubRouteKeepsToTokensAndTenants(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("a/m/config.json", text("{}"))
	origin.Put("b/config.json", text("{}"))
	tenants := fmt.Sprintf("a: {prefixes: a, readers: {token-files: [%s]}}\nb: {prefixes: b, readers: {token-files: [%s]}}",
		tokenFile(t, "of-a"), tokenFile(t, "of-b"))
	_, url := hubOverS3(t, origin, "--token-file", tokenFile(t, token), "--tenants", writeFile(t, tenants))
	expect := func(route string, statuses map[string]int) {
		method, path, _ := strings.Cut(route, " ")
		for bearer, want := range statuses {
			if status, _, body := ask(t, method+" "+url+path, "Authorization", "Bearer "+bearer); status != want {
				t.Errorf("%s with the token %q gave %d %s; want %d", route, bearer, status, body, want)
			}
		}
	}
	for _, route := range []string{
		"GET /api/models/%s", "GET /api/models/%s/refs", "GET /api/models/%s/auth-check", "GET /api/models/%s/commits/main",
		"GET /api/models/%s/tree/main", "POST /api/models/%s/paths-info/main", "GET /%s/resolve/main/config.json",
	} {
		expect(fmt.Sprintf(route, "a/m"), map[string]int{"of-a": 200, "of-b": 404, token: 401, "wrong": 401, "": 401})
		expect(fmt.Sprintf(route, "b"), map[string]int{"of-a": 404, "of-b": 200})
	}
	expect("GET /api/models/a/m/auth-check/write", map[string]int{"of-a": 403, "of-b": 404})
	expect("GET /api/whoami-v2", map[string]int{token: 401, "": 401})
	// Given an empty list, transformers would send the token to a public service that converts checkpoints.
	expect("GET /api/models/a/m/discussions", map[string]int{"of-a": 404})

	if me, _ := askHub[struct{ Name string }](t, url+"/api/whoami-v2", "Authorization", "Bearer of-b"); me.Name != "b" {
		t.Errorf("the token of b is %q", me.Name)
	}
	if _, _, body := ask(t, "GET "+url+"/api/models/a/m/refs", "User-Agent", "llama-cpp/b1"); !strings.Contains(string(body), "hf_") {
		t.Errorf("llama.cpp is not told which tokens it sends: %s", body)
	}
}
