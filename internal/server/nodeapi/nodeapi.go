// Package nodeapi is a daemon's control API. It only translates: requests into calls of the
// service, and the service's errors into statuses.
package nodeapi

import (
	"context"
	"errors"
	"net/http"

	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/server/metrics"
	"stoke.dev/stoke/internal/server/statuspage"
	"stoke.dev/stoke/internal/util/httpjson"
)

// A Server answers for one daemon.
type Server struct {
	Service *service.Service
	Guard   *access.Guard
	Metrics *metrics.Node
}

// Public gives the routes that may also be served over TCP.
func (s *Server) Public() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", httpjson.OK)
	mux.HandleFunc("GET /readyz", s.ready)
	mux.Handle(metrics.Route, s.Metrics.Handler(s.Service.WholeStatus))
	statuspage.Register(mux, statuspage.Node)
	s.handle(mux, tenant.Reader, map[string]http.HandlerFunc{
		"GET /v1/status":  get(s.status),
		"GET /v1/models":  get(s.models),
		"GET /v1/files":   get(s.files),
		"GET /v1/fetches": get(s.fetches),
		"GET /v1/gpu":     get(s.residents),
		"GET /v1/usage":   get(s.usage),
	})
	s.handle(mux, tenant.Operator, map[string]http.HandlerFunc{
		"POST /v1/pull":       s.pull,
		"POST /v1/pin":        post(s.Service.Pin),
		"POST /v1/unpin":      post(s.Service.Unpin),
		"POST /v1/evict":      post(s.Service.Evict),
		"POST /v1/verify":     post(s.Service.Verify),
		"POST /v1/drop-pages": post(s.Service.DropPages),
		"POST /v1/gpu/load":   post(s.Service.Load),
		"POST /v1/gpu/unload": post(s.Service.Unload),
	})
	return mux
}

// Control gives the routes of the Unix socket: also those that pass descriptors, or
// follow a local process.
func (s *Server) Control() http.Handler {
	mux := s.Public()
	s.handle(mux, tenant.Reader, map[string]http.HandlerFunc{
		"POST /v1/attach":  leasing(s.Service.Attach),
		"POST /v1/declare": leasing(s.Service.Declare),
	})
	s.handle(mux, tenant.Operator, map[string]http.HandlerFunc{
		"POST /v1/publish":     leasing(s.Service.Publish),
		"POST /v1/gpu/declare": post(s.Service.DeclareProcess),
	})
	return httpjson.Routes(mux)
}

func (s *Server) handle(mux *http.ServeMux, role tenant.Role, routes map[string]http.HandlerFunc) {
	for pattern, handler := range routes {
		mux.Handle(pattern, s.Guard.Require(role, handler))
	}
}

// A call is a method of the service.
type call[In, Out any] func(context.Context, tenant.Caller, In) (Out, error)

// on makes the call for a request that has been admitted.
func (c call[In, Out]) on(r *http.Request, in In) (Out, error) {
	out, err := c(r.Context(), access.Caller(r.Context()), in)
	return out, Translate(err)
}

func post[In, Out any](c call[In, Out]) http.HandlerFunc { return httpjson.Post(c.on) }

var statusOf = map[service.Kind]int{
	service.Invalid:      http.StatusBadRequest,
	service.Forbidden:    http.StatusForbidden,
	service.NotFound:     http.StatusNotFound,
	service.Conflict:     http.StatusConflict,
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
