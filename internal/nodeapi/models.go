package nodeapi

import (
	"encoding/json"
	"net/http"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/access"
	"stoke.dev/stoke/internal/httpjson"
	"stoke.dev/stoke/internal/store"
	"stoke.dev/stoke/internal/tenant"
)

// The routes that change what is cached.

const progressEvery = 100 * time.Millisecond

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
			_ = s.Ledger.Save() // The meter reports a failure.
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
	name, err := s.name(r.Context(), tenant.Operator, req.Model, true)
	if err != nil {
		return nil, err
	}
	pull, err := s.Store.Pull(r.Context(), name, req.All, req.Pin)
	return pull, translate(err)
}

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
