package az

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

// serve gives an http endpoint, for which no identity is ever looked up.
func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func TestConformance(t *testing.T) {
	server, err := s3stub.Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	server.SetFault(origintest.AsAzure)
	server.SetQuirks(s3stub.Quirks{PageSize: 2})
	server.Put("teammate/x", synth.Bytes(nil))
	origintest.Run(t, origintest.Subject{
		Source: New("account", s3stub.Bucket, "/team", Options{Endpoint: server.URL, Anonymous: true}),
		Put:    func(key string, data []byte) { server.Put("team/"+key, synth.Bytes(data)) },
		Delete: func(key string) { server.Delete("team/" + key) },
	})
}

func TestEachRefusalIsOneAttemptWithItsFix(t *testing.T) {
	for _, c := range []struct {
		status int
		code   string
		want   origin.Error
	}{
		{200, "", origin.Error{Cause: "check the source's endpoint", Final: true}},
		{404, "ContainerNotFound", origin.Error{Cause: `no container "c"`, Final: true}},
		{404, "ResourceNotFound", origin.Error{Cause: "drop the source's anonymous", Final: true}},
		{409, "BlobArchived", origin.Error{Cause: "rehydrate", Final: true}},
		{500, "InternalError", origin.Error{Cause: "check its health"}},
		{503, "ServerBusy", origin.Error{Cause: "throttling", Busy: true}},
	} {
		var requests atomic.Int32
		endpoint := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			requests.Add(1)
			w.Header().Set("X-Ms-Error-Code", c.code)
			w.WriteHeader(c.status)
			fmt.Fprint(w, "<html></html>")
		})
		got, ok := errors.AsType[*origin.Error](origintest.FirstError(t, New("a", "c", "", Options{Endpoint: endpoint, Anonymous: true})))
		if !ok || !strings.Contains(got.Cause, c.want.Cause) || got.Final != c.want.Final || got.Busy != c.want.Busy || requests.Load() != 1 {
			t.Errorf("%d %s gave %#v after %d requests", c.status, c.code, got, requests.Load())
		}
	}
}

func TestEachAccountGetsOnlyItsOwnKey(t *testing.T) {
	const key, sas = "c2VjcmV0a2V5", "sv=2024&sig=c2VjcmV0"
	file := t.TempDir() + "/key"
	if err := os.WriteFile(file, []byte("?"+sas+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ env, file, sent, advice string }{
		{env: keyVar + "=" + key, sent: "SharedKey ours:", advice: keyVar},
		{env: sasVar + "=" + sas, sent: "sig=c2VjcmV0", advice: sasVar},
		{env: connectionVar + "=AccountName=ours;AccountKey=" + key, sent: "SharedKey ours:", advice: connectionVar},
		{env: keyVar + "=" + key, file: file, sent: "sig=c2VjcmV0", advice: "credentials-file"},
		{env: keyVar + "=c2VjcmV0!", advice: "neither an account key nor a SAS token"},
		{env: keyVar + "=" + key + " AZURE_STORAGE_ACCOUNT=theirs", advice: "no usable Azure credentials"},
		{env: connectionVar + "=AccountName=theirs;AccountKey=" + key, advice: "no usable Azure credentials"},
	} {
		for _, name := range []string{keyVar, sasVar, connectionVar, "AZURE_STORAGE_ACCOUNT"} {
			t.Setenv(name, "")
		}
		for setting := range strings.FieldsSeq(c.env) {
			name, text, _ := strings.Cut(setting, "=")
			t.Setenv(name, text)
		}
		var sent atomic.Value
		sent.Store("")
		endpoint := serve(t, func(w http.ResponseWriter, r *http.Request) {
			sent.Store(r.Header.Get("Authorization") + r.URL.RawQuery)
			http.Error(w, r.URL.RawQuery, http.StatusForbidden)
		})
		text := fmt.Sprint(origintest.FirstError(t, New("ours", "c", "", Options{Endpoint: endpoint, CredentialsFile: c.file})))
		if got := sent.Load().(string); !strings.Contains(got, c.sent) || c.sent == "" && got != "" {
			t.Errorf("%s sent %q", c.env, got)
		}
		if !strings.Contains(text, c.advice) || strings.Contains(text, "c2VjcmV0") {
			t.Errorf("%s gave %s", c.env, text)
		}
	}
}

// Azurite has neither versions nor a hierarchical namespace, so this listing stands in for both.
const versions = `<EnumerationResults ContainerName="c"><Blobs>
<Blob><Name>m/w</Name><VersionId>2026-01-01T00:00:00.1234567Z</VersionId><Properties><Etag>0x1</Etag></Properties></Blob>
<Blob><Name>m/w</Name><VersionId>2026-01-02T00:00:00.1234567Z</VersionId><Properties><Etag>0x2</Etag></Properties></Blob>
<Blob><Name>m/x</Name><Metadata><hdi_isfolder>true</hdi_isfolder></Metadata><Properties><Etag>0x3</Etag></Properties></Blob>
</Blobs></EnumerationResults>`

func TestAnOverwrittenBlobIsReadByItsVersion(t *testing.T) {
	source := New("a", "c", "", Options{Anonymous: true, Endpoint: serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.FormValue("comp") == "list":
			fmt.Fprint(w, versions)
		case r.FormValue("versionid") == "2026-01-01T00:00:00.1234567Z":
			w.Header().Set("ETag", `"0x1"`)
			fmt.Fprint(w, "old")
		default: // As a server that ignores If-Match.
			w.Header().Set("ETag", `"0x2"`)
			fmt.Fprint(w, "new")
		}
	})})
	body, err := source.Read(t.Context(), origin.Object{Key: "m/w", Version: `"0x1"`, Size: 3}, 0, 3)
	if err != nil {
		t.Fatal(err)
	}
	defer body.Close()
	if got, _ := io.ReadAll(body); string(got) != "old" {
		t.Errorf("read %q", got)
	}
	changes, err := source.History(t.Context(), "m/")
	if err != nil || len(changes) != 3 || changes[1].At.Day() != 2 || changes[1].Version != `"0x2"` || !changes[2].Dir {
		t.Errorf("the history is %+v, %v", changes, err)
	}
}

func TestAnIdentitysTokenIsSent(t *testing.T) {
	store := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer granted" {
			w.WriteHeader(http.StatusForbidden)
		}
		fmt.Fprint(w, versions)
	}))
	defer store.Close()
	for _, name := range []string{keyVar, sasVar, connectionVar, "AZURE_TENANT_ID"} {
		t.Setenv(name, "")
	}
	t.Setenv("AZURE_CLIENT_ID", "test")
	t.Setenv("IDENTITY_HEADER", "test")
	t.Setenv("IDENTITY_ENDPOINT", serve(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"access_token": "granted", "expires_on": "4102444800", "resource": "https://storage.azure.com"}`)
	}))
	for link, want := range map[string]string{"ManagedIdentityCredential": "<nil>", "EnvironmentCredential": "no usable Azure credentials"} {
		t.Setenv("AZURE_TOKEN_CREDENTIALS", link) // The chain has only this one.
		source := New("a", "c", "", Options{Endpoint: store.URL})
		source.http = store.Client()
		if got := fmt.Sprint(origintest.FirstError(t, source)); !strings.Contains(got, want) {
			t.Errorf("%s gave %s", link, got)
		}
	}
}
