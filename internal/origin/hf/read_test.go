package hf

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/synth"
)

// A slowHub serves one file with no network. It answers each HEAD after the delay that it gives.
type slowHub func() time.Duration

var slowFile = origin.Object{Key: "org/m/w", Version: "tag:@" + strings.Repeat("a", 40), Size: 4}

func (delay slowHub) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Method == http.MethodHead {
		select {
		case <-time.After(delay()):
		case <-r.Context().Done():
			return nil, r.Context().Err()
		}
	}
	w := httptest.NewRecorder()
	http.ServeContent(w, r, "", time.Time{}, strings.NewReader("data"))
	resp := w.Result()
	resp.Request = r
	return resp, nil
}

func newSource(t *testing.T, endpoint, token string) *Source {
	t.Helper()
	onlyEnv(t, "HF_HOME="+t.TempDir()+" HF_TOKEN="+token)
	s, err := New(endpoint, "", time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func readAll(ctx context.Context, s *Source, obj origin.Object) error {
	body, err := s.Read(ctx, obj, 0, obj.Size)
	if err != nil {
		return err
	}
	defer body.Close()
	_, err = io.Copy(io.Discard, body)
	return err
}

func TestASlowResolveGetsAllOfThePatience(t *testing.T) {
	s := newSource(t, "http://127.0.0.1", "")
	s.hub.Transport = slowHub(func() time.Duration { return 55 * time.Second })
	synctest.Test(t, func(t *testing.T) {
		if err := readAll(t.Context(), s, slowFile); err != nil {
			t.Error(err)
		}
	})
}

func TestALaterReadRacesAResolveThatHangs(t *testing.T) {
	var heads atomic.Int32
	s := newSource(t, "http://127.0.0.1", "")
	s.hub.Transport = slowHub(func() time.Duration {
		if heads.Add(1) == 1 {
			return time.Hour
		}
		return 0
	})
	synctest.Test(t, func(t *testing.T) {
		first := make(chan error)
		go func() { first <- readAll(t.Context(), s, slowFile) }()
		time.Sleep(10 * time.Second)
		if err := errors.Join(readAll(t.Context(), s, slowFile), <-first); err != nil {
			t.Error(err)
		}
		time.Sleep(time.Minute) // For the resolve that hangs to end.
	})
}

func listOne(t *testing.T, s *Source) (origin.Object, error) {
	for e, err := range s.List(t.Context(), "org/m") {
		return origin.Object{Key: "org/m/" + e.Name, Version: e.Version, Size: e.Size}, err
	}
	return origin.Object{}, errors.New("the repo is empty")
}

func oneLargeFile(t *testing.T) *hubstub.Hub {
	hub := hubstub.Start(t)
	hub.Commit("org/m", "main", synth.Model{"w": synth.Noise(1<<20, 1)})
	return hub
}

func TestAFileIsResolvedOnceByHEADWithNoRange(t *testing.T) {
	hub := oneLargeFile(t)
	s := newSource(t, hub.URL, "")
	obj, err := listOne(t, s)
	if err != nil {
		t.Fatal(err)
	}
	hub.Traffic()
	for off := range int64(3) { // A link that was resolved with a range would refuse the others.
		body, err := s.Read(t.Context(), obj, off, 10)
		if err != nil {
			t.Fatal(err)
		}
		body.Close()
	}
	if calls, _ := hub.Traffic(); len(calls) != 1 || !strings.HasPrefix(calls[0], "HEAD ") {
		t.Errorf("the calls were %q", calls)
	}
}

func TestAFileThatWasListedWithoutItsHashIsStillChecked(t *testing.T) {
	hub := oneLargeFile(t)
	hub.Set(hubstub.Settings{Gated: map[string]bool{"org/m": true}})
	s := newSource(t, hub.URL, "")
	starred, err := listOne(t, s)
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("HF_TOKEN", hubstub.Token)
	got, err := s.Checksum(t.Context(), starred)
	if err != nil || got == nil {
		t.Fatalf("got %v, %v", got, err)
	}
	hash := got.New(starred.Size)
	_, _ = io.Copy(hash, synth.Noise(1<<20, 1).Reader())
	if !got.Matches(hash) {
		t.Errorf("got %v", got)
	}
}

func TestARateLimitedListingStatesItsDelay(t *testing.T) {
	hub := oneLargeFile(t)
	hub.Limit(hubstub.API, 1, time.Hour)
	s := newSource(t, hub.URL, "")
	for range 2 {
		_, err := listOne(t, s)
		limit, ok := errors.AsType[*origin.Error](err)
		if !ok || !limit.Busy || limit.After < 50*time.Minute {
			t.Errorf("got %#v", err)
		}
	}
	if calls, _ := hub.Traffic(); len(calls) != 2 {
		t.Errorf("the delay was not honoured: %q", calls)
	}
}

func TestARefusalGivesTheHubsOwnCause(t *testing.T) {
	hub := oneLargeFile(t)
	_, err := listOne(t, newSource(t, hub.URL, hubstub.RevokedToken))
	if err == nil || !strings.Contains(err.Error(), "does not accept the token") {
		t.Errorf("a revoked token gave %v", err)
	}
	const cause = "Your request to access this model is awaiting a review"
	for _, code := range []string{"", origin.GatedRepo} {
		hub.Set(hubstub.Settings{Hub: func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			w.Header().Set("X-Error-Code", code)
			w.Header().Set("X-Error-Message", cause+": "+r.Header.Get("Authorization"))
			w.WriteHeader(http.StatusForbidden)
			return true
		}})
		_, err := listOne(t, newSource(t, hub.URL, hubstub.Token))
		if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), hubstub.Token) {
			t.Errorf("got %v", err)
		}
	}
}
