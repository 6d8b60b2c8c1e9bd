// Package hubserver answers the download API of the Hugging Face Hub from the store, so
// that its clients work where no mount can be had.
//
// A repo is a model, from any source. Its commit is the Hub's own where it has one, and
// otherwise its revision. Nothing that would send a client elsewhere is passed on.
package hubserver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/access"
	"stoke.dev/stoke/internal/httpjson"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/origin/hf"
	"stoke.dev/stoke/internal/store"
	"stoke.dev/stoke/internal/tenant"
)

// An Alias gives a repo, an organisation or, as "*", every id a place under the mount.
type Alias struct{ ID, Path string }

// ParseAlias reads ID=PATH.
func ParseAlias(text string) (Alias, error) {
	id, to, _ := strings.Cut(text, "=")
	a := Alias{strings.TrimSpace(id), path.Clean(strings.TrimSpace(to))}
	if a.ID != "*" && !validID(strings.Split(a.ID, "/")) || !fs.ValidPath(a.Path) || a.Path == "." {
		return a, fmt.Errorf("%q is not an alias; write a repo's id, an organisation or * before a path under the mount, like org/name=prod/llama/3.1-8b", text)
	}
	return a, nil
}

func validID(parts []string) bool {
	return len(parts) >= 1 && len(parts) <= 2 && !slices.ContainsFunc(parts, func(name string) bool { return !hf.ValidName(name) })
}

// A Server is safe for concurrent use.
type Server struct {
	Store   *store.Store
	Guard   *access.Guard
	Aliases []Alias
	Log     *slog.Logger
}

// A call is one request, taken apart.
type call struct {
	verb           string // "revision", "tree" or "resolve".
	repo, revision string
	path           string
}

// parse goes by the escaped path, since a slash in a revision comes as %2F.
func parse(escaped string) (c call, ok bool) {
	parts := strings.Split(strings.Trim(escaped, "/"), "/")
	for i, part := range parts {
		var err error
		if parts[i], err = url.PathUnescape(part); err != nil {
			return c, false
		}
	}
	verbs := []string{"resolve"}
	if len(parts) > 2 && parts[0] == "api" && parts[1] == "models" {
		if parts, verbs = parts[2:], []string{"revision", "tree"}; len(parts) <= 2 {
			parts = append(parts, "revision", "main")
		}
	}
	for _, n := range []int{2, 1} {
		if len(parts) >= n+2 && slices.Contains(verbs, parts[n]) && validID(parts[:n]) {
			return call{parts[n], strings.Join(parts[:n], "/"), parts[n+1], strings.Join(parts[n+2:], "/")}, true
		}
	}
	return c, false
}

// Before serves the Hub's routes, and leaves all others to next.
func (s *Server) Before(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c, ok := parse(r.URL.EscapedPath())
		if !ok || r.Method != http.MethodGet && r.Method != http.MethodHead {
			next.ServeHTTP(w, r)
			return
		}
		var err error
		if s.Guard.FromCluster(r) { // Clients hand their token to any HF_ENDPOINT, and to the code that they run.
			err = httpjson.Errorf(http.StatusUnauthorized, "the cluster's token is not taken here")
		} else {
			err = s.Guard.Admit(tenant.Reader, w, r, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if err := s.serve(w, r, c); err != nil {
					refuse(w, err)
				}
			}))
		}
		if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Status == http.StatusUnauthorized {
			// The client takes a 401 with any other message for a missing repo.
			w.Header().Set("X-Error-Message", "Invalid credentials in Authorization header")
			httpjson.Reply(w, nil, httpjson.Errorf(refusal.Status, "set HF_TOKEN to a reader's token: that in the daemon's --reader-token-file, or a tenant's. The cluster's is not taken"))
		} else if err != nil {
			refuse(w, err)
		}
	})
}

const entryNotFound = "EntryNotFound"

func missing(code, format string, args ...any) error {
	return &origin.Error{Code: code, Cause: fmt.Sprintf(format, args...)}
}

// refuse is the one place where an error becomes the Hub's. An outage is never a 404,
// which the client would remember.
func refuse(w http.ResponseWriter, err error) {
	status := http.StatusBadGateway
	if e, ok := errors.AsType[*api.Error](err); ok {
		status = e.Status
	} else if e, ok := errors.AsType[*origin.Error](err); ok && e.Code != "" {
		if status = http.StatusNotFound; e.Code == origin.GatedRepo {
			status = http.StatusForbidden
		}
		w.Header().Set("X-Error-Code", e.Code)
	} else if ok && e.Busy {
		status = http.StatusTooManyRequests
		w.Header().Set("Retry-After", fmt.Sprint(1+int(e.After.Seconds())))
	}
	quoted := strconv.QuoteToASCII(err.Error())
	w.Header().Set("X-Error-Message", strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `'`))
	httpjson.Reply(w, nil, httpjson.Errorf(status, "%v", err))
}

func (s *Server) serve(w http.ResponseWriter, r *http.Request, c call) error {
	m, err := s.find(r.Context(), c)
	if err != nil {
		return err
	}
	w.Header().Set("X-Repo-Commit", m.commit())
	switch c.verb {
	case "revision":
		httpjson.Reply(w, m.info(c.repo), nil)
		return nil
	case "tree":
		return m.serveTree(w, r, c.path)
	}
	return s.serveFile(w, r, m, c.path)
}

// place gives the path under the mount that a repo's id stands for.
func (s *Server) place(id string) string {
	org, name, _ := strings.Cut(id, "/")
	for _, try := range []Alias{{id, ""}, {org, name}, {"*", id}} {
		if i := slices.IndexFunc(s.Aliases, func(a Alias) bool { return a.ID == try.ID }); i >= 0 {
			return path.Join(s.Aliases[i].Path, try.Path)
		}
	}
	return id
}

func (s *Server) find(ctx context.Context, c call) (repo, error) {
	name := s.place(c.repo)
	notFound := missing(origin.RepoNotFound, "there is no model %s that this token may read", name)
	if !access.Caller(ctx).May(tenant.Reader, name) {
		return repo{}, notFound
	}
	lookUp := func(name string) (m repo, absent bool, err error) {
		m.Snapshot, err = s.Store.Snapshot(ctx, name)
		_, absent = errors.AsType[*store.Refusal](err)
		return m, absent, err
	}
	atRevision := name + "@" + strings.ReplaceAll(c.revision, "/", "%2F")
	if c.revision != "main" {
		if m, absent, err := lookUp(atRevision); !absent {
			return m, err
		}
	}
	m, absent, err := lookUp(name)
	switch {
	case absent && c.revision == "main" && !strings.Contains(c.repo, "/"): // On a Hub, one with no organisation.
		m, absent, err = lookUp(atRevision)
	case err == nil && c.revision != "main" && c.revision != m.commit(): // An alias may name a revision itself.
		return m, missing(origin.RevisionNotFound, "%s has no revision %.100s here; it is neither current at the source, nor cached", name, c.revision)
	}
	if absent {
		return m, notFound
	}
	return m, err
}
