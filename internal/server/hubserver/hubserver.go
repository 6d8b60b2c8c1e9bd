// Package hubserver answers the download API of the Hugging Face Hub from the store, so
// that its clients work where no mount can be had.
//
// A repo is a model, from any source. Its commit is the Hub's own where it has one, and
// otherwise its revision. Nothing that would send a client elsewhere is passed on.
package hubserver

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

// A Server is safe for concurrent use.
type Server struct {
	store *store.Store
	guard *access.Guard
	repos Repos
	log   *slog.Logger

	memos     memos
	lookUps   chan struct{} // Has a value for each look-up of an id that is under way.
	downloads atomic.Int32
	labelling sync.Mutex // Held to parse a card and a config, which takes a hundred times their size.
}

// New returns a server.
func New(models *store.Store, guard *access.Guard, aliases []Alias, log *slog.Logger) *Server {
	return &Server{store: models, guard: guard, repos: Repos{models, aliases}, log: log, lookUps: make(chan struct{}, lookUpsInAll)}
}

// Before serves the Hub's routes, and leaves all others to next.
func (s *Server) Before(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c, ok := parse(r.URL.EscapedPath())
		if !ok || !c.takes(r.Method) {
			next.ServeHTTP(w, r)
			return
		}
		if s.guard.FromCluster(r) { // Clients hand their token to any HF_ENDPOINT, and to the code that they run.
			askForToken(w, r)
			return
		}
		err := s.guard.Admit(tenant.Reader, w, r, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			err := s.serve(w, r, c)
			if err != nil {
				refuse(w, err)
			}
		}))
		refusal, ok := errors.AsType[*api.Error](err)
		if ok && refusal.Status == http.StatusUnauthorized {
			askForToken(w, r)
		} else if err != nil {
			refuse(w, err)
		}
	})
}

func (s *Server) serve(w http.ResponseWriter, r *http.Request, c call) error {
	if c.verb == verbWhoami {
		return serveWhoami(w, r)
	}
	if err := cmp.Or(service.CheckName("revision", c.revision), service.CheckName("path", c.path)); err != nil {
		return httpjson.Errorf(http.StatusBadRequest, "%v", err)
	}
	m, err := s.find(r.Context(), c)
	if err != nil {
		return err
	}
	w.Header().Set("X-Repo-Commit", m.commit())
	switch c.verb {
	case verbInfo:
		return m.serveInfo(w, r)
	case verbRefs:
		return m.serveRefs(w)
	case verbCommits:
		return reply(w, []commit{m.lastCommit(m.modified())})
	case verbAuthCheck:
		return serveAuthCheck(w, c.path)
	case verbTree:
		return m.serveTree(w, r, c.path)
	case verbPathsInfo:
		return m.servePathsInfo(w, r)
	}
	return s.serveFile(w, r, m, c.path)
}

func reply(w http.ResponseWriter, v any) error {
	httpjson.Reply(w, v, nil)
	return nil
}

const entryNotFound = "EntryNotFound"

func missing(code, format string, args ...any) error {
	return &origin.Error{Code: code, Cause: fmt.Sprintf(format, args...)}
}

// refuse is the one place where an error becomes the Hub's. An outage is never a 404,
// which the client would remember.
func refuse(w http.ResponseWriter, err error) {
	ours, isOurs := errors.AsType[*api.Error](err)
	sources, isSources := errors.AsType[*origin.Error](err)
	status := http.StatusBadGateway
	switch {
	case isOurs:
		status = ours.Status
	case isConflict(err):
		status = http.StatusConflict
	case isSources && sources.Code == origin.GatedRepo:
		status = http.StatusForbidden
		w.Header().Set("X-Error-Code", sources.Code)
	case isSources && sources.Code != "":
		status = http.StatusNotFound
		w.Header().Set("X-Error-Code", sources.Code)
	case isSources && sources.Busy:
		status = http.StatusTooManyRequests
		if sources.Outage {
			status = http.StatusServiceUnavailable
		}
		if sources.After > 0 { // A client may wait out a stated delay without limit, so none is made up.
			w.Header().Set("Retry-After", fmt.Sprint(1+int(sources.After.Seconds())))
		}
	}
	quoted := strconv.QuoteToASCII(err.Error())
	w.Header().Set("X-Error-Message", strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `'`))
	httpjson.Reply(w, nil, httpjson.Errorf(status, "%v", err))
}
