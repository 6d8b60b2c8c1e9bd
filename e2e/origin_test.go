package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func isList(r *http.Request) bool { return r.URL.Query().Has("list-type") }

func TestCompatibleServers(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]s3stub.Fault{
		// The real test of this case puts such a proxy before SeaweedFS.
		"Accept-Encoding changed on the way": func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			signed := strings.Contains(r.Header.Get("Authorization"), "accept-encoding")
			if signed || r.Header.Get("Accept-Encoding") != "identity" {
				return refuseAll(403, "SignatureDoesNotMatch")(w, r, nil)
			}
			return false
		},
		"the whole object's CRC on a range": func(w http.ResponseWriter, _ *http.Request, _ http.Handler) bool {
			w.Header().Set("X-Amz-Checksum-Crc32", "AAAAAQ==")
			return false
		},
		"no checksum": nil,
		"Range ignored": func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			r.Header.Del("Range")
			return false
		},
	} {
		t.Run(name, func(t *testing.T) {
			origin, file := newOrigin(t), synth.Noise(20*MiB, 1)
			origin.Put("m/w", file)
			origin.SetFault(fault)
			n := serve(t, origin)
			started := n.logged("\n")
			n.mustRead("m/w", file)
			if lines := n.logged("\n") - n.logged("cold start") - started; lines > 1 { // "serving" may come late.
				t.Errorf("%d log lines", lines)
			}
		})
	}
}

func TestNarrowPermissions(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("team/m/w", text("w"))
	var strayed atomic.Int32
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if strings.HasPrefix(r.URL.Path, "/models/team/") || strings.HasPrefix(r.URL.Query().Get("prefix"), "team/") {
			return false
		}
		strayed.Add(1)
		return refuseAll(403, "AccessDenied")(w, r, nil)
	})
	n := serve(t, origin, "--source", "s3://models/team")
	n.mustRead("m/w", text("w"))
	n.stop()
	if strayed.Load() > 0 {
		t.Error("a request left the prefix")
	}

	// This daemon gets a server of its own, since the first one's last listing may still be on its way.
	refusing := newOrigin(t)
	var refused atomic.Int32
	refusing.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		refused.Add(1)
		return refuseAll(403, "AccessDenied")(w, r, nil)
	})
	newNode(t, refusing.URL).fails(1, []string{"serve", "--source", "s3://models/team"}, "s3:ListBucket")
	if got := refused.Load(); got > 2 { // The check at the start, and the first listing.
		t.Errorf("%d refused requests", got)
	}
}

func TestArchivedObjects(t *testing.T) {
	t.Parallel()
	origin, files := newOrigin(t), synth.Llama(synth.Spec{Size: 32 * MiB, Shards: 2})
	const restored, archived = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
	origin.PutModel("m", files)
	origin.SetQuirks(s3stub.Quirks{Archived: true})
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		return strings.HasSuffix(r.URL.Path, archived) && refuseAll(403, "InvalidObjectState")(w, r, nil)
	})
	n := serve(t, origin, "--read-timeout", "1h") // So only a failure at once passes.
	n.mustRead("m/"+restored, files[restored])
	if err := compareFile(n.path("m/"+archived), files[archived]); !errors.Is(err, syscall.EIO) {
		t.Errorf("got %v", err)
	}
	n.fails(1, []string{"pull", "m"}, archived, "needs restoring")
	origin.SetFault(nil)
	n.mustRead("m/"+archived, files[archived])
}

func TestThrottlingSlowsRequests(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(128*MiB, 1)
	origin.Put("m/w", file)
	n := serve(t, origin)
	f := n.open("m/w")
	var early, late atomic.Int32
	began := time.Now()
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		switch since := time.Since(began); {
		case since > 5*time.Second:
			return false
		case since > 2*time.Second:
			late.Add(1)
		default:
			early.Add(1)
		}
		return refuseAll(503, "SlowDown")(w, r, nil)
	})
	errs := make(chan error)
	for i := range int64(64) {
		go func() { errs <- compare(f, file, i*2*MiB, 2*MiB) }()
	}
	for range 64 {
		check(t, <-errs)
	}
	if late.Load() > 8 {
		t.Errorf("%d requests in the first 2 s, and still %d in the next 3", early.Load(), late.Load())
	}
}

func TestRotatedCredentials(t *testing.T) {
	t.Parallel()
	origin, file := newOrigin(t), synth.Noise(32*MiB, 1)
	origin.Put("m/w", file)
	n, keys := newNode(t, origin.URL), scratch(t)+"/credentials"
	write := func(key string) {
		check(t, os.WriteFile(keys, fmt.Appendf(nil, "[default]\naws_access_key_id=%s\naws_secret_access_key=%[1]sSECRET\n", key), 0o600))
	}
	write("MADEUPOLD")
	n.env = append(n.env, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_SHARED_CREDENTIALS_FILE="+keys)
	f := n.start().open("m/w")
	check(t, compare(f, file, 0, MiB))
	write("MADEUPNEW")
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		return !strings.Contains(r.Header.Get("Authorization"), "MADEUPNEW") && refuseAll(400, "ExpiredToken")(w, r, nil)
	})
	check(t, compare(f, file, 0, file.Size))
	if n.logged("MADEUP") > 0 {
		t.Error("a key was logged")
	}
}

func TestAnonymousBucket(t *testing.T) {
	t.Parallel()
	origin := newOrigin(t)
	origin.Put("m/w", text("public"))
	origin.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		return r.Header.Get("Authorization") != "" && refuseAll(403, "InvalidAccessKeyId")(w, r, nil)
	})
	serve(t, origin, "--s3-anonymous").mustRead("m/w", text("public"))
}

func TestWrongSettingsNameTheCauseAndTheFix(t *testing.T) {
	t.Parallel()
	origin, closed := newOrigin(t), newOrigin(t)
	closed.Close()
	origin.Put("m/w", text("w"))
	running, full := serve(t, origin), scratch(t)
	check(t, os.WriteFile(full+"/FORMAT", []byte("stoke cache 99\n"), 0o600))
	wrongRegion := func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		w.Header().Set("X-Amz-Bucket-Region", "eu-west-3")
		return refuseAll(301, "PermanentRedirect")(w, r, nil)
	}
	webPage := func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		fmt.Fprint(w, "<html><body>Console</body></html>")
		return isList(r)
	}
	for name, c := range map[string]struct {
		flags, env string
		fault      s3stub.Fault
		code       int
		words      []string
	}{
		"bucket":     {flags: "--source s3://nope", code: 1, words: []string{`no bucket "nope"`, "--source"}},
		"access key": {fault: refuseAll(403, "InvalidAccessKeyId"), code: 1, words: []string{"AWS_ACCESS_KEY_ID"}},
		"secret key": {fault: refuseAll(403, "SignatureDoesNotMatch"), code: 1, words: []string{"AWS_SECRET_ACCESS_KEY"}},
		"no keys": {
			env: "AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY=", code: 1, words: []string{"no usable AWS credentials", "--s3-anonymous"},
		},
		"region":       {fault: wrongRegion, code: 1, words: []string{"refuses the region eu-west-3", "--s3-region"}},
		"endpoint":     {flags: "--s3-endpoint " + closed.URL, code: 1, words: []string{"connection refused", "--s3-endpoint"}},
		"no scheme":    {flags: "--s3-endpoint 127.0.0.1:9", code: 1, words: []string{"https://"}},
		"not S3":       {fault: webPage, code: 1, words: []string{"not S3", "--s3-endpoint"}},
		"folder":       {flags: "--source file://" + full + "/nope", code: 1, words: []string{"no such file", "--source"}},
		"busy mount":   {flags: "--mount " + running.mount, code: 1, words: []string{"busy", "--mount"}},
		"full mount":   {flags: "--mount " + full, code: 1, words: []string{"not empty", "--mount"}},
		"busy cache":   {flags: "--cache-dir " + running.cache, code: 1, words: []string{"in use", "--cache-dir"}},
		"newer cache":  {flags: "--cache-dir " + full, code: 1, words: []string{"format 99", "upgrade"}},
		"busy socket":  {flags: "--socket " + running.socket, code: 1, words: []string{"another daemon", "--socket"}},
		"no source":    {env: "STOKE_SOURCE=", code: 2, words: []string{"--source"}},
		"bad source":   {flags: "--source ftp://b", code: 2, words: []string{"s3://"}},
		"two unnamed":  {flags: "--source s3://a --source s3://b", code: 2, words: []string{"NAME="}},
		"size":         {flags: "--cache-size 500", code: 2, words: []string{"500GiB"}},
		"env duration": {env: "STOKE_METADATA_TTL=soon", code: 2, words: []string{"STOKE_METADATA_TTL", "60s"}},
	} {
		t.Run(name, func(t *testing.T) {
			origin := newOrigin(t)
			origin.SetFault(c.fault)
			n := newNode(t, origin.URL)
			n.env = append(n.env, strings.Fields(c.env)...)
			n.fails(c.code, slices.Concat([]string{"serve"}, strings.Fields(c.flags)), c.words...)
		})
	}
	running.mustRead("m/w", text("w"))
	if running.status().Mount.Mode == "" || running.model("m").Tier != api.TierDisk {
		t.Error("the running daemon was disturbed")
	}
}
