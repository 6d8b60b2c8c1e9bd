package gs

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func startServer(t *testing.T) *s3stub.Server {
	server, err := s3stub.Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	server.SetFault(origintest.AsGCS())
	return server
}

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func TestConformance(t *testing.T) {
	server := startServer(t)
	server.SetQuirks(s3stub.Quirks{PageSize: 2})
	server.Put("teammate/x", synth.Bytes(nil))
	origintest.Run(t, origintest.Subject{
		Source: New(s3stub.Bucket, "/team", Options{Endpoint: server.URL, Anonymous: true}),
		Put:    func(key string, data []byte) { server.Put("team/"+key, synth.Bytes(data)) },
		Delete: func(key string) { server.Delete("team/" + key) },
	})
}

func TestEachRefusalIsOneAttemptWithItsFix(t *testing.T) {
	for status, want := range map[int]origin.Error{
		200: {Cause: "check the source's endpoint", Final: true},
		302: {Cause: "check the source's URL and endpoint", Final: true},
		403: {Cause: "drop the source's anonymous", Final: true},
		404: {Cause: `no bucket "b"`, Final: true},
		429: {Cause: "throttling", Busy: true, After: 7 * time.Second},
		500: {Cause: "check its health"},
		503: {Cause: "unavailable", Busy: true, After: 7 * time.Second},
	} {
		var requests atomic.Int32
		endpoint := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			requests.Add(1)
			w.Header().Set("Retry-After", "7")
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(status)
			fmt.Fprint(w, "{}")
		})
		got, ok := errors.AsType[*origin.Error](origintest.FirstError(t, New("b", "", Options{Endpoint: endpoint, Anonymous: true})))
		if !ok || !strings.Contains(got.Cause, want.Cause) || got.Final != want.Final || got.Busy != want.Busy || got.After != want.After {
			t.Errorf("%d gave %#v", status, got)
		}
		if requests.Load() != 1 {
			t.Errorf("%d was asked for %d times", status, requests.Load())
		}
	}
}

func TestAReplyMustProveItsBytes(t *testing.T) {
	for name, headers := range map[string]string{
		"":                     "X-Goog-Generation=5,Content-Range=bytes 2-3/9",
		"changed":              "X-Goog-Generation=6,Content-Range=bytes 2-3/9",
		"no generation":        "Content-Range=bytes 2-3/9",
		"asked for 2 bytes":    "X-Goog-Generation=5,Content-Range=bytes 0-1/9",
		"no proxy compresses":  "X-Goog-Generation=5,Content-Range=bytes 2-3/9,Content-Encoding=gzip",
		"strips Content-Range": "X-Goog-Generation=5",
	} {
		endpoint := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			for header := range strings.SplitSeq(headers, ",") {
				key, value, _ := strings.Cut(header, "=")
				w.Header().Set(key, value)
			}
			fmt.Fprint(w, "ab")
		})
		source := New("b", "", Options{Endpoint: endpoint, Anonymous: true})
		body, err := source.Read(t.Context(), origin.Object{Key: "k", Version: "5", Size: 9}, 2, 2)
		if err == nil {
			body.Close()
		}
		if (err == nil) != (name == "") || !strings.Contains(fmt.Sprint(err), name) {
			t.Errorf("%s gave %v; want %q", headers, err, name)
		}
	}
}

func TestARefusedKeyNamesItsSettingAndANewOneIsTaken(t *testing.T) {
	tokens := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/revoked" {
			http.Error(w, fmt.Sprintf(`{"error": "invalid_grant", "error_description": %q}`, r.FormValue("assertion")), http.StatusBadRequest)
			return
		}
		fmt.Fprint(w, `{"access_token": "granted", "expires_in": 3600}`)
	})
	endpoint := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer granted" {
			w.WriteHeader(http.StatusUnauthorized)
		}
		fmt.Fprint(w, `{"kind": "storage#objects"}`)
	})
	file := t.TempDir() + "/key.json"
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", file)
	t.Setenv("GCE_METADATA_HOST", strings.TrimPrefix(tokens, "http://"))
	for setting, own := range map[string]string{"GOOGLE_APPLICATION_CREDENTIALS": "", "credentials-file": file} {
		origintest.WriteGoogleKey(t, file, tokens+"/revoked")
		source := New("b", "", Options{Endpoint: endpoint, CredentialsFile: own})
		err := origintest.FirstError(t, source)
		text := fmt.Sprint(err)
		explained := strings.Contains(text, "invalid_grant") && strings.Contains(text, setting)
		if !origin.IsPermanent(err) || !explained || strings.Contains(text, "eyJ") {
			t.Errorf("a revoked key gave %v", err)
		}
		origintest.WriteGoogleKey(t, file, tokens)
		time.Sleep(time.Second)
		if err := origintest.FirstError(t, source); err != nil {
			t.Errorf("the new key gave %v", err)
		}
	}
}
