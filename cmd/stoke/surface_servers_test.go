package main

// A running daemon and hint service, which are this test's binary run as stoke.

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
	"stoke.dev/stoke/internal/util/child"
)

const runAsStoke = "SURFACE_TEST_RUN_AS_STOKE"

func TestMain(m *testing.M) {
	if os.Getenv(runAsStoke) != "" {
		main()
	}
	os.Exit(m.Run())
}

// The one repo that the daemon's source has, and a file of it.
const sampleRepo, sampleFolder, sampleFile = "org/model", "docs", "docs/notes.txt"

// A server is one listener.
type server struct {
	url    string
	client *http.Client
}

// startServers gives each listener by its name in the surface. That of the daemon's TCP
// address has the Hub API and the peers' route, and that of the hint service the extender.
func startServers(t *testing.T) map[string]server {
	socket, tcp := startDaemon(t)
	hints, webhook := startHintService(t)
	return map[string]server{"daemon-socket": socket, "daemon-tcp": tcp, "hints": hints, "webhook": webhook}
}

func startDaemon(t *testing.T) (socket, tcp server) {
	hub, files := hubstub.Start(t), synth.Llama(synth.Spec{Size: 1 << 20, Shards: 1})
	files[sampleFile] = synth.Bytes([]byte("notes"))
	hub.Commit(sampleRepo, "main", files)
	dir, err := os.MkdirTemp("", "stoke-") // Short enough for a socket.
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	t.Setenv("HF_HOME", dir)
	t.Setenv("HF_TOKEN", hubstub.Token)

	path := dir + "/sock"
	daemon := startStoke(t, "serve", "--source", "hf://", "--hf-endpoint", hub.URL, "--no-mount",
		"--cache-dir", dir+"/cache", "--socket", path, "--listen", "127.0.0.1:0")
	await(t, daemon, func() bool { return strings.Contains(daemon.Log(), "msg=serving") })
	status, err := client.NewNode(path).Status(t.Context())
	must(t, err)
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	}
	socket = server{"http://stoke", &http.Client{Transport: &http.Transport{DialContext: dial}}}
	return socket, server{status.Peers.URL, http.DefaultClient}
}

func startHintService(t *testing.T) (hints, webhook server) {
	lender := httptest.NewTLSServer(nil) // It lends its certificate, and a client that trusts it.
	lender.Close()
	pair, dir := lender.TLS.Certificates[0], t.TempDir()
	key, err := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	must(t, err)
	must(t, os.WriteFile(dir+"/key", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	must(t, os.WriteFile(dir+"/cert", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Certificate[0]}), 0o600))

	service := startStoke(t, "hints", "--listen", "127.0.0.1:0",
		"--webhook-listen", "127.0.0.1:0", "--webhook-cert", dir+"/cert", "--webhook-key", dir+"/key")
	loggedURL := func(scheme string) (url string) {
		pattern := regexp.MustCompile(scheme + `://127\.0\.0\.1:\d+`)
		await(t, service, func() bool { return pattern.MatchString(service.Log()) })
		return pattern.FindString(service.Log())
	}
	return server{loggedURL("http"), http.DefaultClient}, server{loggedURL("https"), lender.Client()}
}

func startStoke(t *testing.T, args ...string) *child.Process {
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env = child.Environ(runAsStoke + "=1")
	process, err := child.Start(cmd)
	must(t, err)
	t.Cleanup(process.Kill)
	return process
}

func await(t *testing.T, process *child.Process, ready func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	must(t, process.Ready(ctx, ready))
}

// ask sends a POST with a body that is not JSON, so that it changes nothing.
func (s server) ask(t *testing.T, method, path string) (status int, body []byte) {
	t.Helper()
	var sent io.Reader
	if method == http.MethodPost {
		sent = strings.NewReader("!")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, s.url+path, sent)
	must(t, err)
	resp, err := s.client.Do(req)
	must(t, err)
	defer resp.Body.Close()
	body, err = io.ReadAll(resp.Body)
	must(t, err)
	return resp.StatusCode, body
}
