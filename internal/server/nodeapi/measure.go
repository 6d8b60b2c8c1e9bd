package nodeapi

// These routes serve `stoke bench`.

import (
	"net/http"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/server/access"
)

func (s *Server) files(r *http.Request) (api.Files, error) {
	name, err := s.name(r.Context(), tenant.Reader, r.URL.Query().Get("model"), true)
	if err != nil {
		return api.Files{}, err
	}
	c, err := s.Store.Checkpoint(r.Context(), name)
	return api.Files{Model: s.wire(c.Model), Dir: c.Dir, Files: wireFiles(c.Files, c.Weights)}, translate(err)
}

// wireFiles gives each file its role.
func wireFiles(files, weights []model.File) (out []api.File) {
	isWeights := map[string]bool{}
	for _, f := range weights {
		isWeights[f.Path] = true
	}
	for _, f := range files {
		file := api.File{Path: f.Path, Bytes: f.Size, Role: api.RoleOther}
		if isWeights[f.Path] {
			file.Role = api.RoleWeights
		} else if model.IsIndex(f.Path) {
			file.Role = api.RoleIndex
		}
		out = append(out, file)
	}
	return out
}

func (s *Server) fetches(r *http.Request) (api.Fetches, error) {
	out := api.Fetches{Fetches: []api.Fetch{}}
	for _, f := range s.Store.Fetches() {
		if access.Caller(r.Context()).May(tenant.Reader, f.Path) {
			out.Fetches = append(out.Fetches, api.Fetch{Path: f.Path, Offset: f.Offset, Bytes: f.Bytes, Start: f.Start, End: f.End})
		}
	}
	return out, nil
}

func (s *Server) dropPages(r *http.Request, req api.ModelRequest) (api.Model, error) {
	name, err := s.name(r.Context(), tenant.Operator, req.Model, true)
	if err != nil {
		return api.Model{}, err
	}
	m, err := s.Store.DropPages(r.Context(), name)
	return s.wire(m), translate(err)
}
