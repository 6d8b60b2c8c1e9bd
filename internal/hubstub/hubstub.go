// Package hubstub is a Hugging Face Hub and its file server, on loopback, for tests. The
// real client accepts it too. It has made-up tokens and signatures.
package hubstub

import (
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"stoke.dev/stoke/internal/s3stub"
	"stoke.dev/stoke/internal/synth"
)

const (
	// Token is the one that private and gated repos take.
	Token = "hf_madeUpToken"
	// Signature is in every signed link.
	Signature = "made-up-signature"
	lfsAbove  = 64 << 10
)

// Settings are how a Hub behaves.
type Settings struct {
	PageSize   int           // Default 1,000.
	PageHost   string        // Where links to the next page point. Default: the Hub.
	LinkLife   time.Duration // Default: an hour.
	Renamed    map[string]string
	Private    map[string]bool
	Gated      map[string]bool
	Hub, Files s3stub.Fault
}

type file struct {
	synth.Content
	gitID, sha256 string
}

// A Hub is safe for concurrent use.
type Hub struct {
	URL   string
	files string

	mu       sync.Mutex // Guards the fields below.
	settings Settings
	refs     map[[2]string]string // By repo and revision.
	commits  map[string]map[string]file
	blobs    map[string]file
	calls    []string
	fetches  []*http.Request
}

// Start starts an empty Hub for the length of a test.
func Start(t testing.TB) *Hub {
	h := &Hub{refs: map[[2]string]string{}, commits: map[string]map[string]file{}, blobs: map[string]file{}}
	start := func(note func(*http.Request) s3stub.Fault, serve http.HandlerFunc) string {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			h.mu.Lock()
			fault := note(r)
			h.mu.Unlock()
			if fault == nil || !fault(w, r, serve) {
				serve(w, r)
			}
		}))
		t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
		return server.URL
	}
	h.URL = start(func(r *http.Request) s3stub.Fault {
		h.calls = append(h.calls, r.Method+" "+r.RequestURI)
		return h.settings.Hub
	}, h.serveHub)
	// Another host name, since the real client goes by that alone.
	h.files = strings.Replace(start(func(r *http.Request) s3stub.Fault {
		h.fetches = append(h.fetches, r.Clone(r.Context()))
		return h.settings.Files
	}, h.serveFile), "127.0.0.1", "localhost", 1)
	return h
}

// Set replaces the settings.
func (h *Hub) Set(s Settings) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.settings = s
}

// Commit points a revision at a new commit of these files, and gives its id.
func (h *Hub) Commit(repo, revision string, m synth.Model) string {
	files := map[string]file{}
	for name, c := range m {
		git, lfs := sha1.New(), sha256.New()
		fmt.Fprintf(git, "blob %d\x00", c.Size)
		_, _ = io.Copy(io.MultiWriter(git, lfs), c.Reader()) // Neither side can fail.
		f := file{c, fmt.Sprintf("%x", git.Sum(nil)), ""}
		if c.Size > lfsAbove {
			f.gitID, f.sha256 = fmt.Sprintf("%x", sha1.Sum(lfs.Sum(nil))), fmt.Sprintf("%x", lfs.Sum(nil))
		}
		files[name] = f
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

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("X-Error-Code", code)
	w.Header().Set("X-Error-Message", code)
	w.WriteHeader(status)
}

func (h *Hub) serveHub(w http.ResponseWriter, r *http.Request) {
	rest, isAPI := strings.CutPrefix(r.URL.EscapedPath(), "/api/models")
	parts := append(strings.SplitN(rest[1:], "/", 5), "", "", "", "")
	repo, verb := parts[0]+"/"+parts[1], parts[2]
	revision, _ := url.PathUnescape(cmp.Or(parts[3], "main"))
	name, _ := url.PathUnescape(parts[4])
	h.mu.Lock()
	s, commit := h.settings, h.refs[[2]string{repo, revision}]
	files := h.commits[commit]
	exists := slices.ContainsFunc(slices.Collect(maps.Keys(h.refs)), func(key [2]string) bool { return key[0] == repo })
	h.mu.Unlock()
	allowed := r.Header.Get("Authorization") == "Bearer "+Token
	switch {
	case s.Renamed[repo] != "":
		http.Redirect(w, r, h.URL+strings.Replace(r.RequestURI, repo, s.Renamed[repo], 1), http.StatusTemporaryRedirect)
	case !exists:
		refuse(w, http.StatusUnauthorized, "RepoNotFound")
	case s.Private[repo] && !allowed:
		w.WriteHeader(http.StatusUnauthorized)
	case files == nil:
		refuse(w, http.StatusNotFound, "RevisionNotFound")
	case isAPI && verb == "tree":
		h.serveTree(w, r, s, files, name)
	case isAPI:
		var siblings []any
		for name := range files {
			siblings = append(siblings, map[string]string{"rfilename": name})
		}
		_ = json.NewEncoder(w).Encode(map[string]any{"id": repo, "sha": commit, "siblings": siblings, "lastModified": "2026-01-02T03:04:05.000Z"})
	case s.Gated[repo] && !allowed:
		refuse(w, http.StatusUnauthorized, "GatedRepo")
	default:
		w.Header().Set("X-Repo-Commit", commit)
		h.resolve(w, r, s, files[name])
	}
}

func (h *Hub) serveTree(w http.ResponseWriter, r *http.Request, s Settings, files map[string]file, dir string) {
	var entries []any
	for _, name := range slices.Sorted(maps.Keys(files)) {
		f := files[name]
		entry := map[string]any{"type": "file", "path": name, "size": f.Size, "oid": f.gitID}
		if f.sha256 != "" {
			entry["lfs"] = map[string]any{"oid": f.sha256, "size": f.Size, "pointerSize": 134}
		}
		if dir == "" || strings.HasPrefix(name, dir+"/") {
			entries = append(entries, entry)
		}
	}
	if entries == nil {
		refuse(w, http.StatusNotFound, "EntryNotFound")
		return
	}
	from, _ := strconv.Atoi(r.URL.Query().Get("cursor"))
	to := min(from+cmp.Or(s.PageSize, 1000), len(entries))
	if to < len(entries) {
		w.Header().Set("Link", fmt.Sprintf(`<%s%s?recursive=true&cursor=%d>; rel="next"`, cmp.Or(s.PageHost, h.URL), r.URL.EscapedPath(), to))
	}
	_ = json.NewEncoder(w).Encode(entries[from:to])
}

// resolve sends a small file round a relative redirect whose query it needs, and a large one to the file server.
func (h *Hub) resolve(w http.ResponseWriter, r *http.Request, s Settings, f file) {
	switch {
	case f.gitID == "":
		refuse(w, http.StatusNotFound, "EntryNotFound")
	case f.sha256 != "":
		w.Header().Set("X-Linked-Etag", `"`+f.sha256+`"`)
		w.Header().Set("X-Linked-Size", fmt.Sprint(f.Size))
		expires := time.Now().Add(cmp.Or(s.LinkLife, time.Hour)).UnixMilli()
		http.Redirect(w, r, fmt.Sprintf("%s/%s?Expires=%d&Signature=%s", h.files, f.sha256, expires, Signature), http.StatusFound)
	case r.URL.Query().Get("etag") != f.gitID:
		w.Header().Set("Location", r.URL.EscapedPath()+"?etag="+f.gitID)
		w.WriteHeader(http.StatusTemporaryRedirect)
	default:
		w.Header().Set("ETag", `"`+f.gitID+`"`)
		http.ServeContent(w, r, "", time.Time{}, io.NewSectionReader(f, 0, f.Size))
	}
}

// RefuseLink answers as a file server does to a link that it does not accept.
func RefuseLink(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
	w.WriteHeader(http.StatusForbidden)
	fmt.Fprintf(w, "<Error><Message>Request has expired</Message><SignatureProvided>%s</SignatureProvided></Error>", r.URL.Query().Get("Signature"))
	return true
}

func (h *Hub) serveFile(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	f := h.blobs[r.URL.Path[1:]]
	h.mu.Unlock()
	if expires, _ := strconv.ParseInt(r.URL.Query().Get("Expires"), 10, 64); time.Now().UnixMilli() > expires {
		RefuseLink(w, r, nil)
		return
	}
	w.Header().Set("ETag", `"`+strings.Repeat("c", 64)+`"`) // No hash of the content.
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(w, r, "", time.Time{}, io.NewSectionReader(f, 0, f.Size))
}
