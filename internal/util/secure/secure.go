// Package secure holds a cluster's token and TLS settings, for both ends of a connection.
package secure

import (
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"stoke.dev/stoke/internal/util/httpjson"
)

// Files name the secrets. Each is optional.
type Files struct{ Token, Cert, Key, CA string }

// Credentials are the loaded Files.
type Credentials struct {
	Token  string
	server *tls.Config // Nil for plain HTTP.
	roots  *x509.CertPool
}

// Load reads the files. Its errors never quote their content.
func Load(files Files) (*Credentials, error) {
	c := &Credentials{}
	if files.Token != "" {
		var err error
		c.Token, err = ReadToken(files.Token)
		if err != nil {
			return nil, fmt.Errorf("--token-file: %w", err)
		}
	}
	if files.Cert != "" || files.Key != "" {
		pair := &keyPair{certFile: files.Cert, keyFile: files.Key}
		if _, err := pair.get(nil); err != nil {
			return nil, fmt.Errorf("load the TLS certificate: %w; give both it and its key, as PEM files", err)
		}
		c.server = &tls.Config{GetCertificate: pair.get, MinVersion: tls.VersionTLS12}
	}
	if files.CA != "" {
		text, err := os.ReadFile(files.CA)
		c.roots = x509.NewCertPool()
		if err != nil || !c.roots.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("%s is not a readable PEM certificate; check --tls-ca", files.CA)
		}
	}
	return c, nil
}

// ReadToken reads a bearer token. Its errors quote neither the content nor a path
// that is missing, which may be the token itself.
func ReadToken(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		if !strings.Contains(path, "/") {
			err = errors.Unwrap(err)
		}
		return "", fmt.Errorf("%w; give the path of a file that holds the token", err)
	}
	defer f.Close()
	text, _ := io.ReadAll(io.LimitReader(f, 4096)) // What cannot be read is empty.
	token := strings.TrimSpace(strings.TrimPrefix(string(text), "\uFEFF"))
	if token == "" || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", fmt.Errorf("%s does not hold one word of ASCII; make a token with `openssl rand -hex 32`", path)
	}
	return token, nil
}

// A keyPair is read again now and then, so that a renewed certificate needs no restart.
type keyPair struct {
	certFile, keyFile string

	mu     sync.Mutex // Guards the fields below.
	cert   *tls.Certificate
	loaded time.Time
}

func (p *keyPair) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.loaded) > 10*time.Second {
		cert, err := tls.LoadX509KeyPair(p.certFile, p.keyFile)
		if err == nil {
			p.cert = &cert
		} else if p.cert == nil {
			return nil, err
		}
		p.loaded = time.Now()
	}
	return p.cert, nil
}

// ErrNeedsToken refuses to serve a network without a token.
var ErrNeedsToken = errors.New("any address but loopback needs --token-file")

// CheckAddress says whether address may be served with these files.
func (f Files) CheckAddress(address string) error {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		return fmt.Errorf("%q is not an address; write it like 127.0.0.1:7070 or :7070", address)
	}
	if f.Token == "" && host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return fmt.Errorf("cannot listen on %s: %w", address, ErrNeedsToken)
	}
	return nil
}

// Listen listens on TCP, with TLS if there is a certificate.
func (c *Credentials) Listen(address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another address to listen on", err)
	}
	if c.server != nil {
		listener = tls.NewListener(listener, c.server)
	}
	return listener, nil
}

// Scheme is that of the URLs of Listen's listeners.
func (c *Credentials) Scheme() string {
	if c.server != nil {
		return "https"
	}
	return "http"
}

// Transport is for requests inside the cluster. It uses no proxy, which would see the token.
func (c *Credentials) Transport() *http.Transport {
	return &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: c.roots, MinVersion: tls.VersionTLS12}, DisableCompression: true,
		DialContext: (&net.Dialer{Timeout: 2 * time.Second}).DialContext, MaxIdleConnsPerHost: 32, IdleConnTimeout: time.Minute,
	}
}

// Require lets only requests with the token through, if there is one.
func (c *Credentials) Require(next http.Handler) http.Handler {
	want := sha256.Sum256([]byte(c.Token))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		got := sha256.Sum256([]byte(token))
		if c.Token != "" && (!strings.EqualFold(scheme, "Bearer") || subtle.ConstantTimeCompare(got[:], want[:]) != 1) {
			w.Header().Set("WWW-Authenticate", "Bearer")
			httpjson.Reply(w, nil, httpjson.Errorf(http.StatusUnauthorized,
				"the cluster's token is missing or wrong; pass the same --token-file as the server has"))
			return
		}
		next.ServeHTTP(w, r)
	})
}
