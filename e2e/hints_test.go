package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

const token = "made-up-cluster-token"

func tokenFile(t testing.TB, text string) string {
	path := scratch(t) + "/token"
	check(t, os.WriteFile(path, []byte(text+"\r\n"), 0o600))
	return path
}

// A service is a hint service under test.
type service struct {
	t              testing.TB
	url, tokenFile string
	flags          []string
	process        *child.Process
	*client.Hints
}

func startHints(t testing.TB, flags ...string) *service {
	s := &service{t: t, url: fmt.Sprint("http://127.0.0.1:", freePort(t)), tokenFile: tokenFile(t, token), flags: flags}
	s.Hints = client.NewHints(s.url, client.HintsOptions{Token: token})
	t.Cleanup(func() {
		s.process.Kill()
		if t.Failed() || strings.Contains(s.process.Log(), "DATA RACE") {
			t.Errorf("the hint service's log:\n%s", s.process.Log())
		}
	})
	s.start()
	return s
}

func (s *service) start() {
	var err error
	args := []string{"hints", "--listen", s.url[len("http://"):], "--token-file", s.tokenFile}
	s.process, err = child.Start(exec.Command(stoke, append(args, s.flags...)...))
	check(s.t, err)
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	defer cancel()
	check(s.t, s.process.Ready(ctx, func() bool { _, err := s.Locality(ctx, "m", 1); return err == nil }))
}

// join starts a daemon for each name, and waits until the service knows them.
func (s *service) join(origin *s3stub.Server, names string, flags ...string) (nodes []*node) {
	for name := range strings.FieldsSeq(names) {
		n := newNode(s.t, origin.URL, append([]string{"--node", name, "--listen", "127.0.0.1:0"}, flags...)...)
		n.env = append(n.env, "STOKE_HINTS="+s.url, "STOKE_TOKEN_FILE="+s.tokenFile)
		nodes = append(nodes, n.start())
		eventually(s.t, name+" has reported", n.reporting)
	}
	return nodes
}

// tiers gives each node's tier, by name.
func (s *service) tiers(model string) string {
	found, err := s.Locality(s.t.Context(), model, 0)
	check(s.t, err)
	var parts []string
	for _, n := range found.Nodes {
		parts = append(parts, n.Node+"="+string(n.Tier))
	}
	slices.Sort(parts)
	return strings.Join(parts, " ")
}

func (s *service) await(model, tiers string) {
	s.t.Helper()
	eventually(s.t, model+" is "+tiers, func() bool { return s.tiers(model) == tiers })
}

func pause(t testing.TB, p *child.Process) {
	check(t, syscall.Kill(p.PID(), syscall.SIGSTOP))
	t.Cleanup(func() { _ = syscall.Kill(p.PID(), syscall.SIGCONT) })
	// The signal is only pending at first. This waits for the last thread to stop, and reaps nothing.
	eventually(t, "the process has stopped", func() bool {
		var info unix.Siginfo
		err := unix.Waitid(unix.P_PID, p.PID(), &info, unix.WSTOPPED|unix.WNOHANG|unix.WNOWAIT, nil)
		return err == nil && info.Signo != 0
	})
}

func TestHintsFollowWhatNodesHold(t *testing.T) {
	t.Parallel()
	origin, hints, second := newOrigin(t), startHints(t), startHints(t)
	origin.Put("org/m/w", synth.Noise(4*MiB, 1))
	nodes := hints.join(origin, "a b", "--hints", hints.url, "--hints", second.url)
	a, b := nodes[0], nodes[1]
	b.run("pull", "org/m")
	hints.await("org/m", "a=none b=disk")
	second.await("org/m", "a=none b=disk")
	var where struct {
		Model string
		Nodes []map[string]any
	}
	a.runJSON(&where, "where", b.path("org/m"))
	best := where.Nodes[0]
	hasAll := best["tier"] == "disk" && best["cached_bytes"] == float64(4*MiB) && best["total_bytes"] == float64(4*MiB)
	isSooner := best["ready_seconds"].(float64) < where.Nodes[1]["ready_seconds"].(float64)
	if where.Model != "org/m" || best["node"] != "b" || !hasAll || !isSooner {
		t.Errorf("got %+v", where)
	}
	if got := a.run("where", "org/m", "--nodelist") + a.run("where", "org/m", "--nodelist", "--cached"); got != "b,a\nb\n" {
		t.Errorf("got %q", got)
	}

	hints.process.Kill()
	a.run("where", "org/m", "--hints", hints.url, "--hints", second.url)
	hints.start()
	hints.await("org/m", "a=none b=disk")

	origin.Put("org/m/w", synth.Noise(4*MiB, 2))
	a.run("pull", "org/m")
	hints.await("org/m", "a=disk b=none")
	a.run("evict", "org/m")
	hints.await("org/m", "a=none b=none")

	a.stop()
	if got := hints.tiers("org/m"); got != "b=none" {
		t.Errorf("after a clean stop: %s", got)
	}
	pause(t, b.process)
	time.Sleep(15 * time.Second)
	if got := hints.tiers("org/m"); got != "" {
		t.Errorf("after 15 s of silence: %s", got)
	}
}

func TestPrewarmAndPlace(t *testing.T) {
	origin, hints := newOrigin(t), startHints(t)
	origin.Put("m/w", synth.Noise(8*MiB, 1))
	nodes := hints.join(origin, "a b c")
	nodes[2].run("pull", "m")
	hints.await("m", "a=none b=none c=disk")
	placed, err := hints.Place(t.Context(), api.PlaceRequest{Model: "m", Replicas: 1})
	if err != nil || placed.Placements[0].Node != "c" {
		t.Errorf("got %+v, %v", placed, err)
	}
	nodes[0].run("prewarm", "m", "--count", "2")
	eventually(t, "two nodes have it", func() bool { return strings.Count(hints.tiers("m"), "disk") == 2 })
	if _, sent := origin.Sent(""); sent != 8*MiB || strings.Count(hints.tiers("m"), "none") != 1 {
		t.Errorf("the origin sent %d bytes, and the tiers are %s", sent, hints.tiers("m"))
	}
}

func TestAHungHintServiceStopsNoRead(t *testing.T) {
	t.Parallel()
	origin, hints, file := newOrigin(t), startHints(t), synth.Noise(16*MiB, 1)
	origin.Put("m/w", file)
	n := hints.join(origin, "a", "--read-timeout", "3s")[0]
	pause(t, hints.process)
	n.mustRead("m/w", file)
}

func TestBadRequestsChangeNothing(t *testing.T) {
	t.Parallel()
	origin, hints := newOrigin(t), startHints(t)
	origin.Put("m/w", synth.Noise(MiB, 1))
	n := hints.join(origin, "a")[0]
	peerURL := n.status().Peers.URL
	const report = `{"node":"x","models":[]}`
	for _, c := range []struct {
		url, token, body string
		status           int
		cause            string
	}{
		{hints.url + "/v1/report", "", report, 401, "token"},
		{hints.url + "/v1/report", "wrong", report, 401, "token"},
		{hints.url + "/v1/locality?model=m", "", "", 401, "token"},
		{hints.url + "/v1/prewarm", "", `{"model":"m"}`, 401, "token"},
		{hints.url + "/v1/report", token, `{"node":"x","models":[`, 400, "bad request body"},
		{hints.url + "/v1/report", token, `{"node":"x","models":[{"model":"m","revision":"1"}]}`, 400, "40 hex"},
		{hints.url + "/v1/report", token, `{"node":"x","models":[],"peer_url":"file:///"}`, 400, "peer_url"},
		{hints.url + "/v1/report", token, report + strings.Repeat(" ", 8*MiB), 413, "limit"},
		{hints.url + "/v1/place", token, `{"model":"m","replicas":0}`, 400, "replicas"},
		{hints.url + "/v1/place", token, `{"model":"m","replicas":1,"gpu_memory":5}`, 400, "gpu_memory"},
		{hints.url + "/v1/prewarm", token, `{"model":"../m"}`, 400, "model"},
		{hints.url + "/v1/locality?model=m&limit=-1", token, "", 400, "limit"},
		{hints.url + "/v1/place", token, "", 405, "POST"},
		{hints.url + "/v1/extender/filter", "", "{}", 404, "no route"},
		{peerURL + "/v1/models", "", "", 401, "token"},
		{peerURL + "/v1/blocks?model=m", "wrong", "", 401, "token"},
		{peerURL + "/v1/blocks?size=9&offset=1&bytes=8", token, "", 400, "whole blocks"},
		{peerURL + "/v1/blocks?model=m&file=w&size=9&offset=0&bytes=9&fill=1", token, "", 404, "does not have"},
		{peerURL + "/v1/pull", "wrong", `{"model":"m"}`, 401, "token"},
		{peerURL + "/v1/attach", token, `{"model":"m"}`, 404, "no route"},
	} {
		req, _ := http.NewRequest(map[bool]string{true: "GET", false: "POST"}[c.body == ""], c.url, strings.NewReader(c.body))
		req.Header.Set("Authorization", "Bearer "+c.token)
		resp, err := http.DefaultClient.Do(req)
		check(t, err)
		body, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		if resp.StatusCode != c.status || !strings.HasPrefix(string(body), `{"error":`) || !strings.Contains(string(body), c.cause) {
			t.Errorf("%s %.60s gave %d %s", c.url, c.body, resp.StatusCode, body)
		}
	}
	if gets, _ := origin.Sent(""); gets > 0 || hints.tiers("m") != "a=none" || n.logged(token) > 0 {
		t.Errorf("%d GETs, and %s", gets, hints.tiers("m"))
	}
	for _, command := range []string{"hints", "serve"} {
		newNode(t, origin.URL).fails(2, []string{command, "--listen", ":0"}, "--token-file")
	}
}
