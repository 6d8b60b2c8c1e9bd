package e2e

// Each route of a daemon, at and past the limits in docs/limits.md.

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"stoke.dev/stoke/internal/sim/synth"
)

// A limitedRoute is how to ask a route. NAME stands for its name, in the target or the body.
type limitedRoute struct {
	target, body string
	name         string // A right one, if it takes any.
	maxBody      int
	tcp          bool
}

func modelRoute(fields string) limitedRoute {
	return limitedRoute{body: `{"model":"NAME"` + fields + `}`, name: "org/m", maxBody: 64 << 10}
}

func hubRoute(target, name string) limitedRoute {
	return limitedRoute{target: target, name: name, tcp: true}
}

const oneTensor = `{"name":"t","dtype":"U8","shape":[1]}`

var emptyTar = strings.Repeat("\x00", 1024)

var limitedRoutes = map[string]limitedRoute{
	"GET /":            {},
	"GET /healthz":     {},
	"GET /readyz":      {},
	"GET /metrics":     {},
	"GET /v1/status":   {},
	"GET /v1/gpu":      {},
	"GET /v1/fetches":  {},
	"GET /v1/usage":    {},
	"GET /v1/contents": {},
	"GET /v1/models":   {target: "/v1/models?model=NAME", name: "org/m"},
	"GET /v1/starts":   {target: "/v1/starts?model=NAME", name: "org/m"},
	"GET /v1/manifest": {target: "/v1/manifest?model=org/m&revision=0", tcp: true},
	"GET /v1/files":    {target: "/v1/files?model=NAME", name: "org/m"},
	"GET /v1/blocks":   {target: "/v1/blocks?model=org/m&size=1&offset=0&bytes=1", tcp: true},

	"POST /v1/pull":                modelRoute(""),
	"POST /v1/pin":                 modelRoute(""),
	"POST /v1/unpin":               modelRoute(""),
	"POST /v1/evict":               modelRoute(""),
	"POST /v1/use":                 modelRoute(`,"latest":true`),
	"POST /v1/prune":               {body: `{"dry_run":true}`, maxBody: 64 << 10},
	"POST /v1/drain":               {body: `{"undo":true}`, maxBody: 64 << 10},
	"POST /v1/verify":              modelRoute(""),
	"POST /v1/drop-pages":          modelRoute(""),
	"POST /v1/gpu/load":            modelRoute(`,"device":"cpu"`),
	"POST /v1/gpu/unload":          modelRoute(`,"device":"cpu"`),
	"POST /v1/gpu/declare":         modelRoute(fmt.Sprintf(`,"device":"cpu","pid":%d`, os.Getpid())),
	"POST /v1/attach":              modelRoute(`,"device":"cpu"`),
	"POST /v1/declare":             modelRoute(`,"device":"cpu"`),
	"POST /v1/run":                 modelRoute(""),
	"POST /v1/start-cache/restore": modelRoute(""),
	"POST /v1/start-cache/save": { // Its body is no JSON, and has a test of its own.
		target: fmt.Sprintf("/v1/start-cache/save?model=NAME&generation=1&sha256=%x", sha256.Sum256([]byte(emptyTar))),
		name:   "org/m", body: emptyTar,
	},
	"POST /v1/publish": {
		body: `{"model":"NAME","device":"cpu","variant":"v","tensors":[` + oneTensor + `]}`, name: "org/m", maxBody: 32 * MiB,
	},

	"GET /api/whoami-v2":                            hubRoute("/api/whoami-v2", ""),
	"GET /api/models/{repo}":                        hubRoute("/api/models/org/m", ""),
	"GET /api/models/{repo}/refs":                   hubRoute("/api/models/org/m/refs", ""),
	"GET /api/models/{repo}/auth-check":             hubRoute("/api/models/org/m/auth-check", ""),
	"GET /api/models/{repo}/revision/{revision}":    hubRoute("/api/models/org/m/revision/NAME", "main"),
	"GET /api/models/{repo}/commits/{revision}":     hubRoute("/api/models/org/m/commits/NAME", "main"),
	"GET /api/models/{repo}/tree/{revision}":        hubRoute("/api/models/org/m/tree/NAME", "main"),
	"GET /api/models/{repo}/tree/{revision}/{path}": hubRoute("/api/models/org/m/tree/main/NAME", "docs"),
	"GET /{repo}/resolve/{revision}/{path}":         hubRoute("/org/m/resolve/main/NAME", "config.json"),
	"HEAD /{repo}/resolve/{revision}/{path}":        hubRoute("/org/m/resolve/main/NAME", "config.json"),
	"POST /api/models/{repo}/paths-info/{revision}": {
		target: "/api/models/org/m/paths-info/NAME", name: "main", body: `{"paths":["docs"]}`, maxBody: MiB, tcp: true,
	},
}

// The lists in releases/ have every route, or cmd/stoke's tests fail.
func TestEveryRouteOfADaemonHasAStatedLimit(t *testing.T) {
	page, err := os.ReadFile("../docs/limits.md")
	check(t, err)
	lists, err := filepath.Glob("../releases/*.txt")
	check(t, err)
	served := map[string]bool{}
	for _, list := range lists {
		text, err := os.ReadFile(list)
		check(t, err)
		for line := range strings.Lines(string(text)) {
			if strings.HasPrefix(line, "route daemon-") {
				served[strings.Join(strings.Fields(line)[2:], " ")] = true
			}
		}
	}
	for route := range served {
		if _, tried := limitedRoutes[route]; !tried {
			t.Errorf("%s is not tried at its limits; add it to limitedRoutes", route)
		}
		if _, path, _ := strings.Cut(route, " "); !strings.Contains(string(page), "`"+path+"`") {
			t.Errorf("%s has no stated limit; add it to docs/limits.md", route)
		}
	}
	if len(served) != len(limitedRoutes) {
		t.Errorf("a daemon has %d routes, and %d are tried", len(served), len(limitedRoutes))
	}
}

// requestTo gives a right request to a route, but for this name.
func requestTo(route, name string) rawRequest {
	how := limitedRoutes[route]
	r := rawRequest{line: route, token: orgTokens[0], tcp: how.tcp, body: strings.Replace(how.body, "NAME", name, 1)}
	if how.target != "" {
		method, _, _ := strings.Cut(route, " ")
		r.line = method + " " + strings.Replace(how.target, "NAME", strings.ReplaceAll(name, "/", "%2F"), 1)
	}
	if slices.Contains([]string{"GET /v1/blocks", "GET /v1/manifest", "POST /v1/drain"}, route) {
		r.token = token
	}
	return r
}

// withHeadOf pads a request's head to a size.
func withHeadOf(r rawRequest, size int) rawRequest {
	r.header += "X-Pad: " + strings.Repeat("x", size-len(r.head())-len("X-Pad: \r\n")) + "\r\n"
	return r
}

func withFields(r rawRequest, n int) rawRequest {
	for i := range n - strings.Count(r.head(), "\n") + 2 {
		r.header += fmt.Sprintf("X%d:\r\n", i)
	}
	return r
}

func withParameters(r rawRequest, n int) rawRequest {
	if !strings.Contains(r.line, "?") {
		r.line += "?x"
	}
	r.line += strings.Repeat("&x", n-1-strings.Count(r.line, "&"))
	return r
}

// withBodyOf pads a body to a size. A publish may have only so much between two tensors, so it gets more of those.
func withBodyOf(r rawRequest, size int) rawRequest {
	if before, after, isPublish := strings.Cut(r.body, oneTensor); isPublish {
		var more strings.Builder
		for i := range size/MiB - 1 {
			fmt.Fprintf(&more, `,%s{"name":"t%d","dtype":"U8","shape":[1]}`, strings.Repeat(" ", MiB), i)
		}
		r.body = before + oneTensor + more.String() + after
	}
	r.body += strings.Repeat(" ", size-len(r.body))
	return r
}

// An edge is a limit, and the way to make a request of any size against it.
type edge struct {
	limit   int
	status  int // Past it.
	words   string
	request func(n int) rawRequest
}

// tryEdge wants no word of a limit in the answer at the limit. That may still refuse the request,
// as for a model that does not exist.
func (c *cappedNode) tryEdge(t *testing.T, e edge) {
	t.Helper()
	at := e.request(e.limit)
	got := c.send(t, at)
	isOrdinary := slices.Contains([]int{http.StatusOK, http.StatusNotFound, http.StatusConflict}, got.status)
	if !isOrdinary || got.status != http.StatusOK && strings.Contains(got.text, "limit") {
		t.Errorf("at the limit of %s, %.80s gave %v", e.words, at.line, got)
	}
	past := e.request(e.limit + 1)
	if strings.HasPrefix(past.line, "HEAD ") && e.status != http.StatusBadRequest { // Its answer has no body.
		e.words = ""
	}
	c.expect(t, past, e.status, e.words)
}

func startWithOneModel(t *testing.T) *cappedNode {
	origin := newOrigin(t)
	origin.PutModel("org/m", synth.Model{"config.json": text("{}"), "model.safetensors": weightsFile(MiB, 1), "docs/a": text("a")})
	return startCapped(t, origin)
}

func TestEachRouteKeepsToItsLimitsUnderACap(t *testing.T) {
	c := startWithOneModel(t)
	for _, route := range slices.Sorted(maps.Keys(limitedRoutes)) {
		how := limitedRoutes[route]
		right := requestTo(route, how.name)
		edges := []edge{
			{16 << 10, 431, "16 KiB", func(n int) rawRequest { return withHeadOf(right, n) }},
			{100, 431, "100 fields", func(n int) rawRequest { return withFields(right, n) }},
			{32, 414, "32 parameters", func(n int) rawRequest { return withParameters(right, n) }},
		}
		if how.name != "" {
			edges = append(edges,
				edge{2048, 400, "2048 bytes", func(n int) rawRequest { return requestTo(route, "org/"+strings.Repeat("x", n-4)) }},
				edge{64, 400, "64 levels", func(n int) rawRequest { return requestTo(route, "org"+strings.Repeat("/x", n-1)) }},
			)
		}
		if how.maxBody > 0 {
			edges = append(edges, edge{how.maxBody, 413, "the request is over the limit", func(n int) rawRequest { return withBodyOf(right, n) }})

			// A stranger's body is not looked at, and a caller's is refused before it is sent.
			unsent := rawRequest{line: right.line, tcp: right.tcp, token: "wrong", unsent: 1 << 30}
			c.expect(t, unsent, http.StatusUnauthorized, "token")
			unsent.token = right.token
			c.expect(t, unsent, http.StatusRequestEntityTooLarge, "limit")

			crowded := right
			crowded.body = `{"x":[` + strings.Repeat("{},", 1000) + `{}]}`
			c.expect(t, crowded, http.StatusRequestEntityTooLarge, "items")
		}
		for _, e := range edges {
			c.tryEdge(t, e)
		}
	}
}

func asJSON(v any) string {
	text, _ := json.Marshal(v)
	return string(text)
}

// postOf is a request about org/m, with more fields.
func postOf(path, format string, args ...any) rawRequest {
	return rawRequest{line: "POST " + path, token: orgTokens[0], body: `{"model":"org/m",` + fmt.Sprintf(format, args...) + "}"}
}

func publishOf(variant, tensors string) rawRequest {
	return postOf("/v1/publish", `"device":"cpu","variant":%q,"tensors":[%s]`, variant, tensors)
}

// manyTensors have names of the given length.
func manyTensors(n, nameBytes int) string {
	var list strings.Builder
	for i := range n {
		fmt.Fprintf(&list, `,{"name":"%0*d","dtype":"U8","shape":[%d]}`, nameBytes, i, max(0, 1-i))
	}
	return list.String()[1:]
}

func TestEachNameAndRuleKeepsToItsLimitUnderACap(t *testing.T) {
	c := startWithOneModel(t)
	xs := func(n int) string { return strings.Repeat("x", n) }
	exclude := func(patterns ...string) rawRequest {
		return postOf("/v1/pull", `"dry_run":true,"exclude":%s`, asJSON(patterns))
	}
	rules := func(n int, match string) rawRequest {
		return postOf("/v1/attach", `"device":"cpu","rules":%s`, asJSON(slices.Repeat([]map[string]string{{"match": match}}, n)))
	}
	paths := func(body string) rawRequest {
		return rawRequest{line: "POST /api/models/org/m/paths-info/main", token: orgTokens[0], tcp: true, body: body}
	}
	for _, e := range []edge{
		{64, 400, "limit is 64", func(n int) rawRequest { return exclude(slices.Repeat([]string{"x"}, n)...) }},
		{256, 400, "256 bytes", func(n int) rawRequest { return exclude(xs(n)) }},
		{8192, 400, "8192 bytes", func(n int) rawRequest { return exclude(append(slices.Repeat([]string{xs(200)}, 40), xs(n-8000))...) }},
		{16, 400, "256 alternatives", func(n int) rawRequest { return exclude(strings.Repeat("{"+strings.Repeat("x,", n-1)+"x}", 2)) }},

		{64, 400, "limit is 64", func(n int) rawRequest { return rules(n, "x") }},
		{256, 400, "256 bytes", func(n int) rawRequest { return rules(1, xs(n)) }},
		{4, 400, "4000 steps", func(n int) rawRequest { return rules(n, "x{500}") }},
		{128, 400, "128 bytes", func(n int) rawRequest { return postOf("/v1/attach", `"device":%q`, xs(n)) }},
		{128, 400, "128 bytes", func(n int) rawRequest { return postOf("/v1/declare", `"device":"cpu","variant":%q`, xs(n)) }},

		{150_000, 413, "150000 tensors", func(n int) rawRequest { return publishOf("many", manyTensors(n, 60)) }},
		{40 * MiB / 400, 413, "40 MiB", func(n int) rawRequest { return publishOf("wide", manyTensors(n, 200)) }},
		{1024, 400, "1024 bytes", func(n int) rawRequest { return publishOf("long", manyTensors(1, n)) }},
		{16, 400, "16 dimensions", func(n int) rawRequest {
			return publishOf("deep", `{"name":"t","dtype":"U8","shape":`+asJSON(slices.Repeat([]int{1}, n))+"}")
		}},
		{8 << 10, 413, "8 KiB", func(n int) rawRequest {
			return publishOf("wide", "{"+strings.Repeat(" ", n-len(oneTensor))+oneTensor[1:])
		}},

		{1000, 413, "1000 items", func(n int) rawRequest { return paths(`{"paths":` + asJSON(slices.Repeat([]string{"docs"}, n)) + "}") }},
		{1000, 413, "1000 paths", func(n int) rawRequest {
			r := paths(strings.Repeat("paths=docs&", n))
			r.header = "Content-Type: application/x-www-form-urlencoded\r\n"
			return r
		}},
		{8 * MiB, 400, "8388608 bytes", func(n int) rawRequest {
			return rawRequest{line: fmt.Sprintf("GET /v1/blocks?offset=0&size=%d&bytes=%d", n, n), token: token, tcp: true}
		}},
	} {
		c.tryEdge(t, e)
	}

	if status, _, body := ask(t, "GET http://"+c.address); status != http.StatusBadRequest || !strings.Contains(string(body), "https://") {
		t.Errorf("plain HTTP got %d %s", status, body)
	}

	// Many ranges cost what none does.
	ranges := requestTo("GET /{repo}/resolve/{revision}/{path}", "config.json")
	ranges.header = "Range: bytes=0-0" + strings.Repeat(",0-0", 3000) + "\r\n"
	c.expect(t, ranges, http.StatusOK, "{}")
}

// The Python client sends all of its body before it reads.
func TestAPublisherThatSendsTooMuchIsToldWhy(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", text("w"))
	n := serve(t, origin, "--no-mount")
	const script = `
import sys
from _lease import Lease, StokeError # The package itself needs PyTorch.
few = [{"name": str(i), "dtype": "U8", "shape": [1]} for i in range(3000)]
lease = Lease(sys.argv[1], "/v1/publish", {"model": "m", "device": "cpu", "variant": "v", "tensors": few})
lease.commit()
print(len(lease.arena["tensors"]))
try:
    Lease(sys.argv[1], "/v1/publish", {"model": "m", "tensors": [{"name": "x" * 1000, "dtype": "U8"}] * 40_000})
except StokeError as error:
    print(error.status, error)`
	python := needProgram(t, "python3", "the python3 package")
	got := shell(t, `PYTHONPATH=../python/stoke "$1" -B -c "$2" "$3"`, python, script, n.socket)
	if !strings.HasPrefix(got, "3000\n413 the request is over") {
		t.Errorf("it was told %s", got)
	}
}

func TestASettingPastItsLimitStopsTheStart(t *testing.T) {
	t.Parallel()
	n := newNode(t, newOrigin(t).URL, "--no-mount")
	n.env = slices.DeleteFunc(n.env, func(setting string) bool { return strings.HasPrefix(setting, "STOKE_SOURCE=") })
	for key, list := range map[string]struct {
		limit  int
		format string
	}{
		"source": {256, "s%d=file:///x"}, "models": {4096, "m%d"}, "hints": {16, "http://127.0.0.1:1/%d"}, "hub-alias": {10_000, "a%d=b"},
	} {
		settings := map[string][]string{"source": {"file:///x"}, key: nil}
		for i := range list.limit + 1 {
			settings[key] = append(settings[key], fmt.Sprintf(list.format, i))
		}
		n.fails(1, []string{"serve", "--config", writeFile(t, asJSON(settings))}, "--"+key, fmt.Sprint("the limit is ", list.limit))
	}
}
