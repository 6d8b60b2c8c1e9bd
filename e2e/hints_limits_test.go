package e2e

// Each route of the hint service, just within and just past the limits in
// docs/limits.md, while the kernel holds the process to 512 MiB.

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/procfs"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/child"
)

const hintsMemory = 512 * MiB

// A cappedHints is a hint service with a webhook, in a cgroup of its own.
type cappedHints struct {
	t            *testing.T
	process      *child.Process
	address      string
	url, webhook string
	http         *http.Client
}

// startCappedHints serves the main routes by a scheme. The webhook always has TLS.
func startCappedHints(t *testing.T, scheme string) *cappedHints {
	cgroup := cappedCgroup(t, hintsMemory)
	pair, transport := loopbackCertificate(t)
	webhook := fmt.Sprint("127.0.0.1:", freePort(t))
	s := &cappedHints{t: t, address: fmt.Sprint("127.0.0.1:", freePort(t)), http: &http.Client{Transport: transport}}
	s.url = scheme + "://" + s.address
	s.webhook = "https://" + webhook + "/v1/webhook/pods"

	cmd := exec.Command(stoke, "hints", "--listen", s.address, "--token-file", tokenFile(t, token),
		"--webhook-listen", webhook, "--webhook-cert", pair, "--webhook-key", pair)
	if scheme == "https" {
		cmd.Args = append(cmd.Args, "--tls-cert", pair, "--tls-key", pair)
	}
	cmd.Env = child.Environ("GOGC=", "GOMEMLIMIT=")
	var err error
	s.process, err = child.Start(cmd)
	check(t, err)
	t.Cleanup(s.process.Kill)
	capProcess(t, cgroup, s.process, hintsMemory)
	eventually(t, "the hint service answers", func() bool { return strings.HasPrefix(s.ask(t.Context(), "/healthz", ""), "200 ") })
	return s
}

// loopbackCertificate gives a file with a certificate and its key, and a transport that trusts it.
func loopbackCertificate(t *testing.T) (pair string, transport *http.Transport) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	check(t, err)
	keyBytes, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	text = append(text, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyBytes})...)
	pair = scratch(t) + "/pair.pem"
	check(t, os.WriteFile(pair, text, 0o600))

	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(text)
	transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, MaxIdleConnsPerHost: 10_000}
	t.Cleanup(transport.CloseIdleConnections)
	return pair, transport
}

// capProcess moves a process into a cgroup. At the test's end it must be alive, and its
// peak within most, counting the pages of its program that another cgroup has paid for.
func capProcess(t *testing.T, cgroup string, process *child.Process, most int64) {
	check(t, os.WriteFile(cgroup+"/cgroup.procs", fmt.Append(nil, process.PID()), 0))
	t.Cleanup(func() {
		select {
		case <-process.Done():
			t.Errorf("the server was killed:\n%s", tail(process.Log()))
		default:
			peak := peakMemory(t, process.PID())
			t.Logf("the server's peak was %d MiB", peak/MiB)
			if peak > most {
				t.Fail()
			}
		}
	})
}

// peakMemory counts at most 28 MiB of the program's own pages, which is what it touches. Where the page cache has the
// binary in huge pages, the kernel maps up to 17 MiB more, and would drop those under a cap.
func peakMemory(t *testing.T, pid int) int64 {
	const touched = 28 * MiB
	return procField(t, pid, "VmHWM")<<10 - max(0, procField(t, pid, "RssFile")<<10-touched)
}

// cappedCgroup makes a memory cgroup with a cap, and removes it at the test's end.
func cappedCgroup(t testing.TB, most int64) string {
	if raceBuild {
		t.Skip("the race detector multiplies memory; run this test without -race")
	}
	dir, isV2 := newCgroup(t, "memory")
	file := "memory.limit_in_bytes"
	if isV2 {
		file = "memory.max"
	}
	if err := os.WriteFile(filepath.Join(dir, file), fmt.Append(nil, most), 0); err != nil {
		lacks(t, "this test needs a cgroup with the memory controller: %v", err)
	}
	return dir
}

// ask gives an answer's status and body. It sends the token only where one is needed.
func (s *cappedHints) ask(ctx context.Context, route, body string) string {
	method, url := http.MethodPost, route
	if body == "" {
		method = http.MethodGet
	}
	if route != s.webhook {
		url = s.url + route
	}
	req, _ := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if strings.HasPrefix(route, "/v1/") && route != prioritize {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	req.Header["Idempotency-Key"] = nil // Not sent. It has the client try again if an idle connection was just closed.
	resp, err := s.http.Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	answer, _ := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, " ", string(answer))
}

// expect wants an answer with this status, and with each of the words.
func (s *cappedHints) expect(route, body string, status int, words ...string) {
	s.t.Helper()
	got := s.ask(s.t.Context(), route, body)
	ok := strings.HasPrefix(got, fmt.Sprint(status, " "))
	for _, word := range words {
		ok = ok && strings.Contains(got, word)
	}
	if !ok {
		s.t.Errorf("%.60s with %.100s (%d bytes) gave %.300s; want %d %q", route, body, len(body), got, status, words)
	}
}

// expectAnswerOrBusy is for a crowd of callers. A server that refuses before it has read
// a large body may close the connection before the sender has read the refusal.
func (s *cappedHints) expectAnswerOrBusy(route, body string) {
	got := s.ask(s.t.Context(), route, body)
	refused := strings.HasPrefix(got, "4") && (strings.Contains(got, "limit") || strings.Contains(got, " must "))
	cutShort := len(body) > 256<<10 && strings.HasPrefix(got, "Post ")
	if !strings.HasPrefix(got, "200 ") && !refused && !cutShort {
		s.t.Errorf("%s gave %.200s", route, got)
	}
}

// untilRefused repeats a request until a 429 that names a limit.
func (s *cappedHints) untilRefused(route string, most int, limit string, body func(i int) string) {
	s.t.Helper()
	for i := range most {
		got := s.ask(s.t.Context(), route, body(i))
		refused := strings.HasPrefix(got, "429 ")
		if refused && strings.Contains(got, limit) && i > 0 {
			return
		}
		if !refused && !strings.HasPrefix(got, "200 ") {
			s.t.Fatalf("request %d to %s gave %.300s; want a 429 with %q", i, route, got, limit)
		}
	}
	s.t.Fatalf("%s took %d requests, and never named %q", route, most, limit)
}

const prioritize = "/v1/extender/prioritize"

func repeated(item string, n int) string { return "[" + strings.Repeat(item+",", n-1) + item + "]" }

func numbered(format string, n int) string {
	items := make([]string, n)
	for i := range items {
		items[i] = fmt.Sprintf(format, i)
	}
	return "[" + strings.Join(items, ",") + "]"
}

func reportOf(node, rest string) string { return `{"node":"` + node + `","digest":"d",` + rest + `}` }

// holdingOf is a holding of a model. In a format for numbered, either name may have a verb.
func holdingOf(model, revision string) string {
	return `{"model":"` + model + `","revision":"` + revision + `","tier":"disk","total_bytes":9000000000,"cached_bytes":9000000000}`
}

var oneRevision = strings.Repeat("a", 40)

// podWith is a pod that names the model m.
func podWith(spec string) string {
	return `{"metadata":{"annotations":{"stoke.dev/models":"m"}},"spec":{` + spec + `}}`
}

func reviewOf(pod string) string {
	return `{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"u","operation":"CREATE","object":` + pod + `}}`
}

// realNodes is a NodeList's items, each as large as a kubelet makes a GPU node's.
func realNodes(t *testing.T, count int) string {
	node := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-%[1]d", Labels: map[string]string{}}}
	for i := range 100 {
		node.Labels[fmt.Sprint("feature.node.kubernetes.io/cpu-cpuid.FEATURE", i)] = "true"
	}
	for i := range 50 {
		image := fmt.Sprint("registry.example/team/image-", i)
		names := []string{image + "@sha256:" + strings.Repeat("0", 64), image + ":v1"}
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{Names: names, SizeBytes: 1e9})
	}
	node.Status.Capacity = corev1.ResourceList{"cpu": resource.MustParse("96"), "nvidia.com/gpu": resource.MustParse("8")}
	node.Status.Conditions = make([]corev1.NodeCondition, 5)
	text, err := json.Marshal(node)
	check(t, err)
	return numbered(string(text), count)
}

func TestHintLimitsOfTheExtender(t *testing.T) {
	s := startCappedHints(t, "http")
	args := func(spec, nodes string) string { return `{"Pod":` + podWith(spec) + `,` + nodes + `}` }
	items := func(list string) string { return args("", `"Nodes":{"metadata":{},"items":`+list+`},"NodeNames":null`) }

	s.expect(prioritize, items(repeated("{}", MiB)), 413, "limit of 10000 nodes")
	s.expect(prioritize, items(repeated("{}", 10_000)), 200)
	s.expect(prioritize, args("", `"NodeNames":`+repeated(`"n"`, 10_001)), 413, "limit of 10000 nodes")
	s.expect(prioritize, args("", `"NodeNames":`+numbered(`"%0253d"`, 10_000)), 200)
	s.expect(prioritize, args("", `"NodeNames":`+numbered(`"%0254d"`, 1)), 400, "253 bytes")
	s.expect(prioritize, items(`[{"x":"`+strings.Repeat("x", 3*MiB-100)+`"}]`), 200)
	s.expect(prioritize, items(`[{"x":"`+strings.Repeat("x", 3*MiB)+`"}]`), 413, "limit of 3 MiB")
	s.expect(prioritize, args(`"volumes":`+repeated("{}", 32_768), `"NodeNames":["n"]`), 200)
	s.expect(prioritize, args(`"volumes":`+repeated("{}", 32_769), `"NodeNames":["n"]`), 413, "limit of 32768")

	s.expect("/v1/report", reportOf("node-4999", `"models":[`+holdingOf("m", oneRevision)+`]`), 200)
	s.expect(prioritize, args("", `"NodeNames":["node-4999"]`), 200, `{"Host":"node-4999","Score":10}`)
	s.expect(prioritize, items(realNodes(t, 5000)), 200, `{"Host":"node-0","Score":0}`, `{"Host":"node-4999","Score":`)
}

func TestHintLimitsNeverCostAPodItsAdmission(t *testing.T) {
	s := startCappedHints(t, "http")
	const allowed = `"uid":"u","allowed":true`
	env := func(n int) string { return reviewOf(podWith(`"containers":[{"env":` + repeated("{}", n) + `}]`)) }
	large := func(n int) string { return reviewOf(podWith(`"x":"` + strings.Repeat("x", n) + `"`)) }
	s.expect(s.webhook, env(32_767), 200, allowed, `"patch"`)
	s.expect(s.webhook, env(32_768), 200, allowed, `"warnings"`, "limit of 32768")
	s.expect(s.webhook, large(3*MiB-200), 200, allowed, `"patch"`)
	s.expect(s.webhook, large(20*MiB), 200, allowed, `"warnings"`, "limit of 3 MiB")

	bomb := reviewOf(podWith(`"containers":` + repeated("{}", MiB-100)))
	s.expect(s.webhook, bomb, 200, allowed, "limit of 32768")
	var callers sync.WaitGroup
	for range 40 {
		callers.Go(func() { s.expectAnswerOrBusy(s.webhook, bomb) })
	}
	callers.Wait()
}

func TestHintLimitsOfOneRequest(t *testing.T) {
	s := startCappedHints(t, "http")
	long := func(n int) string { return strings.Repeat("x", n) }
	gpu := func(uuid, rest string) string {
		return `"models":[],"gpus":[{"kind":"whole","uuid":"` + uuid + `"` + rest + `}]`
	}
	padded := func(n int) string { return reportOf("a", `"x":"`+long(n)+`"`) }
	peerURL := func(n int) string { return reportOf("a", `"peer_url":"http://`+long(n-len("http://"))+`"`) }
	prewarm := func(model string, nodes int) string {
		return `{"model":"` + model + `","nodes":` + repeated(`"a"`, nodes) + `}`
	}
	peers := func(model string) string {
		return `{"node":"a","model":"` + model + `","revision":"` + oneRevision + `"}`
	}
	manyPIDs := reportOf("a", gpu("u", `,"pids":`+repeated("1", 65_535)))
	for _, c := range []struct {
		route, within, past string
		status              int
		limit               string
	}{
		{"/v1/report", manyPIDs, reportOf("a", `"checkpoints":`+repeated("{}", 2*MiB)), 413, "limit of 65536"},
		{"/v1/report", padded(8*MiB - 100), padded(8 * MiB), 413, "limit of 8 MiB"},
		{"/v1/report", reportOf(long(253), `"models":[]`), reportOf(long(254), `"models":[]`), 400, "253 bytes"},
		{"/v1/report", reportOf("a", gpu(long(128), "")), reportOf("a", gpu(long(129), "")), 400, "128 bytes"},
		{"/v1/report", peerURL(512), peerURL(513), 400, "512 bytes"},
		{"/v1/place", `{"model":"m","replicas":1000,"gpus":16}`, `{"model":"m","replicas":1000,"gpus":17}`, 400, "16384"},
		{"/v1/place", `{"model":"m","replicas":1000}`, `{"model":"m","replicas":1001}`, 400, "1000"},
		{"/v1/prewarm", prewarm("m", 16_000), prewarm("m", 20_000), 413, "limit"},
		{"/v1/prewarm", prewarm(long(1024), 1), prewarm(long(1025), 1), 400, "1024 bytes"},
		{"/v1/peers", peers(long(1024)), peers(long(1025)), 400, "1024 bytes"},
	} {
		s.expect(c.route, c.within, 200)
		s.expect(c.route, c.past, c.status, c.limit)
	}
	s.expect("/v1/use", `{"latest":true,"model":"`+long(1024)+`"}`, 200)
	s.expect("/v1/use", `{"latest":true,"model":"`+long(1025)+`"}`, 400, "1024 bytes")
	for _, route := range []string{"/v1/locality?model=", "/v1/fleet?model=", "/v1/fleet?node="} {
		s.expect(route+long(1024), "", 200)
		s.expect(route+long(1025), "", 400, "1024 bytes")
	}
	for _, route := range []string{"/?", "/metrics?", "/healthz?"} {
		s.expect(route+long(7000), "", 200)
		s.expect(route+long(9000), "", 431)
	}

	// The token is checked first.
	resp, err := s.http.Post(s.url+"/v1/report", "", strings.NewReader(reportOf("a", `"models":`+repeated("{}", 70_000))))
	check(t, err)
	resp.Body.Close()
	if resp.StatusCode != http.StatusUnauthorized {
		t.Errorf("without the token: %s", resp.Status)
	}
}

// Connections with no token, each stopped inside a header of many tiny fields or inside
// a TLS handshake, neither fill the memory nor shut a node out.
func TestHintLimitsOfConnections(t *testing.T) {
	for _, scheme := range []string{"http", "https"} {
		t.Run(scheme, func(t *testing.T) {
			s := startCappedHints(t, scheme)
			s.leaveUnfinished(4000)
			s.expect("/v1/report", reportOf("a", `"models":[]`), 200)
			descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", s.process.PID()))
			check(t, err)
			if len(descriptors) > 256+50 {
				t.Errorf("it has %d descriptors", len(descriptors))
			}
		})
	}
}

// leaveUnfinished opens connections that stop where they hold the most memory.
func (s *cappedHints) leaveUnfinished(count int) {
	start := bytes.NewBufferString("GET /healthz HTTP/1.1\r\nHost: h\r\n\r\nGET / HTTP/1.1\r\n")
	for i := 0; start.Len() < 8000; i++ {
		fmt.Fprintf(start, "%x:\n", i)
	}
	if strings.HasPrefix(s.url, "https") { // Four records of 16,000 bytes, of a ClientHello of 65,535.
		record := append([]byte{22, 3, 1, 0x3e, 0x80, 1, 0, 0xff, 0xff}, make([]byte, 16_000-4)...)
		start = bytes.NewBuffer(bytes.Repeat(record, 4))
	}
	for range count {
		conn, err := net.DialTimeout("tcp", s.address, time.Minute)
		check(s.t, err)
		s.t.Cleanup(func() { conn.Close() })
		_, _ = conn.Write(start.Bytes()) // The service may have closed it.
	}
}

var eightGPUs = numbered(`{"uuid":"GPU-%036d","name":"H100","kind":"shared","total_bytes":9,"free_bytes":9,"processes":0}`, 8)

// keepReporting has a node send its models, and then heartbeats over a connection
// of its own. It acknowledges no order. joined is called when its models are first taken.
func (s *cappedHints) keepReporting(ctx context.Context, node, models string, joined func()) {
	joined = sync.OnceFunc(joined)
	for known := false; ctx.Err() == nil; {
		rest := `"wait":true,"room_bytes":99000000000,"gpus":` + eightGPUs
		if !known {
			rest = `"room_bytes":99000000000,"gpus":` + eightGPUs + `,"models":` + models
		}
		got := s.ask(ctx, "/v1/report", reportOf(node, rest))
		known = strings.HasPrefix(got, "200 ") && !strings.Contains(got, "need_models")
		if known {
			joined()
		}
		if !known || strings.Contains(got, "orders") {
			select {
			case <-time.After(4 * time.Second):
			case <-ctx.Done():
			}
		}
	}
}

// A fleet of 5,000 nodes with 200 models each fits, and one of them has 10,000. Then
// everything that accumulates is filled to its limit, and every route gets its costliest
// requests, all at once.
func TestHintLimitsAllAtOnce(t *testing.T) {
	for _, scheme := range []string{"http", "https"} {
		t.Run(scheme, func(t *testing.T) { checkHintLimitsAllAtOnce(t, startCappedHints(t, scheme)) })
	}
}

func checkHintLimitsAllAtOnce(t *testing.T, s *cappedHints) {
	ctx, cancel := context.WithCancel(t.Context())
	var fleet sync.WaitGroup
	defer fleet.Wait()
	defer cancel()
	var joined atomic.Int32
	join := func(node, models string) {
		fleet.Go(func() { s.keepReporting(ctx, node, models, func() { joined.Add(1) }) })
	}
	var lists []string
	for i := range 10 {
		lists = append(lists, numbered(holdingOf(fmt.Sprint("org", i, "/model-%d"), oneRevision), 200))
	}
	for i := range 6000 {
		switch {
		case i == 0:
			join("node-0", numbered(holdingOf("adapters/%d", oneRevision), 10_000))
		case i < 5000:
			join(fmt.Sprint("node-", i), lists[i%10])
		default:
			join(fmt.Sprintf("%0253d", i), "[]")
		}
		if i%200 == 199 { // A few at a time, or a busy machine would let the first fall silent.
			eventually(t, "the nodes have reported", func() bool { return int(joined.Load()) == i+1 })
		}
	}
	eventually(t, "one more node is refused", func() bool { // On a busy machine, a node may be silent for a while.
		defer s.ask(ctx, "/v1/report", reportOf("one-more", `"leaving":true`))
		got := s.ask(ctx, "/v1/report", reportOf("one-more", `"models":[]`))
		return strings.HasPrefix(got, "429 ") && strings.Contains(got, "limit of 6000 nodes")
	})

	t.Logf("with the fleet alone, the peak was %d MiB", procField(t, s.process.PID(), "VmHWM")>>10)

	long := strings.Repeat("x", 1000)
	s.untilRefused("/v1/report", 2000, "limit of 144 MiB", func(i int) string {
		models := numbered(holdingOf(fmt.Sprint(long, i, "-%d"), oneRevision), 100)
		return reportOf(fmt.Sprintf("%0253d", 5000+i%1000), `"models":`+models)
	})
	s.untilRefused("/v1/peers", 100_000, "limit of 144 MiB", func(i int) string {
		if i == 0 { // This costs nothing more, however full the service is.
			return `{"node":"unknown","model":"m","revision":"` + oneRevision + `"}`
		}
		return fmt.Sprintf(`{"node":"node-1","model":"%s-%d","revision":"%s"}`, long, i, oneRevision)
	})
	s.untilRefused("/v1/prewarm", 2000, "limit of 8 MiB of orders", func(int) string { return `{"model":"` + long + `","count":500}` })
	s.untilRefused("/v1/place", 2000, "limit of 8 MiB of recent placements", func(int) string { return `{"model":"m","replicas":1000}` })

	hugePod := podWith(`"volumes":` + repeated(`{"csi":{"driver":"`+long[:70]+`"}}`, 32_000))
	var callers sync.WaitGroup
	for _, c := range [][2]string{
		{"/v1/report", reportOf("node-0", `"checkpoints":`+repeated(`{"model":"`+long[:110]+`"}`, 65_000))},
		{"/v1/report", reportOf("node-0", `"models":`+numbered(holdingOf("new/%d", oneRevision), 55_000))},
		{"/v1/locality?model=org1/model-1&limit=0", ""},
		{"/v1/fleet", ""},
		{"/v1/place", `{"model":"m","replicas":100,"dry_run":true}`},
		{"/v1/peers", `{"node":"node-1","model":"org1/model-1","revision":"` + oneRevision + `"}`},
		{"/metrics", ""},
		{"/", ""},
		{prioritize, `{"Pod":` + hugePod + `,"NodeNames":` + numbered(`"%0253d"`, 10_000) + `}`},
		{prioritize, `{"Pod":{},"Nodes":{"items":` + repeated("{}", MiB) + `}}`},
		{s.webhook, reviewOf(hugePod)},
	} {
		for range 20 {
			callers.Go(func() { s.expectAnswerOrBusy(c[0], c[1]) })
		}
	}
	callers.Wait()
	s.leaveUnfinished(500)

	eventually(t, "the fleet is still there", func() bool {
		var found api.Locality
		answer := s.ask(ctx, "/v1/locality?model=org1/model-1&limit=0", "")
		err := json.Unmarshal([]byte(strings.TrimPrefix(answer, "200 ")), &found)
		onDisk := slices.ContainsFunc(found.Nodes, func(n api.NodeScore) bool { return n.Tier == api.TierDisk })
		return err == nil && len(found.Nodes) >= 5000 && onDisk
	})
}

// The CSI driver is part of the daemon, so its cap is the daemon's.
func TestHintLimitsOfTheCSIDriver(t *testing.T) {
	const daemonMemory = 256 * MiB
	cgroup := cappedCgroup(t, daemonMemory)
	origin := newOrigin(t)
	origin.Put("m/w", text("weights"))
	k := newKubelet(t, origin)
	capProcess(t, cgroup, k.process, daemonMemory)

	publish := func(conn *grpc.ClientConn, volume, target, model string, attributes int) error {
		req := &csi.NodePublishVolumeRequest{
			VolumeId: volume, TargetPath: k.pods + "/" + target, VolumeContext: map[string]string{"model": model},
			VolumeCapability: &csi.VolumeCapability{AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}}},
		}
		for i := range attributes {
			req.VolumeContext[fmt.Sprintf("%x", i)] = ""
		}
		_, err := csi.NewNodeClient(conn).NodePublishVolume(t.Context(), req)
		return err
	}
	expect := func(err error, code codes.Code, limit string) {
		t.Helper()
		if status.Code(err) != code || !strings.Contains(fmt.Sprint(err), limit) {
			t.Errorf("got %.200v; want %v with %q", err, code, limit)
		}
	}
	expect(publish(k.conn, "v", "v", "m", 1500), codes.OK, "")
	k.unpublish("v")
	expect(publish(k.conn, "v", "v", "m", 300_000), codes.ResourceExhausted, "16384")
	expect(publish(k.conn, strings.Repeat("v", 1025), "v", "m", 0), codes.InvalidArgument, "1024 bytes")
	expect(publish(k.conn, "v", strings.Repeat("v/", 2048), "m", 0), codes.InvalidArgument, "4095")
	expect(publish(k.conn, "v", "v", strings.Repeat("m", 1025), 0), codes.InvalidArgument, "1024 bytes")

	var callers sync.WaitGroup
	for i := range 500 {
		callers.Go(func() { // As the kubelet does, each call has a connection of its own.
			conn, err := grpc.NewClient("unix://"+k.csiSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
			if err != nil {
				t.Error(err)
				return
			}
			defer conn.Close()
			expect(publish(conn, "v", fmt.Sprint(i), "missing", 1500), codes.NotFound, "")
		})
	}
	callers.Wait()
}

// newCgroup makes a cgroup for a controller, by its name in version 1, and removes it at the test's end.
func newCgroup(t testing.TB, controller string) (dir string, isV2 bool) {
	needRoot(t)
	self, err := procfs.Self()
	check(t, err)
	groups, err := self.Cgroups()
	check(t, err)
	parent, isV2 := "/sys/fs/cgroup", true // A group with processes cannot give controllers to children, but the root can.
	for _, group := range groups {
		if slices.Contains(group.Controllers, controller) {
			parent, isV2 = "/sys/fs/cgroup/"+controller+group.Path, false
		}
	}
	dir, err = os.MkdirTemp(parent, "stoke-capped-")
	if err != nil {
		lacks(t, "this test needs to make a %s cgroup: %v", controller, err)
	}
	t.Cleanup(func() { eventually(t, "the cgroup is removed", func() bool { return os.Remove(dir) == nil }) })
	return dir, isV2
}
