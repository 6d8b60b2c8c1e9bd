package e2e

// A daemon that the kernel holds to 256 MiB, and a client that writes its requests byte for byte.

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"stoke.dev/stoke/internal/sim/s3stub"
)

const daemonMemory = 256 * MiB

// Each of these is the token of an operator of the tenant that owns org.
var orgTokens = []string{"org-first", "org-second"}

// A cappedNode serves its socket, and TLS on loopback.
type cappedNode struct {
	*node
	origin  *s3stub.Server
	address string
	tls     *tls.Config

	// opening has a value for each request whose head is on its way. If a starved test
	// took seconds over one, the daemon would give its place to another.
	opening chan struct{}
}

// startCapped leaves the cap off a build with the race detector, which multiplies memory.
func startCapped(t *testing.T, origin *s3stub.Server) *cappedNode {
	example := httptest.NewTLSServer(nil) // For its certificate, and the settings that trust it.
	example.Close()
	key, err := x509.MarshalPKCS8PrivateKey(example.TLS.Certificates[0].PrivateKey)
	check(t, err)
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: example.Certificate().Raw})
	pair := writeFile(t, string(certificate)+string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	tenants := fmt.Sprintf("org: {prefixes: org, operators: {token-files: [%s, %s]}}", tokenFile(t, orgTokens[0]), tokenFile(t, orgTokens[1]))

	n := newNode(t, origin.URL, "--no-mount", "--token-file", tokenFile(t, token), "--tenants", writeFile(t, tenants),
		"--tls-cert", pair, "--tls-key", pair, "--metadata-ttl", "1h", "--read-timeout", "1h")
	c := &cappedNode{node: n, origin: origin, address: strings.TrimPrefix(n.listen(), "http://")}
	c.opening = make(chan struct{}, 32)
	c.tls = example.Client().Transport.(*http.Transport).TLSClientConfig
	if raceBuild {
		n.start()
		return c
	}
	cgroup := cappedCgroup(t, daemonMemory)
	n.binary = scratch(t) + "/capped"
	check(t, os.WriteFile(n.binary, fmt.Appendf(nil, "#!/bin/sh -e\necho $$ >%s/cgroup.procs\nexec %s \"$@\"\n", cgroup, stoke), 0o700))
	n.start()
	n.binary = ""
	t.Cleanup(func() {
		defer n.stop() // Before its cgroup is removed. It fails the test if the daemon was killed.
		c.checkPeak(t)
	})
	return c
}

// checkPeak also counts the pages that the cgroup is not charged for, such as the program's own.
func (c *cappedNode) checkPeak(t *testing.T) {
	t.Helper()
	select {
	case <-c.process.Done():
		t.Fatal("the daemon was killed")
	default:
	}
	peak := peakMemory(t, c.process.PID())
	t.Logf("the daemon's peak so far is %d MiB", peak/MiB)
	if peak > daemonMemory && !raceBuild {
		t.Fail()
	}
}

// A rawRequest is sent as it is written.
type rawRequest struct {
	line   string // A method and a target.
	token  string
	header string // More fields, each with its line's end.
	body   string
	unsent int // Bytes of the body that are promised, and never come.
	tcp    bool
}

func (r rawRequest) head() string {
	return fmt.Sprintf("%s HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n%s\r\n",
		r.line, r.token, len(r.body)+r.unsent, r.header)
}

// A rawAnswer has the status 0 if none came. Its connection is open until the test ends, and so is a lease.
type rawAnswer struct {
	status int
	text   string
	conn   net.Conn
}

func (a rawAnswer) says(status int, words string) bool {
	return a.status == status && strings.Contains(a.text, words)
}

func (a rawAnswer) String() string { return fmt.Sprintf("%d %.300s", a.status, a.text) }

// dial gives a connection that ends with the test, or nil.
func (c *cappedNode) dial(t *testing.T, tcp bool) net.Conn {
	var conn net.Conn
	var err error
	if tcp {
		conn, err = tls.DialWithDialer(&net.Dialer{Timeout: time.Minute}, "tcp", c.address, c.tls)
	} else {
		conn, err = net.Dial("unix", c.socket)
	}
	if err != nil {
		return nil
	}
	t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(3 * time.Minute)) // It ends a hang.
	return conn
}

// begin sends a request, and gives its answer's head without taking the body.
func (c *cappedNode) begin(t *testing.T, r rawRequest) (rawAnswer, io.Reader) {
	c.opening <- struct{}{}
	conn := c.dial(t, r.tcp)
	if conn != nil {
		_, _ = io.WriteString(conn, r.head()) // If it fails, the answer may still have come.
	}
	<-c.opening
	if conn == nil {
		return rawAnswer{text: "no connection"}, http.NoBody
	}
	go func() { // The answer may come first.
		for rest := r.body; rest != ""; {
			n, err := io.WriteString(conn, rest[:min(len(rest), 64<<10)])
			if err != nil {
				return
			}
			rest = rest[n:]
		}
	}()
	method, _, _ := strings.Cut(r.line, " ")
	resp, err := http.ReadResponse(bufio.NewReader(conn), &http.Request{Method: method})
	if err != nil {
		return rawAnswer{text: err.Error(), conn: conn}, http.NoBody
	}
	return rawAnswer{resp.StatusCode, resp.Header.Get("X-Error-Message"), conn}, resp.Body
}

// stall is begin for a client that never takes a successful answer.
func (c *cappedNode) stall(t *testing.T, r rawRequest) rawAnswer {
	answer, body := c.begin(t, r)
	if answer.status >= http.StatusBadRequest {
		text, _ := io.ReadAll(body)
		answer.text += string(text)
		answer.conn.Close()
	}
	return answer
}

// send takes all of the answer, keeps its start, and closes the connection.
func (c *cappedNode) send(t *testing.T, r rawRequest) rawAnswer {
	answer, body := c.begin(t, r)
	text, _ := io.ReadAll(io.LimitReader(body, 4096))
	answer.text += string(text)
	if _, err := io.Copy(io.Discard, body); err != nil {
		answer = rawAnswer{text: "the answer broke off: " + err.Error(), conn: answer.conn}
	}
	if answer.conn != nil {
		answer.conn.Close()
	}
	return answer
}

func (c *cappedNode) expect(t *testing.T, r rawRequest, status int, words string) {
	t.Helper()
	if got := c.send(t, r); !got.says(status, words) {
		t.Errorf("%.80s with %.80s (%d bytes) gave %v; want %d %q", r.line, r.body, len(r.body), got, status, words)
	}
}

// together makes n calls at once. Each must succeed, or get a 429 with one of the limits.
// It gives the number that succeeded.
func together(t *testing.T, n int, call func(i int) rawAnswer, limits ...string) (succeeded int) {
	t.Helper()
	answers := make([]rawAnswer, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { answers[i] = call(i) })
	}
	calls.Wait()
	var wrong []rawAnswer
	for _, a := range answers {
		named := false
		for _, limit := range limits {
			named = named || a.says(http.StatusTooManyRequests, limit)
		}
		if a.status == http.StatusOK {
			succeeded++
		} else if !named {
			wrong = append(wrong, a)
		}
	}
	if len(wrong) > 0 || succeeded == 0 {
		t.Errorf("of %d calls, %d succeeded and %d went wrong, such as %v", n, succeeded, len(wrong), wrong[:min(1, len(wrong))])
	}
	return succeeded
}
