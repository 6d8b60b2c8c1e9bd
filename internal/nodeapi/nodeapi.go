// Package nodeapi is a daemon's control API. It turns requests into calls of the
// store, and the store's answers into the types of package api.
package nodeapi

import (
	"encoding/json"
	"errors"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/httpjson"
	"stoke.dev/stoke/internal/metrics"
	"stoke.dev/stoke/internal/store"
)

const progressEvery = 100 * time.Millisecond

// A Server answers for one daemon.
type Server struct {
	Store  *store.Store
	Memory *gpuload.Manager
	Status func() api.Status // All but what concerns models.
	Mounts []string          // The spellings of the mount point that may begin a model's name.
}

// Public gives the routes that may also be served over TCP. All but the health
// checks and metrics go through guard.
func (s *Server) Public(guard func(http.Handler) http.Handler) *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", httpjson.OK)
	mux.HandleFunc("GET /readyz", httpjson.OK)
	mux.Handle(metrics.Route, metrics.Node(s.status))
	mux.Handle("GET /v1/status", guard(httpjson.Get(func(*http.Request) (api.Status, error) { return s.status(), nil })))
	mux.Handle("GET /v1/models", guard(httpjson.Get(s.models)))
	return mux
}

// Control gives the routes of the Unix socket, which its permissions guard.
func (s *Server) Control() http.Handler {
	mux := s.Public(func(h http.Handler) http.Handler { return h })
	mux.Handle("GET /v1/files", httpjson.Get(s.files))
	mux.Handle("GET /v1/fetches", httpjson.Get(s.fetches))
	mux.Handle("POST /v1/drop-pages", httpjson.Post(s.dropPages))
	mux.HandleFunc("POST /v1/pull", s.pull)
	mux.Handle("POST /v1/pin", httpjson.Post(s.pin))
	mux.Handle("POST /v1/unpin", httpjson.Post(s.unpin))
	mux.Handle("POST /v1/evict", httpjson.Post(s.evict))
	mux.Handle("POST /v1/verify", httpjson.Post(s.verify))
	mux.Handle("GET /v1/gpu", httpjson.Get(s.residents))
	mux.Handle("POST /v1/gpu/load", httpjson.Post(s.load))
	mux.Handle("POST /v1/gpu/unload", httpjson.Post(s.unload))
	mux.Handle("POST /v1/gpu/declare", httpjson.Post(s.declareProcess))
	mux.Handle("POST /v1/attach", s.leasing(s.attach))
	mux.Handle("POST /v1/publish", s.leasing(s.publish))
	mux.Handle("POST /v1/declare", s.leasing(s.declare))
	return httpjson.Routes(mux)
}

// name gives a model's path under the mount, from any of the ways to write it.
func (s *Server) name(given string, required bool) (string, error) {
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
	store.Conflict: http.StatusConflict, store.NoSpace: http.StatusInsufficientStorage,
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
	} else if err != nil {
		return httpjson.Errorf(http.StatusBadGateway, "%v", err)
	}
	return nil
}

func (s *Server) wire(m store.Model) api.Model {
	return api.Model{
		Model: m.Name, Revision: m.Revision, Tier: s.tierOf(m), TotalBytes: m.TotalBytes, CachedBytes: m.CachedBytes, Pinned: m.Pinned,
		Checkpoint: m.Checkpoint, Volumes: m.Volumes, OpenFiles: m.OpenFiles, Fetching: m.Fetching, Outdated: m.Outdated, LastUsed: m.LastUsed,
	}
}

func (s *Server) status() api.Status {
	status := s.Status()
	status.Transfers, status.Residents = []api.Model{}, wireResidents(s.Memory.Residents())
	for _, m := range s.Store.Models() {
		if status.Cache.Models++; m.Pinned {
			status.Cache.Pinned++
		}
		if m.Fetching {
			status.Transfers = append(status.Transfers, s.wire(m))
		}
	}
	return status
}

func (s *Server) models(r *http.Request) (api.Models, error) {
	out := api.Models{Models: []api.Model{}}
	name, err := s.name(r.URL.Query().Get("model"), false)
	if err != nil {
		return out, err
	}
	models, err := s.Store.Describe(r.Context(), name)
	if name == "" {
		models = s.withResidents(models)
	}
	for _, m := range models {
		out.Models = append(out.Models, s.wire(m))
	}
	return out, translate(err)
}

var deviceOf = map[api.Tier]string{api.TierMemory: gpuload.Host, api.TierGPU: "cuda:0"}

// pull refuses with a status before it starts, and then streams a line of
// progress at a time.
func (s *Server) pull(w http.ResponseWriter, r *http.Request) {
	var req api.ModelRequest
	pull, err := s.startPull(w, r, &req)
	if err != nil {
		httpjson.Reply(w, nil, err)
		return
	}
	w.Header().Set("Content-Type", "application/x-ndjson")
	out := json.NewEncoder(w)
	for tick := time.Tick(progressEvery); ; {
		// A failed write means that the caller has gone, which ends the pull.
		_ = out.Encode(api.PullEvent{Model: s.wire(pull.Progress())})
		_ = http.NewResponseController(w).Flush()
		select {
		case <-tick:
		case <-pull.Done():
			if err = pull.Err(); err == nil && deviceOf[req.To] != "" {
				_, err = s.load(r, api.ResidentRequest{Model: req.Model, Device: deviceOf[req.To]})
			}
			last := api.PullEvent{Model: s.wire(pull.Progress()), Done: err == nil}
			if !last.Done {
				last.Error = err.Error()
			}
			_ = out.Encode(last)
			return
		}
	}
}

func (s *Server) startPull(w http.ResponseWriter, r *http.Request, req *api.ModelRequest) (*store.Pull, error) {
	if err := httpjson.Decode(w, r, req, httpjson.MaxRequest, true); err != nil {
		return nil, err
	}
	if device := deviceOf[req.To]; device != "" {
		if err := s.Memory.CheckDevice(device); err != nil {
			return nil, translate(err)
		}
	} else if req.To != "" && req.To != api.TierDisk {
		return nil, httpjson.Errorf(http.StatusBadRequest, "cannot pull to %q; name disk, memory or gpu", req.To)
	}
	name, err := s.name(req.Model, true)
	if err != nil {
		return nil, err
	}
	pull, err := s.Store.Pull(r.Context(), name, req.All, req.Pin)
	return pull, translate(err)
}

func (s *Server) pin(r *http.Request, req api.ModelRequest) (api.Model, error) {
	name, err := s.name(req.Model, true)
	if err != nil {
		return api.Model{}, err
	}
	m, err := s.Store.Pin(r.Context(), name, req.All)
	return s.wire(m), translate(err)
}

func (s *Server) unpin(r *http.Request, req api.ModelRequest) (api.Model, error) {
	name, err := s.name(req.Model, true)
	if err != nil {
		return api.Model{}, err
	}
	m, err := s.Store.Unpin(r.Context(), name)
	return s.wire(m), translate(err)
}

func (s *Server) evict(r *http.Request, req api.ModelRequest) (api.Evicted, error) {
	name, err := s.name(req.Model, true)
	if err != nil {
		return api.Evicted{}, err
	}
	named := func(r gpuload.Resident) bool { return isNamed(r, name) }
	if slices.ContainsFunc(s.Memory.Residents(), func(r gpuload.Resident) bool { return named(r) && r.Leases > 0 }) {
		return api.Evicted{}, httpjson.Errorf(http.StatusConflict, "%s is in use: a process is attached to it; end that process first", name)
	}
	m, freed, err := s.Store.Evict(r.Context(), name)
	if err == nil {
		_, err = s.Memory.Unload("", named)
	}
	return api.Evicted{Model: s.wire(m), FreedBytes: freed}, translate(err)
}

func (s *Server) verify(r *http.Request, req api.ModelRequest) (api.Verified, error) {
	out := api.Verified{Sound: true, Models: []api.Verdict{}}
	name, err := s.name(req.Model, false)
	if err != nil {
		return out, err
	}
	verdicts, err := s.Store.Verify(r.Context(), name)
	for _, v := range verdicts {
		verdict := api.Verdict{Model: v.Name, Revision: v.Revision, CheckedBytes: v.CheckedBytes, DamagedBytes: v.DamagedBytes}
		if v.Err != nil {
			out.Sound, verdict.Error = false, v.Err.Error()
		}
		out.Models = append(out.Models, verdict)
	}
	return out, translate(err)
}
