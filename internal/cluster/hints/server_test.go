package hints

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"
)

// serve starts a server whose route /held is trusted, says so on entered, and
// answers when release is closed.
func serve(t *testing.T, maxConns, maxStrangers int, entered, release chan struct{}) (send func(text string) net.Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(http.ResponseWriter, *http.Request) {})
	mux.Handle("/held", trusted(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		entered <- struct{}{}
		<-release
	})))
	stop := (&Server{MaxConns: maxConns, MaxStrangers: maxStrangers, Log: slog.New(slog.DiscardHandler)}).Serve(listener, mux)
	t.Cleanup(func() { _ = stop() })
	return func(text string) net.Conn {
		conn, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		_, _ = io.WriteString(conn, text)
		return conn
	}
}

func answerOn(conn net.Conn) string {
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return "closed"
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, string(body))
}

func TestANewConnectionReplacesOnlyASpareOne(t *testing.T) {
	entered, release := make(chan struct{}), make(chan struct{})
	send := serve(t, 2, 2, entered, release)
	const held = "GET /held HTTP/1.1\r\nHost: h\r\n\r\n"
	first := send(held)
	<-entered
	silent := send("")
	second := send(held)
	<-entered
	got := []string{answerOn(silent), answerOn(send(held))}
	close(release)
	got = append(got, answerOn(first), answerOn(second))
	if fmt.Sprint(got) != "[closed closed 200 200]" {
		t.Errorf("got %v", got)
	}
}

func TestStrangersTakeOnlyEachOthersPlaces(t *testing.T) {
	entered, release := make(chan struct{}), make(chan struct{})
	send := serve(t, 100, 1, entered, release)
	node := send("GET /held HTTP/1.1\r\nHost: h\r\n\r\n")
	<-entered
	close(release)
	got := []string{answerOn(node)}

	const open = "GET / HTTP/1.1\r\nHost: h\r\n\r\n"
	silent := send("")
	got = append(got, answerOn(send(open)), answerOn(silent))
	_, _ = io.WriteString(node, open)
	got = append(got, answerOn(node))
	if fmt.Sprint(got) != "[200 200 closed 200]" {
		t.Errorf("got %v", got)
	}
}

func TestLargeHeadsTakeTurns(t *testing.T) {
	entered, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	send := serve(t, 1000, 1000, entered, release)
	long := strings.Repeat("x", 2000)
	for range 2 * largeHeads { // What a proxy adds is dropped, so these keep no turn.
		send("GET /held HTTP/1.1\r\nHost: h\r\nProxy: " + long + "\r\n\r\n")
		<-entered
	}
	for range largeHeads {
		send("GET /held?" + long + " HTTP/1.1\r\nHost: h\r\n\r\n")
		<-entered
	}
	got := answerOn(send("GET /?" + long[:smallHead-6]))
	if !strings.Contains(got, "429") || !strings.Contains(got, "64 large headers") {
		t.Errorf("one more large head: %s", got)
	}
	if got := answerOn(send("GET / HTTP/1.1\r\nHost: h\r\n\r\n")); got != "200" {
		t.Errorf("a small head: %s", got)
	}
}

func TestTLSBuffersShareOneBudget(t *testing.T) {
	s := &Server{MaxConns: 10_000, MaxStrangers: 10_000}
	connect := func() *conn {
		c := &conn{Conn: &tls.Conn{}, server: s}
		s.admit(c)
		return c
	}
	first := connect()
	if s.keepsBuffer(first, smallReport+1) || !s.keepsBuffer(first, smallReport) {
		t.Fatal("only a heartbeat should keep its connection")
	}
	for range maxBufferBytes/(2*smallReport) - 1 {
		s.keepsBuffer(connect(), smallReport)
	}
	late := connect()
	got := []bool{s.keepsBuffer(late, smallReport), s.keepsBuffer(late, freeBody), s.keepsBuffer(first, smallReport)}
	s.forget(first)
	got = append(got, s.keepsBuffer(late, smallReport))
	if fmt.Sprint(got) != "[false true true true]" {
		t.Errorf("got %v", got)
	}
}
