package s3

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func listingError(ctx context.Context, s *Source) error {
	for _, err := range s.List(ctx, "") {
		return err
	}
	return nil
}

func redirectingTo(base string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, base+r.RequestURI, http.StatusTemporaryRedirect)
	}
}

func TestARedirectToAServerWithoutTLSIsRefused(t *testing.T) {
	plain := startServer(t)
	plain.SetFault(func(http.ResponseWriter, *http.Request, http.Handler) bool {
		t.Error("it was followed")
		return false
	})
	origintest.Trust(t)
	err := listingError(t.Context(), newSource(t, origintest.ServeTLS(t, redirectingTo(plain.URL))))
	if !origin.IsPermanent(err) || !strings.Contains(err.Error(), plain.URL+", which is not encrypted") {
		t.Errorf("got %v", err)
	}
}

func TestARedirectToAnotherPortIsFollowedWithoutTheKeys(t *testing.T) {
	back := startServer(t)
	setenv(t, "AWS_SESSION_TOKEN=MADEUPSESSION")
	var followed atomic.Bool
	back.SetFault(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		followed.Store(true)
		if r.Header.Get("Authorization")+r.Header.Get("X-Amz-Security-Token") != "" {
			t.Error("it had the keys")
		}
		return false
	})
	err := listingError(t.Context(), newSource(t, origintest.Serve(t, redirectingTo(back.URL))))
	if !followed.Load() {
		t.Errorf("it was not followed: %v", err)
	}
}

func TestRedirectsWithoutEndAreRefused(t *testing.T) {
	setenv(t, s3stub.Env...)
	var requests atomic.Int32
	endpoint := origintest.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) < 100 {
			redirectingTo("")(w, r)
		}
	}))
	err := listingError(t.Context(), newSource(t, endpoint))
	if !origin.IsPermanent(err) || requests.Load() == 100 {
		t.Errorf("after %d requests: %v", requests.Load(), err)
	}
}

func TestCredentialsThatStallInMidBodyAreAskedForAgain(t *testing.T) {
	server := startServer(t)
	server.Put("team/w", synth.Bytes(nil))
	var stalled atomic.Bool
	keys := origintest.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if stalled.Swap(true) {
			fmt.Fprint(w, `{"AccessKeyId": "stoketest", "SecretAccessKey": "stoketestsecret"}`)
			return
		}
		fmt.Fprint(w, "{")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))
	setenv(t, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_WEB_IDENTITY_TOKEN_FILE=",
		"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=", "AWS_CONTAINER_CREDENTIALS_FULL_URI="+keys)
	source, err := New(t.Context(), s3stub.Bucket, "team", Options{Endpoint: server.URL, Patience: time.Second})
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	for listingError(ctx, source) != nil {
		if ctx.Err() != nil {
			t.Fatal("the source is still waiting for the first reply")
		}
	}
}

func TestOnlyA429OrASlowDownIsARateLimit(t *testing.T) {
	server := startServer(t)
	for _, c := range []struct {
		status int
		code   string
		outage bool
	}{{503, "ServiceUnavailable", true}, {503, "SlowDown", false}, {429, "TooManyRequests", false}} {
		server.SetFault(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) bool {
			w.Header().Set("Retry-After", "7")
			s3stub.Refuse(w, c.status, c.code)
			return true
		})
		err := listingError(t.Context(), newSource(t, server.URL))
		e, ok := errors.AsType[*origin.Error](err)
		if !ok || e.Outage != c.outage || e.After != 7*time.Second {
			t.Errorf("%s gave %#v", c.code, err)
		}
	}
}
