package hf

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/hubstub"
)

func TestA503IsAnOutageAndOnlyASpentLimitIsItsDelay(t *testing.T) {
	for _, c := range []struct {
		header, value string
		want          time.Duration
	}{
		{"RateLimit", `"resolvers";r=2999;t=280`, 0},
		{"RateLimit", `"resolvers";r=0;t=280`, 280 * time.Second},
		{"Retry-After", "7", 7 * time.Second},
	} {
		endpoint := origintest.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(c.header, c.value)
			w.WriteHeader(http.StatusServiceUnavailable)
		}))
		err := readAll(t.Context(), newSource(t, endpoint, ""), slowFile)
		e, ok := errors.AsType[*origin.Error](err)
		if !ok || !e.Outage || e.After != c.want {
			t.Errorf("%s: %s gave %#v", c.header, c.value, err)
		}
	}
}

func TestALinkWhosePathLooksLikeAHubsGetsNoHEAD(t *testing.T) {
	files := origintest.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader("data"))
	}))
	for header, value := range map[string]string{"X-Linked-Etag": strings.Repeat("b", 64), "X-Linked-Size": "4"} {
		mirror := origintest.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set(header, value)
			http.Redirect(w, r, files+"/bucket"+r.URL.Path, http.StatusFound)
		}))
		err := readAll(t.Context(), newSource(t, mirror, ""), slowFile)
		if err != nil {
			t.Errorf("with %s: %v", header, err)
		}
	}
}

func TestARedirectToAHubWithoutTLSIsRefused(t *testing.T) {
	origintest.Trust(t)
	plain := oneLargeFile(t)
	mirror := origintest.ServeTLS(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, plain.URL+r.RequestURI, http.StatusPermanentRedirect)
	}))
	s := newSource(t, mirror, hubstub.Token)
	_, listErr := listOne(t, s)
	for _, err := range []error{listErr, readAll(t.Context(), s, slowFile)} {
		if !origin.IsPermanent(err) || !strings.Contains(err.Error(), plain.URL+", which is not encrypted") {
			t.Errorf("got %v", err)
		}
	}
	if calls, _ := plain.Traffic(); len(calls) > 0 {
		t.Errorf("it was followed: %q", calls)
	}
}
