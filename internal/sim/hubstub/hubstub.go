// Package hubstub is a Hugging Face Hub and its file server, on loopback, for tests. The
// real client accepts it too. It has made-up tokens and signatures.
package hubstub

import (
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"stoke.dev/stoke/internal/origin/origintest"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

const (
	// Token is the one that private and gated repos take.
	Token = "hf_madeUpToken"
	// RevokedToken is refused whatever the repo.
	RevokedToken = "hf_madeUpRevokedToken"
	// Signature is in every signed link.
	Signature = "made-up-signature"
	lfsAbove  = 64 << 10
)

// Settings are how a Hub behaves.
type Settings struct {
	PageSize   int           // Default 1,000.
	PageHost   string        // Where links to the next page point. Default: the Hub.
	FilesHost  string        // Where signed links point. Default: the file server.
	LinkLife   time.Duration // Default: an hour.
	Xet        bool          // Offer large files by Xet too. A client that takes the offer fails.
	Renamed    map[string]string
	Private    map[string]bool
	Gated      map[string]bool // Without the token they list with their large files' hashes starred out.
	Hub, Files s3stub.Fault
}

type file struct {
	synth.Content
	gitID       string // For a large file, that of its pointer.
	sha256      string // Only a large file has these two.
	pointerSize int
}

// A Hub is safe for concurrent use.
type Hub struct {
	URL      string
	FilesURL string // That of its file server.

	mu       sync.Mutex // Guards the fields below.
	settings Settings
	refs     map[[2]string]string // By repo and revision.
	commits  map[string]map[string]file
	blobs    map[string]file
	limits   map[string]*limit // By bucket.
	calls    []string
	fetches  []*http.Request
}

// Start starts an empty Hub for the length of a test.
func Start(t testing.TB) *Hub {
	h := start(t, origintest.Serve)
	// Another host name, since the real client goes by that alone.
	h.FilesURL = strings.Replace(h.FilesURL, "127.0.0.1", "localhost", 1)
	return h
}

// StartTLS is Start over TLS, with HTTP/2 on offer. See origintest.Certificate.
func StartTLS(t testing.TB) *Hub { return start(t, origintest.ServeTLS) }

func start(t testing.TB, listen func(testing.TB, http.Handler) string) *Hub {
	h := &Hub{
		refs: map[[2]string]string{}, commits: map[string]map[string]file{}, blobs: map[string]file{}, limits: map[string]*limit{},
	}
	serve := func(note func(*http.Request) s3stub.Fault, answer http.HandlerFunc) string {
		return listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			h.mu.Lock()
			fault := note(r)
			h.mu.Unlock()
			if fault == nil || !fault(w, r, answer) {
				answer(w, r)
			}
		}))
	}
	h.URL = serve(func(r *http.Request) s3stub.Fault {
		h.calls = append(h.calls, r.Method+" "+r.RequestURI)
		return h.settings.Hub
	}, h.serveHub)
	h.FilesURL = serve(func(r *http.Request) s3stub.Fault {
		h.fetches = append(h.fetches, r.Clone(r.Context()))
		return h.settings.Files
	}, h.serveFile)
	return h
}

// Set replaces the settings.
func (h *Hub) Set(s Settings) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.settings = s
}

func newFile(c synth.Content) file {
	if c.Size <= lfsAbove {
		return file{Content: c, gitID: gitID(c)}
	}
	hash := sha256.New()
	_, _ = io.Copy(hash, c.Reader()) // Neither side can fail.
	sum := fmt.Sprintf("%x", hash.Sum(nil))
	pointer := fmt.Appendf(nil, "version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %d\n", sum, c.Size)
	return file{Content: c, gitID: gitID(synth.Bytes(pointer)), sha256: sum, pointerSize: len(pointer)}
}

func gitID(c synth.Content) string {
	hash := sha1.New()
	fmt.Fprintf(hash, "blob %d\x00", c.Size)
	_, _ = io.Copy(hash, c.Reader()) // Neither side can fail.
	return fmt.Sprintf("%x", hash.Sum(nil))
}

// xetHash is as long as a SHA-256, and is not that of the content.
func (f file) xetHash() string { return fmt.Sprintf("%x", sha256.Sum256([]byte(f.sha256))) }

// Commit points a revision at a new commit of these files, and gives its id.
func (h *Hub) Commit(repo, revision string, m synth.Model) string {
	files := map[string]file{}
	for name, c := range m {
		files[name] = newFile(c)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	id := fmt.Sprintf("%x", sha1.Sum(fmt.Append(nil, repo, len(h.refs))))
	h.refs[[2]string{repo, revision}], h.refs[[2]string{repo, id}], h.commits[id] = id, id, files
	for _, f := range files {
		h.blobs[f.sha256] = f
	}
	return id
}

// Squash removes a commit, as a rewritten history does.
func (h *Hub) Squash(commit string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.commits, commit)
}

// Traffic gives and forgets the Hub's requests so far, and those of its file server.
func (h *Hub) Traffic() (calls []string, fetches []*http.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	calls, fetches, h.calls, h.fetches = h.calls, h.fetches, nil, nil
	return calls, fetches
}
