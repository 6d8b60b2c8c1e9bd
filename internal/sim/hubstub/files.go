package hubstub

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
)

// resolve sends a small file round a relative redirect whose query it needs, and a large one to the file server.
func (h *Hub) resolve(w http.ResponseWriter, r *http.Request, c call) {
	w.Header().Set("X-Repo-Commit", c.commit)
	f, found := c.files[c.name]
	switch {
	case !found:
		refuse(w, http.StatusNotFound, "EntryNotFound")
	case f.sha256 != "":
		h.link(w, r, c, f)
	case r.URL.Query().Get("etag") != f.gitID:
		w.Header().Set("Location", r.URL.EscapedPath()+"?etag="+f.gitID)
		w.WriteHeader(http.StatusTemporaryRedirect)
	default:
		w.Header().Set("ETag", `"`+f.gitID+`"`)
		http.ServeContent(w, r, "", time.Time{}, io.NewSectionReader(f, 0, f.Size))
	}
}

// link redirects to a signed link. One that is asked for with a Range serves only that range.
func (h *Hub) link(w http.ResponseWriter, r *http.Request, c call, f file) {
	w.Header().Set("X-Linked-Etag", `"`+f.sha256+`"`)
	w.Header().Set("X-Linked-Size", fmt.Sprint(f.Size))
	if c.Xet {
		w.Header().Set("X-Xet-Hash", f.xetHash())
		w.Header().Set("Link", fmt.Sprintf(`<%s/api/models/%s/xet-read-token/%s>; rel="xet-auth"`, h.URL, c.repo, c.commit))
	}
	expires := time.Now().Add(cmp.Or(c.LinkLife, time.Hour))
	query := url.Values{"Expires": {fmt.Sprint(expires.UnixMilli())}, "Signature": {Signature}}
	if bound := r.Header.Get("Range"); bound != "" {
		query.Set("Range", bound)
	}
	http.Redirect(w, r, cmp.Or(c.FilesHost, h.FilesURL)+"/"+f.sha256+"?"+query.Encode(), http.StatusFound)
}

// RefuseLink answers as a file server does to a link that it does not accept.
func RefuseLink(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
	w.WriteHeader(http.StatusForbidden)
	signature := r.URL.Query().Get("Signature")
	fmt.Fprintf(w, "<Error><Message>Request has expired</Message><SignatureProvided>%s</SignatureProvided></Error>", signature)
	return true
}

func (h *Hub) serveFile(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	f := h.blobs[r.URL.Path[1:]]
	h.mu.Unlock()
	query := r.URL.Query()
	expires, _ := strconv.ParseInt(query.Get("Expires"), 10, 64)
	switch {
	case time.Now().UnixMilli() > expires:
		RefuseLink(w, r, nil)
	case query.Has("Range") && query.Get("Range") != r.Header.Get("Range"):
		http.Error(w, "The link is for another range", http.StatusForbidden)
	default:
		w.Header().Set("ETag", `"`+strings.Repeat("c", 64)+`"`) // No hash of the content.
		w.Header().Set("Content-Type", "application/octet-stream")
		http.ServeContent(w, r, "", time.Time{}, io.NewSectionReader(f, 0, f.Size))
	}
}
