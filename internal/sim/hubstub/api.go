package hubstub

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
)

// A call is one request to the Hub, and what the Hub has for it.
type call struct {
	Settings
	isAPI            bool
	repo, verb, name string
	refs             map[string]string // The repo's commits, by revision.
	commit           string
	files            map[string]file
	allowed          bool // It has the token.
}

// parse goes by the escaped path, since a slash in a revision is %2F.
func (h *Hub) parse(r *http.Request) call {
	rest, isAPI := strings.CutPrefix(r.URL.EscapedPath(), "/api/models")
	c := call{isAPI: isAPI, refs: map[string]string{}, allowed: r.Header.Get("Authorization") == "Bearer "+Token}
	c.repo, rest, _ = strings.Cut(strings.TrimPrefix(rest, "/"), "/")
	second, after, _ := strings.Cut(rest, "/")
	if !slices.Contains([]string{"", "revision", "tree", "refs", "resolve"}, second) { // Not every repo has an organisation.
		c.repo, rest = c.repo+"/"+second, after
	}
	parts := append(strings.SplitN(rest, "/", 3), "", "")
	revision, _ := url.PathUnescape(cmp.Or(parts[1], "main"))
	c.verb = parts[0]
	c.name, _ = url.PathUnescape(parts[2])

	h.mu.Lock()
	defer h.mu.Unlock()
	for key, commit := range h.refs {
		if key[0] == c.repo {
			c.refs[key[1]] = commit
		}
	}
	c.Settings, c.commit = h.settings, c.refs[revision]
	c.files = h.commits[c.commit]
	return c
}

func (c call) bucket() string {
	if c.isAPI {
		return API
	}
	return Resolvers
}

func (c call) lockedOut() bool { return c.Gated[c.repo] && !c.allowed }

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("X-Error-Code", code)
	w.Header().Set("X-Error-Message", code)
	w.WriteHeader(status)
}

func reply(w http.ResponseWriter, value any) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value) // The client has gone.
}

func (h *Hub) serveHub(w http.ResponseWriter, r *http.Request) {
	c := h.parse(r)
	switch {
	case !h.admit(w, c.bucket()):
		w.WriteHeader(http.StatusTooManyRequests)
	case r.Header.Get("Authorization") == "Bearer "+RevokedToken:
		w.Header().Set("X-Error-Message", "Invalid credentials in Authorization header")
		w.WriteHeader(http.StatusUnauthorized)
	case c.Renamed[c.repo] != "":
		http.Redirect(w, r, h.URL+strings.Replace(r.RequestURI, c.repo, c.Renamed[c.repo], 1), http.StatusTemporaryRedirect)
	case len(c.refs) == 0:
		refuse(w, http.StatusUnauthorized, "RepoNotFound")
	case c.Private[c.repo] && !c.allowed:
		w.WriteHeader(http.StatusUnauthorized)
	case c.isAPI && c.verb == "refs":
		serveRefs(w, c)
	case c.files == nil:
		refuse(w, http.StatusNotFound, "RevisionNotFound")
	case c.isAPI && c.verb == "tree":
		h.serveTree(w, r, c)
	case c.isAPI:
		serveInfo(w, c)
	case c.lockedOut():
		refuse(w, http.StatusUnauthorized, "GatedRepo")
	default:
		h.resolve(w, r, c)
	}
}

func serveInfo(w http.ResponseWriter, c call) {
	var siblings []any
	for _, name := range slices.Sorted(maps.Keys(c.files)) {
		siblings = append(siblings, map[string]string{"rfilename": name})
	}
	reply(w, map[string]any{"id": c.repo, "sha": c.commit, "siblings": siblings, "lastModified": "2026-01-02T03:04:05.000Z"})
}

func serveRefs(w http.ResponseWriter, c call) {
	branches := []any{}
	for _, name := range slices.Sorted(maps.Keys(c.refs)) {
		commit := c.refs[name]
		if name != commit && !strings.HasPrefix(name, "refs/") {
			branches = append(branches, map[string]string{"name": name, "ref": "refs/heads/" + name, "targetCommit": commit})
		}
	}
	reply(w, map[string]any{"branches": branches, "tags": []any{}, "converts": []any{}})
}

func (h *Hub) serveTree(w http.ResponseWriter, r *http.Request, c call) {
	recursive, _ := strconv.ParseBool(r.URL.Query().Get("recursive"))
	tree := map[string]any{}
	for name, f := range c.files {
		tree[name] = c.fileEntry(name, f)
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			tree[dir] = map[string]any{"type": "directory", "path": dir, "size": 0, "oid": c.commit}
		}
	}
	var entries []any
	for _, name := range slices.Sorted(maps.Keys(tree)) {
		rest, inside := strings.CutPrefix(name, strings.TrimPrefix(c.name+"/", "/"))
		if inside && (recursive || !strings.Contains(rest, "/")) {
			entries = append(entries, tree[name])
		}
	}
	if entries == nil {
		refuse(w, http.StatusNotFound, "EntryNotFound")
		return
	}
	from, _ := strconv.Atoi(r.URL.Query().Get("cursor"))
	to := min(from+cmp.Or(c.PageSize, 1000), len(entries))
	if to < len(entries) {
		next := fmt.Sprintf("%s%s?recursive=%t&cursor=%d", cmp.Or(c.PageHost, h.URL), r.URL.EscapedPath(), recursive, to)
		w.Header().Set("Link", "<"+next+`>; rel="next"`)
	}
	reply(w, entries[from:to])
}

func (c call) fileEntry(name string, f file) map[string]any {
	entry := map[string]any{"type": "file", "path": name, "size": f.Size, "oid": f.gitID}
	if f.sha256 == "" {
		return entry
	}
	shown := func(hash string) string {
		if c.lockedOut() {
			return strings.Repeat("*", len(hash))
		}
		return hash
	}
	entry["lfs"] = map[string]any{"oid": shown(f.sha256), "size": f.Size, "pointerSize": f.pointerSize}
	if c.Xet {
		entry["xetHash"] = shown(f.xetHash())
	}
	return entry
}
