package e2e

// Many requests at once, each within the limits in docs/limits.md.

import (
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"
	"sync"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

// The words of the refusals that a crowd may get.
const (
	callerLimit = "have 512 under way"
	nodeLimit   = "limit of 640 requests"
	workLimit   = "limit of 32 MiB for requests"
	listLimit   = "limit of 16 MiB for lists"
	tableLimit  = "limit of 40 MiB; `stoke gpu unload`"
)

// largestHead gives a request the head that takes the most memory, and one of the tenant's tokens.
func largestHead(r rawRequest, i int) rawRequest {
	if r.token == "" {
		r.token = orgTokens[i%len(orgTokens)]
	}
	return withHeadOf(withFields(r, 99), 16<<10)
}

// crowdWith sends n requests at once, and takes their answers.
func (c *cappedNode) crowdWith(t *testing.T, n int, r rawRequest, limits ...string) {
	t.Helper()
	r.token = ""
	together(t, n, func(i int) rawAnswer { return c.send(t, largestHead(r, i)) }, append(limits, callerLimit, nodeLimit)...)
}

// holdHeads opens connections to both listeners that stop inside a head.
func (c *cappedNode) holdHeads(t *testing.T, n int, head string) {
	var opening sync.WaitGroup
	for i := range n {
		opening.Go(func() {
			if conn := c.dial(t, i%2 == 0); conn != nil {
				_, _ = io.WriteString(conn, head) // The daemon may have closed it.
			}
		})
	}
	opening.Wait()
}

func TestConnectionsCrowdNobodyOutUnderACap(t *testing.T) {
	c := startWithOneModel(t)
	lease := c.stall(t, postOf("/v1/attach", `"device":"cpu"`))
	largest := largestHead(rawRequest{line: "GET /healthz"}, 0).head()
	tinyFields := "GET /healthz HTTP/1.1\r\n"
	for i := range 2500 {
		tinyFields += fmt.Sprintf("%x:\n", i)
	}
	for _, head := range []string{largest[:len(largest)-4], tinyFields, largest} {
		c.holdHeads(t, 1500, head)
		for _, tcp := range []bool{false, true} {
			c.expect(t, rawRequest{line: "GET /v1/status", token: token, tcp: tcp}, http.StatusOK, `"leases":1`)
		}
	}
	lease.conn.Close()
	c.crowdWith(t, 200, rawRequest{line: "GET /metrics", header: "Accept-Encoding: gzip\r\n"}, "limit of 4 scrapes")
}

func TestLargeBodiesTakeTurnsUnderACap(t *testing.T) {
	c := startWithOneModel(t)
	largest := manyTensors(150_000, 78)
	together(t, 12, func(i int) rawAnswer { return c.send(t, publishOf(fmt.Sprint("v", i), largest)) }, workLimit, tableLimit)

	paths := requestTo("POST /api/models/{repo}/paths-info/{revision}", "main")
	paths.body = `{"paths":[` + strings.Repeat(`"`+strings.Repeat("x", 1000)+`",`, 999) + `"docs"]}`
	c.crowdWith(t, 300, paths, workLimit)
	c.crowdWith(t, 760, withBodyOf(requestTo("POST /v1/drop-pages", "org/m"), 64<<10), workLimit)

	// Bodies that never end stop their own caller's large ones, and nothing else.
	stuck := requestTo("POST /v1/pin", "org/m")
	stuck.unsent = 64<<10 - len(stuck.body)
	c.holdHeads(t, 200, stuck.head())
	eventually(t, "a large body is refused", func() bool { return c.send(t, paths).says(http.StatusTooManyRequests, workLimit) })
	c.expect(t, requestTo("POST /v1/pull", "org/m"), http.StatusOK, "")
	paths.token = orgTokens[1]
	c.expect(t, paths, http.StatusOK, "docs")
}

// publish commits a variant, and leaves it with no lease.
func (c *cappedNode) publish(t *testing.T, variant, tensors string) rawAnswer {
	answer, body := c.begin(t, publishOf(variant, tensors))
	text, _ := io.ReadAll(body)
	answer.text = string(text)
	if answer.status == http.StatusOK {
		fmt.Fprintln(answer.conn, "commit")
		_, err := io.ReadFull(answer.conn, make([]byte, len("{}\n")))
		check(t, err)
	}
	if answer.conn != nil {
		answer.conn.Close()
	}
	return answer
}

// untilRefused wants so many successes, and then a 429.
func untilRefused(t *testing.T, successes int, limit string, call func(i int) rawAnswer) {
	t.Helper()
	for i := 0; i <= successes; {
		got := call(i)
		switch {
		case got.says(http.StatusTooManyRequests, callerLimit): // Too fast.
		case i < successes && got.status == http.StatusOK, i == successes && got.says(http.StatusTooManyRequests, limit):
			i++
		default:
			t.Fatalf("call %d gave %v; want %d successes, and then %q", i, got, successes, limit)
		}
	}
}

func TestWhatOutlastsItsRequestIsLimitedUnderACap(t *testing.T) {
	c := startWithOneModel(t)
	large := func(i int) string { return manyTensors(60_000+i, 120) } // Equal tables would count once.
	untilRefused(t, 2, tableLimit, func(i int) rawAnswer { return c.publish(t, fmt.Sprint("v", i), large(i)) })
	attach := postOf("/v1/attach", `"device":"cpu","variant":"v0"`)
	together(t, 100, func(int) rawAnswer { return c.stall(t, attach) }) // They share its table.
	eventually(t, "v1 is unloaded", func() bool { return c.send(t, postOf("/v1/gpu/unload", `"variant":"v1"`)).status == http.StatusOK })
	if got := c.publish(t, "again", large(2)); got.status != http.StatusOK {
		t.Errorf("after an unload, a publish gave %v", got)
	}

	untilRefused(t, 64, "limit of 64 sliced arenas", func(i int) rawAnswer {
		return c.send(t, postOf("/v1/gpu/load", `"device":"cpu","ranks":128,"rank":%d,"rules":[{"match":"."}]`, i))
	})
	other, err := child.Start(c.command(t.Context(), "hints", "--listen", "127.0.0.1:0")) // Any process that stays.
	check(t, err)
	defer other.Kill()
	untilRefused(t, 1024-64-2, "limit of 1024 published, declared and sliced", func(int) rawAnswer {
		return c.send(t, postOf("/v1/gpu/declare", `"device":"cpu","bytes":1,"pid":%d`, other.PID()))
	})
	for _, route := range []string{"GET /v1/status", "GET /v1/gpu"} {
		c.crowdWith(t, 700, rawRequest{line: route}, listLimit)
	}
	other.Kill()
	eventually(t, "the declarations end", func() bool { return len(c.status().Residents) == 64+2 })
}

func TestLongAnswersAreStreamedUnderACap(t *testing.T) {
	origin := newOrigin(t)
	for name, files := range map[string]int{"org/m": 10_000, "org/wide": 20_000} {
		origin.PutModel(name, synth.Model{"config.json": text("{}"), "model.safetensors": weightsFile(MiB, 1)})
		for i := range files {
			origin.Put(fmt.Sprintf("%s/data/%0100d", name, i), text(""))
		}
	}
	origin.PutModel("org/card", synth.Model{
		"README.md":   text("---\n" + strings.Repeat("a:\n", 80_000) + "---\n" + strings.Repeat("x", 700<<10)),
		"config.json": text(`{"architectures":[` + strings.Repeat(`"",`, 300_000) + `""]}`),
	})
	c := startCapped(t, origin)
	for _, r := range []rawRequest{
		{line: "GET /api/models/org/wide?blobs=true", tcp: true},
		{line: "GET /api/models/org/wide/tree/main?recursive=true&expand=true", tcp: true},
		{line: "GET /api/models/org/card", tcp: true},
		{line: "GET /v1/files?model=org/m"},
		postOf("/v1/pull", `"dry_run":true,"all":true`),
		postOf("/v1/pull", `"exclude":["data"]`),
		postOf("/v1/verify", `"all":false`),
	} {
		t.Run(path.Base(r.line), func(t *testing.T) {
			r.token = orgTokens[0]
			c.expect(t, r, http.StatusOK, "")
			together(t, 300, func(int) rawAnswer { return c.stall(t, r) }, workLimit, callerLimit, "128 pulls", "4 verifications")
			c.checkPeak(t)
		})
	}
	t.Run("choices", func(t *testing.T) {
		for i := range 60 {
			c.expect(t, postOf("/v1/pull", `"dry_run":true,"all":true,"exclude":["x%d"]`, i), http.StatusOK, "")
		}
		c.checkPeak(t)
	})
}

// Every listener is full of connections, and every kind of long request is at its limit.
func TestAllLimitsAtOnceFitUnderACap(t *testing.T) {
	const size = 32 * MiB
	c := startWithOneModel(t)
	c.origin.Put("org/big/w", synth.Noise(size, 1))
	big, err := c.Pull(t.Context(), api.ModelRequest{Model: "org/big"}, nil)
	check(t, err)
	eventually(t, "the pull's buffers, which the limits do not count, are given back", func() bool {
		return procField(t, c.process.PID(), "RssShmem") < 1024
	})
	if got := c.publish(t, "v", manyTensors(150_000, 78)); got.status != http.StatusOK {
		t.Fatal(got)
	}

	// Its head is the largest that takes nothing from the memory for requests.
	download := withHeadOf(rawRequest{line: "GET /org/big/resolve/main/w", token: orgTokens[0], tcp: true}, 3500)
	downloads := together(t, 700, func(i int) rawAnswer {
		r := download
		r.token = orgTokens[i%len(orgTokens)]
		return c.stall(t, r)
	}, nodeLimit)
	blocks := rawRequest{token: token, tcp: true}
	blocks.line = fmt.Sprintf("GET /v1/blocks?model=org/big&revision=%s&file=w&size=%d&offset=0&bytes=%d", big.Revision, size, 8*MiB)
	ranges := together(t, 300, func(i int) rawAnswer { return c.stall(t, largestHead(blocks, i)) }, "limit of 256 ranges")
	if downloads < 640 || ranges < 256 {
		t.Errorf("%d downloads and %d ranges were let in", downloads, ranges)
	}
	head := largestHead(blocks, 0).head()
	c.holdHeads(t, 600, head[:len(head)-4])

	// The node's operator is still let in.
	more := publishOf("more", manyTensors(149_999, 78))
	more.token = token
	c.expect(t, more, http.StatusTooManyRequests, tableLimit)
	if status := c.status(); len(status.Residents) != 1 {
		t.Errorf("the status is %+v", status)
	}
}
