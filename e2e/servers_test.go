package e2e

// Servers as they really behave: TLS, proxies, rate limits and roles.

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// trusting makes a node accept the certificate of the tests' servers.
func (n *node) trusting() *node {
	certFile, _ := origintest.Certificate(n.t)
	n.env = append(n.env, "SSL_CERT_FILE="+certFile)
	return n
}

// withRole makes a node get its keys by web identity, from a token service at url.
func (n *node) withRole(url string) *node {
	n.env = append(n.env, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_ENDPOINT_URL_STS="+url,
		"AWS_ROLE_ARN=arn:aws:iam::111122223333:role/reader", "AWS_WEB_IDENTITY_TOKEN_FILE="+tokenFile(n.t, "MADEUPIDENTITY"))
	return n
}

// A tokenService gives new keys at each call, as a role does.
type tokenService struct{ calls atomic.Int32 }

func (s *tokenService) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	fmt.Fprintf(w, `<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
		<AccessKeyId>MADEUPKEY%d</AccessKeyId><SecretAccessKey>MADEUPSECRET</SecretAccessKey><SessionToken>MADEUPSESSION</SessionToken>
		<Expiration>%s</Expiration></Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`,
		s.calls.Add(1), time.Now().Add(time.Hour).UTC().Format(time.RFC3339))
}

func TestServersThatOfferHTTP2(t *testing.T) {
	t.Parallel()
	files := twoShards(4*MiB, 0)
	t.Run("s3, and its token service", func(t *testing.T) {
		origin := newOrigin(t)
		origin.PutModel("m", files)
		n := newNode(t, origintest.ServeTLS(t, origin)).withRole(origintest.ServeTLS(t, &tokenService{}))
		n.trusting().start().mustReadModel("m", files)
	})
	t.Run("hf", func(t *testing.T) {
		hub := hubstub.StartTLS(t)
		hub.Commit("org/m", "main", files)
		hubNode(t, hub).trusting().start().mustReadModel("org/m", files)
	})
	t.Run("an unknown authority", func(t *testing.T) {
		hubNode(t, hubstub.StartTLS(t)).start().fails(1, []string{"pull", "org/m"}, "certificate", "SSL_CERT_FILE")
	})
}

func TestTheHubsRateLimitsAreSeparate(t *testing.T) {
	t.Parallel()
	hub := hubstub.Start(t)
	files := synth.Model{"a.bin": synth.Noise(24*MiB, 1), "b.bin": synth.Noise(MiB, 2), "config.json": text("{}")}
	for _, repo := range []string{"org/listed", "org/other"} {
		hub.Commit(repo, "main", files)
	}
	t.Run("the API's stops no download", func(t *testing.T) {
		n := hubNode(t, hub, "--read-timeout", "10s").start()
		n.names("org/listed")
		hub.Limit(hubstub.API, 0, time.Hour)
		defer hub.Limit(hubstub.API, 0, 0)
		if _, err := os.Stat(n.path("org/other")); !errors.Is(err, syscall.EIO) {
			t.Errorf("a listing gave %v", err)
		}
		n.mustReadModel("org/listed", files)
	})
	t.Run("that of files stops no listing, and no file that has its link", func(t *testing.T) {
		n := hubNode(t, hub, "--read-timeout", "3s", "--prefetch", "off").start()
		linked := n.open("org/listed/a.bin")
		check(t, compare(linked, files["a.bin"], 0, 1))
		hub.Limit(hubstub.Resolvers, 0, time.Hour)
		if err := compareFile(n.path("org/listed/b.bin"), files["b.bin"]); !errors.Is(err, syscall.EIO) {
			t.Errorf("a file with no link gave %v", err)
		}
		check(t, compare(linked, files["a.bin"], 0, 24*MiB))
		if got := n.names("org/other"); got != "a.bin,b.bin,config.json" {
			t.Errorf("listed %s", got)
		}
	})
}

func TestAPullWaitsOutAStatedDelay(t *testing.T) {
	t.Parallel()
	plain := synth.Model{"w.bin": synth.Noise(4*MiB, 1)}
	for name, c := range map[string]struct {
		bucket, timeout string
		files           synth.Model
	}{
		"for a file":                        {hubstub.Resolvers, "3s", plain},
		"for an index":                      {hubstub.Resolvers, "3s", twoShards(4*MiB, 0)},
		"for a listing":                     {hubstub.API, "3s", plain},
		"for a listing, within the timeout": {hubstub.API, "1m", plain},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hub := hubstub.Start(t)
			hub.Commit("org/m", "main", c.files)
			n := hubNode(t, hub, "--read-timeout", c.timeout).start()
			hub.Limit(c.bucket, 0, 7*time.Second)
			if _, said, code := n.try("pull", "org/m"); code != 0 || !strings.Contains(said, "rate limit; waiting until") {
				t.Errorf("the pull exited with %d, and said %q", code, said)
			}
			if calls, _ := hub.Traffic(); len(calls) > 4+3*len(c.files) {
				t.Errorf("the delay was not honoured: %q", calls)
			}
			n.mustReadModel("org/m", c.files)
		})
	}
}

func TestAGatedRepoThatWasListedWithoutAccess(t *testing.T) {
	t.Parallel()
	file := synth.Noise(8*MiB, 1)
	gainAccess := func(t *testing.T) (*hubstub.Hub, *node) {
		hub := hubstub.Start(t)
		hub.Commit("org/m", "main", synth.Model{"w.bin": file})
		hub.Set(hubstub.Settings{Xet: true, Gated: map[string]bool{"org/m": true}})
		n := hubNode(t, hub).start()
		if got := n.names("org/m"); got != "w.bin" {
			t.Fatalf("listed %s", got)
		}
		shell(t, `mkdir "$1"; echo "$2" >"$1/token"`, n.cache+".home", hubstub.Token)
		return hub, n
	}
	t.Run("is checked", func(t *testing.T) {
		hub, n := gainAccess(t)
		hub.Set(hubstub.Settings{Files: flipping})
		n.fails(1, []string{"pull", "org/m"}, "checksum")
	})
	t.Run("is fetched once", func(t *testing.T) {
		hub, n := gainAccess(t)
		n.run("pull", "org/m")
		n.stop()
		hub.Traffic()
		n.start().run("pull", "org/m")
		n.mustRead("org/m/w.bin", file)
		if _, fetches := hub.Traffic(); len(fetches) > 0 {
			t.Errorf("%d ranges were fetched again", len(fetches))
		}
	})
}

func redirectTo(base string, status int) s3stub.Fault {
	return func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		http.Redirect(w, r, base+r.RequestURI, status)
		return true
	}
}

func TestAMirrorThatPointsToAnotherHost(t *testing.T) {
	t.Parallel()
	mirror, hub, files := hubstub.Start(t), hubstub.Start(t), twoShards(24*MiB, 0)
	hub.Commit("org/m", "main", files)
	hub.Commit("org/private", "main", files)
	mirror.Set(hubstub.Settings{Hub: redirectTo(hub.URL, http.StatusPermanentRedirect)})
	watch := func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if r.Header.Get("Authorization") != "" {
			t.Errorf("%s had the token", r.URL)
		}
		return false
	}
	hub.Set(hubstub.Settings{PageSize: 2, Private: map[string]bool{"org/private": true}, Hub: watch, Files: watch})
	n := hubNode(t, mirror)
	n.env = append(n.env, "HF_TOKEN="+hubstub.Token)
	n.start().mustReadModel("org/m", files)
	if calls, _ := hub.Traffic(); countOf(calls, shard1) != 1 {
		t.Errorf("a file was not resolved once: %q", calls)
	}
	n.fails(1, []string{"pull", "org/private"}, hub.URL, "token", "--hf-endpoint")
}

func TestAnS3ServerThatPointsToAnotherHost(t *testing.T) {
	t.Parallel()
	front, back := newOrigin(t), newOrigin(t)
	back.SetFault(refuseAll(403, "AccessDenied"))
	for _, status := range []int{http.StatusMovedPermanently, http.StatusFound, http.StatusPermanentRedirect} {
		front.SetFault(redirectTo(back.URL, status))
		newNode(t, front.URL).fails(1, []string{"serve"}, back.URL, "--s3-endpoint")
	}
}

func TestAServerThatRefusesACorrectIfMatch(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(24*MiB, 1)
	origin.Put("m/w", file)
	origin.Put("other/w", file)
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		return r.Header.Get("If-Match") != "" && refuseAll(412, "PreconditionFailed")(w, r, nil)
	})
	n := serve(t, origin, "--prefetch", "off")
	n.mustRead("m/w", file)
	f := n.open("other/w")
	origin.Put("other/w", synth.Noise(24*MiB, 2))
	if err := compare(f, file, 20*MiB, 1); !errors.Is(err, syscall.EIO) {
		t.Errorf("a replaced object gave %v", err)
	}
}

// A countingWriter counts the bytes of the bodies that a server is asked to send.
type countingWriter struct {
	http.ResponseWriter
	sent *atomic.Int64
}

func (w countingWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p)
	w.sent.Add(int64(n))
	return n, err
}

func TestAProxyThatIgnoresRange(t *testing.T) {
	t.Parallel()
	small, large := synth.Noise(48*MiB, 1), synth.Noise(96*MiB, 2)
	for name, start := range map[string]func(*testing.T, s3stub.Fault) *node{
		"s3": func(t *testing.T, proxy s3stub.Fault) *node {
			origin := newOrigin(t)
			origin.Put("org/small/w.bin", small)
			origin.Put("org/large/w.bin", large)
			origin.SetFault(proxy)
			return serve(t, origin, "--read-timeout", "1h") // So only a refusal at once passes.
		},
		"hf": func(t *testing.T, proxy s3stub.Fault) *node {
			hub := hubstub.Start(t)
			hub.Commit("org/small", "main", synth.Model{"w.bin": small})
			hub.Commit("org/large", "main", synth.Model{"w.bin": large})
			hub.Set(hubstub.Settings{Files: proxy})
			return hubNode(t, hub, "--read-timeout", "1h").start()
		},
	} {
		t.Run(name, func(t *testing.T) {
			var sent atomic.Int64
			n := start(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
				r.Header.Del("Range")
				next.ServeHTTP(countingWriter{w, &sent}, r)
				return true
			})
			n.mustRead("org/small/w.bin", small)
			if sent.Load() > 3*small.Size { // A request that is given up still fills the socket's buffer.
				t.Errorf("%d MiB took %d MiB of traffic", small.Size/MiB, sent.Load()/MiB)
			}
			before := n.status().Origin.Bytes
			n.fails(1, []string{"pull", "org/large"}, "ignores Range", "proxy")
			if got := n.status().Origin.Bytes - before; got > 0 {
				t.Errorf("the refusal came after %d MiB", got/MiB)
			}
		})
	}
}

func TestADenialIsFinalThoughARoleGivesNewKeys(t *testing.T) {
	t.Parallel()
	origin, tokens := newOrigin(t), &tokenService{}
	origin.Put("m/w", text("w"))
	n := newNode(t, origin.URL, "--read-timeout", "1h").withRole(origintest.Serve(t, tokens)).start() // So only a failure at once passes.
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		return !isList(r) && refuseAll(403, "AccessDenied")(w, r, nil)
	})
	n.fails(1, []string{"pull", "m"}, "access denied", "s3:GetObject")
	if got := tokens.calls.Load(); got != 2 {
		t.Errorf("the role was assumed %d times", got)
	}
}

func TestAChmodOnAShareCountsAsAChange(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]string{"chmod": `chmod 600 "$1"`, "a hard link": `ln "$1" "$2"`} {
		t.Run(name, func(t *testing.T) {
			share, file := scratch(t), counted(24*MiB, "w")
			check(t, os.Mkdir(share+"/m", 0o755))
			check(t, os.WriteFile(share+"/m/w", file.Head, 0o644))
			n := newNode(t, "", "--source", "file://"+share, "--prefetch", "off").start()
			f := n.open("m/w")
			check(t, compare(f, file, 0, 1))
			shell(t, change, share+"/m/w", share+"/link")
			if err := compare(f, file, 20*MiB, 1); !errors.Is(err, syscall.EIO) {
				t.Errorf("the open file gave %v", err)
			}
			n.mustRead("m/w", file)
			if !strings.Contains(n.process.Log(), "chmod") {
				t.Error("the log does not say why")
			}
		})
	}
}

// refusingFor answers with the status, and states the delay unless that is empty.
func refusingFor(status int, delay string) s3stub.Fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) bool {
		if delay != "" {
			w.Header().Set("Retry-After", delay)
		}
		w.WriteHeader(status)
		return true
	}
}

func TestAPullDoesNotWaitOutAnOutage(t *testing.T) {
	t.Parallel()
	down := refusingFor(http.StatusServiceUnavailable, "1")
	plain := synth.Model{"w.bin": synth.Noise(MiB, 1)}
	for name, c := range map[string]struct {
		settings hubstub.Settings
		files    synth.Model
	}{
		"of a listing": {hubstub.Settings{Hub: down}, plain},
		"of a file":    {hubstub.Settings{Files: down}, plain},
		"of a header":  {hubstub.Settings{Files: down}, twoShards(4*MiB, 0)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hub := hubstub.Start(t)
			hub.Commit("org/m", "main", c.files)
			hub.Set(c.settings)
			_, said, code := hubNode(t, hub, "--read-timeout", "2s").start().try("pull", "org/m")
			if code != 1 || !strings.Contains(said, "HTTP 503") || strings.Contains(said, "rate limit") {
				t.Errorf("the pull exited with %d, and said %.500q", code, said)
			}
		})
	}
}
