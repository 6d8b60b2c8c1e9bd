package httpjson

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/api"
)

func TestAStreamIsTheTextOfTheWholeValue(t *testing.T) {
	for _, rows := range [][]api.File{{}, {{Path: "a"}}, {{Path: "<\n\"", Bytes: 1}, {Path: "b"}}} {
		var got, want strings.Builder
		model := api.Model{Model: "m}"}
		head := struct {
			api.Model
			Dir string `json:"dir"`
		}{model, "d"}
		err := Object(head, Field{"files", List(slices.Values(rows))}).Encode(&got)
		_ = json.NewEncoder(&want).Encode(api.Files{Model: model, Dir: "d", Files: rows})
		if err != nil || got.String() != want.String() {
			t.Errorf("got %s, %v; want %s", &got, err, &want)
		}
	}
	var got strings.Builder
	one := List(slices.Values([]int{1}))
	if err := Object(struct{}{}, Field{"a", one}, Field{"b", one}).Encode(&got); err != nil || got.String() != `{"a":[1],"b":[1]}`+"\n" {
		t.Errorf("got %s, %v", &got, err)
	}
}

func TestAListStopsAtTheFirstWriteThatFails(t *testing.T) {
	gone, out := io.Pipe()
	gone.Close()
	taken := 0
	err := List(func(yield func(api.Model) bool) {
		for taken < 10_000 && yield(api.Model{}) {
			taken++
		}
	}).Encode(out)
	if err == nil || taken > 100 {
		t.Errorf("it took %d rows, and gave %v", taken, err)
	}
}

// pipes is a listener that needs no network.
type pipes chan net.Conn

func (p pipes) Addr() net.Addr { return &net.UnixAddr{} }
func (p pipes) Close() error   { close(p); return nil }

func (p pipes) Accept() (net.Conn, error) {
	if c, open := <-p; open {
		return c, nil
	}
	return nil, net.ErrClosed
}

func (p pipes) dial() net.Conn {
	near, far := net.Pipe()
	p <- far
	return near
}

func get(c net.Conn, path string) error {
	if _, err := fmt.Fprintf(c, "GET %s HTTP/1.1\r\nHost: x\r\n\r\n", path); err != nil {
		return err
	}
	resp, err := http.ReadResponse(bufio.NewReader(c), nil)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

func TestABodyThatNeverComesHoldsNoHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := make(pipes)
		answered := make(chan struct{})
		stop := Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			defer close(answered)
			Reply(w, strings.Repeat("x", 1<<20), nil) // net/http reads the body before it sends this.
		}), 3, slog.New(slog.DiscardHandler))
		defer func() { _ = stop() }()

		fmt.Fprint(listener.dial(), "GET / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\n")
		select {
		case <-answered:
		case <-time.After(3 * transferLimit):
			t.Error("the handler still waits")
		}
	})
}

func TestANewConnectionTakesThePlaceOfTheOldestSpareOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := make(pipes)
		stop := Serve(listener, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/long" {
				Protect(r)
				time.Sleep(time.Minute)
			}
		}), 3, slog.New(slog.DiscardHandler))
		defer func() { _ = stop() }()

		long := make(chan error)
		go func() { long <- get(listener.dial(), "/long") }()
		synctest.Wait()
		oldest, second, third := listener.dial(), listener.dial(), listener.dial()
		began := time.Now()
		if err := get(listener.dial(), "/"); err != nil || time.Since(began) < grace {
			t.Errorf("the newest got %v after %v", err, time.Since(began))
		}
		if get(oldest, "/") == nil {
			t.Error("the oldest is still open")
		}
		for _, err := range []error{get(second, "/"), get(third, "/"), <-long} {
			if err != nil {
				t.Errorf("another was closed: %v", err)
			}
		}
	})
}

// A client may send its next request the moment that it has an answer, and not all clients retry.
func TestAConnectionInUseOutlastsThoseThatAreIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := make(pipes)
		stop := Serve(listener, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			Protect(r)
			time.Sleep(time.Minute)
		}), 3, slog.New(slog.DiscardHandler))
		defer func() { _ = stop() }()

		var clients sync.WaitGroup
		defer clients.Wait()
		for range 3 { // These stay open after their one request.
			idle := listener.dial()
			clients.Go(func() { _ = get(idle, "/") })
			synctest.Wait()
		}
		time.Sleep(2 * grace)
		busy := listener.dial()
		for i := range 2 {
			if err := get(busy, "/"); err != nil {
				t.Errorf("request %d got %v", i, err)
			}
		}
	})
}

func TestACrowdThatIsAnsweredAtOnceCanAskAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := make(pipes)
		stop := Serve(listener, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/long" {
				Protect(r)
				time.Sleep(time.Minute)
			}
		}), 3, slog.New(slog.DiscardHandler))
		defer func() { _ = stop() }()

		crowd := make([]net.Conn, 8)
		var clients sync.WaitGroup
		for i := range crowd {
			crowd[i] = listener.dial()
			clients.Go(func() { _ = get(crowd[i], "/long") })
			synctest.Wait()
		}
		clients.Wait()
		synctest.Wait()
		answering := func(conns []net.Conn) (count int) {
			for _, c := range conns {
				if get(c, "/") == nil {
					count++
				}
				synctest.Wait()
			}
			return count
		}
		if got := answering(crowd[:2]); got != 2 {
			t.Errorf("at once, %d of 2 are answered", got)
		}
		if got := answering(crowd[:2]); got != 0 {
			t.Errorf("%d are still open after one more answer", got)
		}
		time.Sleep(2 * grace)
		if got := answering(crowd[2:]); got != 3 {
			t.Errorf("after their grace, %d are open", got)
		}
	})
}
