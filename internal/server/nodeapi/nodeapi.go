// Package nodeapi is a daemon's control API. It turns requests into calls of the
// store, and the store's answers into the types of package api.
package nodeapi

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync/atomic"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/engine/usage"
	"stoke.dev/stoke/internal/origin"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/server/metrics"
	"stoke.dev/stoke/internal/server/statuspage"
	"stoke.dev/stoke/internal/util/httpjson"
)

// A Server answers for one daemon.
type Server struct {
	Store   *store.Store
	Memory  *gpuload.Manager
	Guard   *access.Guard
	Ledger  *usage.Ledger
	Metrics *metrics.Node
	Status  func() api.Status // All but what concerns models.
	Mounts  []string          // The spellings of the mount point that may begin a model's name.

	hostAttaches, gpuAttaches atomic.Int64
}

// Public gives the routes that may also be served over TCP.
func (s *Server) Public() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", httpjson.OK)
	mux.HandleFunc("GET /readyz", s.ready)
	mux.Handle(metrics.Route, s.Metrics.Handler(func() api.Status { return s.status(tenant.Caller{{Role: tenant.Reader}}) }))
	statuspage.Register(mux, statuspage.Node)
	s.handle(mux, tenant.Reader, map[string]http.HandlerFunc{
		"GET /v1/status": httpjson.Get(func(r *http.Request) (api.Status, error) { return s.status(access.Caller(r.Context())), nil }),
		"GET /v1/models": httpjson.Get(s.models), "GET /v1/files": httpjson.Get(s.files), "GET /v1/fetches": httpjson.Get(s.fetches),
		"GET /v1/gpu": httpjson.Get(s.residents), "GET /v1/usage": httpjson.Get(s.usage),
	})
	s.handle(mux, tenant.Operator, map[string]http.HandlerFunc{
		"POST /v1/pull": s.pull, "POST /v1/pin": httpjson.Post(s.pin), "POST /v1/unpin": httpjson.Post(s.unpin),
		"POST /v1/evict": httpjson.Post(s.evict), "POST /v1/verify": httpjson.Post(s.verify), "POST /v1/drop-pages": httpjson.Post(s.dropPages),
		"POST /v1/gpu/load": httpjson.Post(s.load), "POST /v1/gpu/unload": httpjson.Post(s.unload),
	})
	return mux
}

func (s *Server) handle(mux *http.ServeMux, role tenant.Role, routes map[string]http.HandlerFunc) {
	for pattern, handler := range routes {
		mux.Handle(pattern, s.Guard.Require(role, handler))
	}
}

// Control gives the routes of the Unix socket: also those that pass descriptors, or
// follow a local process.
func (s *Server) Control() http.Handler {
	mux := s.Public()
	s.handle(mux, tenant.Reader, map[string]http.HandlerFunc{"POST /v1/attach": s.leasing(s.attach), "POST /v1/declare": s.leasing(s.declare)})
	s.handle(mux, tenant.Operator, map[string]http.HandlerFunc{"POST /v1/publish": s.leasing(s.publish), "POST /v1/gpu/declare": httpjson.Post(s.declareProcess)})
	return httpjson.Routes(mux)
}

// name is path, if the request's caller has the role there.
func (s *Server) name(ctx context.Context, role tenant.Role, given string, required bool) (string, error) {
	name, err := s.path(given, required)
	if err == nil && name != "" {
		err = s.allow(ctx, access.Caller(ctx), role, name)
	}
	return name, err
}

// allow judges the whole model, which may reach above the name, but only after the name:
// a stranger must not learn what exists.
func (s *Server) allow(ctx context.Context, caller tenant.Caller, role tenant.Role, name string) error {
	if caller.Everywhere(role) || caller.May(role, name) && caller.May(role, s.Store.ModelOf(ctx, name)) {
		return nil
	}
	verb := map[tenant.Role]string{tenant.Reader: "read", tenant.Operator: "change"}[role]
	return httpjson.Errorf(http.StatusForbidden, "this caller's tenant may not %s %s; name a model that lies wholly under its prefixes", verb, name)
}

// path gives a model's path under the mount, from any of the ways to write it.
func (s *Server) path(given string, required bool) (string, error) {
	if slices.Contains(strings.Split(given, "/"), "..") {
		return "", httpjson.Errorf(http.StatusBadRequest, "the model name %q has a \"..\"; give its path under the mount", given)
	}
	name := path.Clean(given)
	if path.IsAbs(name) {
		i := slices.IndexFunc(s.Mounts, func(mount string) bool { return strings.HasPrefix(name+"/", mount+"/") })
		if i < 0 {
			return "", httpjson.Errorf(http.StatusBadRequest, "%s is not under the mount %s; give the model's path under it", given, s.Mounts[0])
		}
		name = name[len(s.Mounts[i]):]
	}
	if name = path.Join("/", name)[1:]; name == "" && required {
		return "", httpjson.Errorf(http.StatusBadRequest, "no model is named; give its path under the mount, like llama/3.1-8b")
	}
	return name, nil
}

var statusOf = map[store.Kind]int{
	store.NotFound: http.StatusNotFound, store.Invalid: http.StatusBadRequest, store.Ambiguous: http.StatusBadRequest,
	store.Conflict: http.StatusConflict, store.NoSpace: http.StatusInsufficientStorage, store.Unsettled: http.StatusServiceUnavailable,
	store.Incomplete: http.StatusBadGateway,
}

var statusOfMemory = map[gpuload.Kind]int{
	gpuload.NotFound: http.StatusNotFound, gpuload.Invalid: http.StatusBadRequest,
	gpuload.Conflict: http.StatusConflict, gpuload.NoRoom: http.StatusInsufficientStorage,
}

// translate gives an error of the store's, or of the memory tiers', its status.
func translate(err error) error {
	if refusal, ok := errors.AsType[*store.Refusal](err); ok {
		return httpjson.Errorf(statusOf[refusal.Kind], "%s", refusal.Text)
	} else if refusal, ok := errors.AsType[*gpuload.Error](err); ok {
		return httpjson.Errorf(statusOfMemory[refusal.Kind], "%s", refusal.Text)
	} else if e, ok := errors.AsType[*origin.Error](err); ok && errors.Is(e, fs.ErrNotExist) {
		return httpjson.Errorf(http.StatusNotFound, "%v", err)
	} else if err != nil {
		return httpjson.Errorf(http.StatusBadGateway, "%v", err)
	}
	return nil
}
