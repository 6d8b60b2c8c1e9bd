package s3

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func setenv(t *testing.T, settings ...string) {
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}

func startServer(t *testing.T) *s3stub.Server {
	t.Helper()
	setenv(t, s3stub.Env...)
	server, err := s3stub.Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	return server
}

func newSource(t *testing.T, endpoint string) *Source {
	t.Helper()
	source, err := New(t.Context(), s3stub.Bucket, "/team", Options{Endpoint: endpoint, Patience: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	return source
}

func TestConformance(t *testing.T) {
	for name, c := range map[string]struct {
		tls   bool
		fault s3stub.Fault
	}{
		"exact":                    {},
		"TLS with HTTP/2 on offer": {tls: true},
		"ignores If-Match": {fault: func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			r.Header.Del("If-Match")
			return false
		}},
		"refuses every If-Match": {fault: func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			if r.Header.Get("If-Match") != "" {
				r.Header.Set("If-Match", "another")
			}
			return false
		}},
	} {
		t.Run(name, func(t *testing.T) {
			server := startServer(t)
			server.SetQuirks(s3stub.Quirks{PageSize: 2})
			server.SetFault(c.fault)
			server.Put("teammate/x", synth.Bytes(nil))
			endpoint := server.URL
			if c.tls {
				origintest.Trust(t)
				endpoint = origintest.ServeTLS(t, server)
			}
			origintest.Run(t, origintest.Subject{
				Source: newSource(t, endpoint),
				Put:    func(key string, data []byte) { server.Put("team/"+key, synth.Bytes(data)) },
				Delete: func(key string) { server.Delete("team/" + key) },
			})
		})
	}
}

// readError lists a small object, and gives the failure of either that or its read.
func readError(t *testing.T, server *s3stub.Server) error {
	t.Helper()
	server.Put("team/w", synth.Noise(100, 1))
	source := newSource(t, server.URL)
	for e, err := range source.List(t.Context(), "") {
		if err == nil {
			_, err = source.Read(t.Context(), origin.Object{Key: e.Name, Version: e.Version, Size: e.Size}, 10, 10)
		}
		if err != nil {
			return err
		}
	}
	t.Fatal("nothing failed")
	return nil
}

func onGet(fault s3stub.Fault) s3stub.Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		return !r.URL.Query().Has("list-type") && fault(w, r, next)
	}
}

type editedHeader struct {
	http.ResponseWriter
	edit func(http.Header)
}

func (w editedHeader) WriteHeader(status int) {
	w.edit(w.Header())
	w.ResponseWriter.WriteHeader(status)
}

func TestAnETagThatIsLostOnTheWayIsNotAChange(t *testing.T) {
	for _, etag := range []string{"", `"rewritten"`} {
		server := startServer(t)
		server.SetFault(onGet(func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
			next.ServeHTTP(editedHeader{w, func(h http.Header) { h.Set("ETag", etag) }}, r)
			return true
		}))
		err := readError(t, server)
		if errors.Is(err, origin.ErrChanged) || !origin.IsPermanent(err) || !strings.Contains(err.Error(), "ETag") {
			t.Errorf("with the ETag %q: %v", etag, err)
		}
	}
}

func expectWords(t *testing.T, err error, want string, secrets ...string) {
	t.Helper()
	if !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
		t.Errorf("got %q; want one line with %q", err, want)
	}
	for _, secret := range secrets {
		if strings.Contains(err.Error(), secret) {
			t.Errorf("%q has %q", err, secret)
		}
	}
}

func TestARefusalGivesTheServersOwnCause(t *testing.T) {
	const kmsKey = "arn:aws:kms:us-east-1:111122223333:key/1234abcd-12ab-34cd-56ef-1234567890ab"
	for _, c := range []struct {
		status     int
		code, says string
	}{
		{403, "AccessDenied", "is not authorized to perform: kms:Decrypt on resource: " + kmsKey},
		{403, "AccessDenied", "with an explicit deny in a VPC endpoint policy"},
		{400, "KMS.DisabledException", kmsKey + " is disabled."},
	} {
		server := startServer(t)
		server.SetFault(onGet(func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
			w.WriteHeader(c.status)
			const form = "<Error><Code>%s</Code><Message>User stoketest\n%s %s</Message></Error>"
			fmt.Fprintf(w, form, c.code, c.says, r.Header.Get("Authorization"))
			return true
		}))
		expectWords(t, readError(t, server), c.says, "stoketest", "Signature=", "s3:GetObject")
	}
}

func TestCredentialsThatFailGiveTheirOwnCause(t *testing.T) {
	dir := t.TempDir()
	write := func(name, text string) string {
		if err := os.WriteFile(dir+"/"+name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return dir + "/" + name
	}
	tokens := origintest.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusForbidden)
		const form = "<ErrorResponse><Error><Code>AccessDenied</Code><Message>Wrong audience in %s</Message></Error></ErrorResponse>"
		fmt.Fprintf(w, form, r.FormValue("WebIdentityToken"))
	}))
	for want, setting := range map[string]string{
		"Wrong audience":     "AWS_WEB_IDENTITY_TOKEN_FILE=" + write("token", "MADEUPTOKEN"),
		"no such file":       "AWS_WEB_IDENTITY_TOKEN_FILE=" + dir + "/nope",
		"credential_process": "AWS_CONFIG_FILE=" + write("config", "[default]\ncredential_process = echo MADEUPSECRET\n"),
	} {
		t.Run(want, func(t *testing.T) {
			server := startServer(t)
			setenv(t, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_ENDPOINT_URL_STS="+tokens)
			setenv(t, "AWS_ROLE_ARN=arn:aws:iam::111122223333:role/reader", setting)
			expectWords(t, readError(t, server), want, "MADEUP", "no usable")
		})
	}
}

// Any mode but legacy has the SDK end a connection or a handshake after a few seconds.
func TestTheSDKsDefaultsModeSetsNoLimits(t *testing.T) {
	server := startServer(t)
	t.Setenv("AWS_DEFAULTS_MODE", "in-region")
	client := newSource(t, server.URL).client.Options().HTTPClient
	transport := client.(*http.Client).Transport.(*http.Transport)
	if transport.TLSHandshakeTimeout != time.Minute {
		t.Errorf("a handshake may take %v", transport.TLSHandshakeTimeout)
	}
}
