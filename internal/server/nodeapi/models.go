package nodeapi

import (
	"net/http"
	"slices"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

// The routes that change what is cached.

func (s *Server) pin(r *http.Request, req api.ModelRequest) (api.Model, error) {
	name, err := s.name(r.Context(), tenant.Operator, req.Model, true)
	if err != nil {
		return api.Model{}, err
	}
	m, err := s.Store.Pin(r.Context(), name, req.All)
	return s.wire(m), translate(err)
}

func (s *Server) unpin(r *http.Request, req api.ModelRequest) (api.Model, error) {
	name, err := s.name(r.Context(), tenant.Operator, req.Model, true)
	if err != nil {
		return api.Model{}, err
	}
	m, err := s.Store.Unpin(r.Context(), name)
	return s.wire(m), translate(err)
}

func (s *Server) evict(r *http.Request, req api.ModelRequest) (api.Evicted, error) {
	name, err := s.name(r.Context(), tenant.Operator, req.Model, true)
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
	name, err := s.name(r.Context(), tenant.Operator, req.Model, false)
	if err != nil {
		return out, err
	}
	if name == "" && !access.Caller(r.Context()).Everywhere(tenant.Operator) {
		return out, httpjson.Errorf(http.StatusForbidden, "only the node's operator may verify every model; name one of your tenant's")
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
