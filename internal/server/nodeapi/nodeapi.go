// Package nodeapi is a daemon's control API. It only translates: requests into calls of the
// service, and the service's errors into statuses.
package nodeapi

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/server/metrics"
	"stoke.dev/stoke/internal/server/statuspage"
	"stoke.dev/stoke/internal/util/httpjson"
	"stoke.dev/stoke/internal/util/limit"
)

// The most requests of one route that run at once.
const (
	maxScrapes = 4
	maxPulls   = 128
	maxSweeps  = 4 // Of those that go through the whole cache.
)

const scrapeWait = 5 * time.Second

// smallBody is a body that a person or a script writes.
var smallBody = access.Body{Bytes: 64 << 10, Items: 200, Growth: 6}

// A Server answers for one daemon.
type Server struct {
	guard   *access.Guard
	service *service.Service

	// Both listeners share these handlers, and so their turns.
	scrape, pull, verify, prune, drain http.Handler
}

// New returns a server.
func New(calls *service.Service, guard *access.Guard, figures *metrics.Node) *Server {
	s := &Server{guard: guard, service: calls}
	scrape := figures.Handler(calls.Figures)
	turns := limit.NewBudget(fmt.Sprintf("%d scrapes at once", maxScrapes), maxScrapes, scrapeWait)
	s.scrape = turns.Each(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		httpjson.LimitWrite(w)
		scrape.ServeHTTP(w, r)
	}))
	s.pull = access.AtOnce(maxPulls, "pulls", http.HandlerFunc(s.servePull))
	s.verify = access.AtOnce(maxSweeps, "verifications", post(calls.Verify))
	s.prune = access.AtOnce(maxSweeps, "prunings", post(calls.Prune))
	s.drain = access.AtOnce(maxSweeps, "drains", post(calls.Drain))
	return s
}

// Public gives the routes that may also be served over TCP.
func (s *Server) Public() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", httpjson.OK)
	mux.HandleFunc("GET /readyz", s.ready)
	mux.Handle(metrics.Route, s.scrape)
	statuspage.Register(mux, statuspage.Node)
	s.handle(mux, tenant.Reader, map[string]http.Handler{
		"GET /v1/status":   get(s.status),
		"GET /v1/models":   get(s.models),
		"GET /v1/contents": get(s.contents),
		"GET /v1/starts":   get(s.starts),
		"GET /v1/files":    get(s.files),
		"GET /v1/fetches":  get(s.fetches),
		"GET /v1/gpu":      get(s.residents),
		"GET /v1/usage":    get(s.usage),
	})
	s.handle(mux, tenant.Operator, map[string]http.Handler{
		"POST /v1/pull":       s.pull,
		"POST /v1/pin":        post(s.service.Pin),
		"POST /v1/unpin":      post(s.service.Unpin),
		"POST /v1/evict":      post(s.service.Evict),
		"POST /v1/use":        post(s.service.Use),
		"POST /v1/prune":      s.prune,
		"POST /v1/drain":      s.drain,
		"POST /v1/verify":     s.verify,
		"POST /v1/drop-pages": post(s.service.DropPages),
		"POST /v1/gpu/load":   post(s.service.Load),
		"POST /v1/gpu/unload": post(s.service.Unload),
	})
	return mux
}

// Control gives the routes of the Unix socket: also those that pass descriptors, or
// follow a local process.
func (s *Server) Control() http.Handler {
	mux := s.Public()
	s.handle(mux, tenant.Reader, map[string]http.Handler{
		"POST /v1/attach":  leasing(readSmall, s.service.Attach),
		"POST /v1/declare": leasing(readSmall, s.service.Declare),
	})
	s.handle(mux, tenant.Reader, s.runRoutes(""))
	s.handle(mux, tenant.Operator, map[string]http.Handler{
		"POST /v1/publish":     leasing(readPublish, s.service.Publish),
		"POST /v1/gpu/declare": post(s.service.DeclareProcess),
	})
	return httpjson.Routes(mux)
}

// Volume gives the routes of a volume's socket.
func (s *Server) Volume(volume string) http.Handler {
	pod := s.service.Pod(volume)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", httpjson.OK)
	mux.Handle("POST /v1/attach", leasing(readSmall, pod.Attach))
	mux.Handle("POST /v1/declare", leasing(readSmall, pod.Declare))
	mux.Handle("POST /v1/publish", leasing(readPublish, pod.Publish))
	mux.Handle("POST /v1/gpu/load", post(pod.Load))
	mux.Handle("POST /v1/gpu/unload", post(pod.Unload))
	for pattern, handler := range s.runRoutes(volume) {
		mux.Handle(pattern, handler)
	}
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		const text = "a volume's socket can only run, attach, publish, load and unload its model; use the daemon's own socket"
		httpjson.Reply(w, nil, httpjson.Errorf(http.StatusForbidden, text))
	})
	return s.guard.ForVolume(volume, mux)
}

func (s *Server) handle(mux *http.ServeMux, role tenant.Role, routes map[string]http.Handler) {
	for pattern, handler := range routes {
		mux.Handle(pattern, s.guard.Require(role, handler))
	}
}

// A call is a method of the service.
type call[In, Out any] func(context.Context, tenant.Caller, In) (Out, error)

// on makes the call for a request that has been admitted.
func (c call[In, Out]) on(r *http.Request, in In) (Out, error) {
	out, err := c(r.Context(), access.Caller(r.Context()), in)
	return out, Translate(err)
}

func readSmall[In any](w http.ResponseWriter, r *http.Request) (in In, err error) {
	err = smallBody.ReadJSON(w, r, &in, true)
	return in, err
}

func post[In, Out any](c call[In, Out]) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		in, err := readSmall[In](w, r)
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		out, err := c.on(r, in)
		httpjson.Reply(w, out, err)
	}
}

var statusOf = map[service.Kind]int{
	service.Invalid:      http.StatusBadRequest,
	service.Forbidden:    http.StatusForbidden,
	service.NotFound:     http.StatusNotFound,
	service.Conflict:     http.StatusConflict,
	service.TooLarge:     http.StatusRequestEntityTooLarge,
	service.Busy:         http.StatusTooManyRequests,
	service.NoSpace:      http.StatusInsufficientStorage,
	service.Unavailable:  http.StatusServiceUnavailable,
	service.SourceFailed: http.StatusBadGateway,
}

// Translate is the one place where an error of the service gets its status.
func Translate(err error) error {
	if refusal, ok := errors.AsType[*service.Error](err); ok {
		return httpjson.Errorf(statusOf[refusal.Kind], "%s", refusal.Text)
	}
	return err
}
