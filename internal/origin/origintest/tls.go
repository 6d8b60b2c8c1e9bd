package origintest

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
)

// Serve serves plain HTTP on loopback for the length of a test, and gives its URL.
func Serve(t testing.TB, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(func() { stop(server) })
	return server.URL
}

// ServeTLS is Serve over TLS. Like most public servers, it prefers HTTP/2.
func ServeTLS(t testing.TB, handler http.Handler) string {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = true
	server.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	server.StartTLS()
	t.Cleanup(func() { stop(server) })
	return server.URL
}

func stop(server *httptest.Server) {
	server.CloseClientConnections()
	server.Close()
}

// Certificate writes the certificate of ServeTLS and its key as PEM files. It is
// valid for 127.0.0.1, and is its own authority.
func Certificate(t testing.TB) (certFile, keyFile string) {
	t.Helper()
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	pair := server.TLS.Certificates[0]
	key, err := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	write := func(name, kind string, der []byte) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	return write("public.crt", "CERTIFICATE", pair.Certificate[0]), write("private.key", "PRIVATE KEY", key)
}

// Trust makes the sources of this process accept that certificate. Go reads
// SSL_CERT_FILE once, so call it before the first connection over TLS.
func Trust(t testing.TB) {
	t.Helper()
	certFile, _ := Certificate(t)
	t.Setenv("SSL_CERT_FILE", certFile)
	t.Setenv("AWS_CA_BUNDLE", certFile)
}
