package s3

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func TestABucketsRegionIsFoundOnce(t *testing.T) {
	server := startServer(t)
	server.Put("team/w", synth.Bytes([]byte("w")))
	var refused atomic.Int32
	server.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if strings.Contains(r.Header.Get("Authorization"), "/eu-west-3/") {
			return false
		}
		refused.Add(1)
		w.Header().Set("X-Amz-Bucket-Region", "eu-west-3")
		s3stub.Refuse(w, http.StatusMovedPermanently, "PermanentRedirect")
		return true
	})
	source := newSource(t, server.URL)
	id := source.ID()
	err := errors.Join(origintest.FirstError(t, source), origintest.FirstError(t, source))
	if err != nil || refused.Load() != 1 || source.ID() != id {
		t.Errorf("after %d refusals: %v, as %s", refused.Load(), err, source.ID())
	}
}

func TestAProfileBeatsTheEnvironmentAndIsNamed(t *testing.T) {
	server, file := startServer(t), t.TempDir()+"/credentials"
	if err := os.WriteFile(file, []byte("[lab]\naws_access_key_id = labkey\naws_secret_access_key = labsecret\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", file)
	server.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		signature := r.Header.Get("Authorization")
		if !strings.Contains(signature, "labkey/") || !strings.Contains(signature, "x-amz-request-payer") {
			t.Errorf("the request has %s", signature)
		}
		s3stub.Refuse(w, http.StatusForbidden, "SignatureDoesNotMatch")
		return true
	})
	source, err := New(t.Context(), s3stub.Bucket, "", Options{Endpoint: server.URL, Profile: "lab", RequesterPays: true})
	if err == nil {
		err = origintest.FirstError(t, source)
	}
	if !strings.Contains(fmt.Sprint(err), `aws_secret_access_key in the profile "lab"`) {
		t.Errorf("got %v", err)
	}
}

func TestASearchForAnOldVersionThatFails(t *testing.T) {
	for status, isChanged := range map[int]bool{403: true, 400: true, 501: true, 500: false, 503: false} {
		server := startServer(t)
		server.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			if r.URL.Query().Has("versions") {
				s3stub.Refuse(w, status, "Refused")
			}
			return r.URL.Query().Has("versions")
		})
		_, err := newSource(t, server.URL).Read(t.Context(), origin.Object{Key: "w", Version: `"old"`, Size: 1}, 0, 1)
		namesTheGrant := strings.Contains(fmt.Sprint(err), listVersionsAction)
		if errors.Is(err, origin.ErrChanged) != isChanged || origin.IsPermanent(err) != isChanged || namesTheGrant != (status == 403) {
			t.Errorf("%d gave %v", status, err)
		}
	}
}

// isSignedWith checks a request's signature as a server does.
func isSignedWith(r *http.Request, keys aws.Credentials) bool {
	_, names, _ := strings.Cut(r.Header.Get("Authorization"), "SignedHeaders=")
	names, _, _ = strings.Cut(names, ",")
	again := r.Clone(r.Context())
	again.Header = http.Header{}
	for name := range strings.SplitSeq(names, ";") {
		if name != "host" {
			again.Header.Set(name, r.Header.Get(name))
		}
	}
	at, _ := time.Parse("20060102T150405Z", r.Header.Get("X-Amz-Date")) // A wrong time gives another signature.
	err := v4.NewSigner().SignHTTP(r.Context(), keys, again, r.Header.Get("X-Amz-Content-Sha256"), "s3", "us-east-1", at)
	return err == nil && again.Header.Get("Authorization") == r.Header.Get("Authorization")
}

func TestACorrectedSecretOfTheSameKeyIsUsed(t *testing.T) {
	server, file := startServer(t), t.TempDir()+"/credentials"
	server.Put("w", synth.Bytes([]byte("w")))
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", file)
	writeSecret := func(secret string) {
		if err := os.WriteFile(file, []byte("[lab]\naws_access_key_id = labkey\naws_secret_access_key = "+secret), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	var refused atomic.Int32
	server.SetFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if isSignedWith(r, aws.Credentials{AccessKeyID: "labkey", SecretAccessKey: "right"}) {
			return false
		}
		refused.Add(1)
		s3stub.Refuse(w, http.StatusForbidden, "SignatureDoesNotMatch")
		return true
	})
	writeSecret("wrong")
	source, err := New(t.Context(), s3stub.Bucket, "", Options{Endpoint: server.URL, Region: "us-east-1", Profile: "lab"})
	if err != nil {
		t.Fatal(err)
	}
	writeSecret("right")
	err = origintest.FirstError(t, source)
	if err != nil || refused.Load() != 1 {
		t.Errorf("after %d refusals: %v", refused.Load(), err)
	}
}
