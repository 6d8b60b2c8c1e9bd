package nodeapi

import (
	"cmp"
	"context"
	"net/http"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

// request finds the checkpoint, within the metadata TTL, so that an attach to a
// resident model asks nothing of the source.
func (s *Server) request(ctx context.Context, role tenant.Role, req api.ResidentRequest) (gpuload.Request, error) {
	name, err := s.name(ctx, role, req.Model, true)
	if err != nil {
		return gpuload.Request{}, err
	}
	c, err := s.Store.Attachable(ctx, name)
	out := gpuload.Request{
		Device: cmp.Or(req.Device, "cuda"), Variant: req.Variant, Priority: req.Priority, Slicing: gpuload.Slicing{Rank: req.Rank, Ranks: req.Ranks},
		Checkpoint: gpuload.Checkpoint{Model: c.Name, Revision: c.Revision, Name: c.Checkpoint, Bytes: c.TotalBytes, Content: c.Digest},
	}
	// The kernel keeps a checkpoint in RAM from being changed, so all can share its owner's.
	caller, payer := access.Caller(ctx), s.Guard.Tenants().Owner(c.Name)
	if out.Device != gpuload.Host || req.Variant != "" {
		payer = s.Guard.Tenants().Acting(caller, c.Name)
	}
	out.Tenant, out.DefaultPriority = payer.Name, payer.Priority
	if req.Priority != nil && !caller.Everywhere(tenant.Operator) {
		if out.Priority = new(min(*req.Priority, payer.Priority)); !caller.In(tenant.Reader, payer.Name) {
			out.Priority = nil
		}
	}
	if req.Rules != nil {
		out.Slicing.Rules = []gpuload.Rule{}
	}
	for _, rule := range req.Rules {
		out.Slicing.Rules = append(out.Slicing.Rules, gpuload.Rule(rule))
	}
	for _, f := range c.Weights {
		out.Checkpoint.Files = append(out.Checkpoint.Files, f.Path)
	}
	out.Checkpoint.Open = func(ctx context.Context, file string) (gpuload.File, error) {
		if c.Dir != c.Name { // The model is that one file.
			file = ""
		}
		return s.Store.Open(ctx, path.Join(c.Name+"@"+c.Revision, file), "")
	}
	return out, translate(err)
}

func wireResident(r gpuload.Resident) api.Resident {
	return api.Resident{
		Model: r.Model, Revision: r.Revision, Variant: r.Variant, Tenant: shown(r.Tenant), Device: r.Device, Bytes: r.Bytes, Leases: r.Leases,
		Priority: r.Priority, LastUsed: r.LastUsed, Loading: r.Loading, External: r.External, Condemned: r.Condemned,
	}
}

func wireResidents(caller tenant.Caller, list []gpuload.Resident) []api.Resident {
	out := []api.Resident{}
	for _, r := range list {
		if caller.May(tenant.Reader, r.Model) {
			out = append(out, wireResident(r))
		}
	}
	return out
}

func (s *Server) residents(r *http.Request) (api.Residents, error) {
	status := s.status(access.Caller(r.Context()))
	return api.Residents{GPUs: status.GPUs, Residents: status.Residents}, nil
}

func (s *Server) load(r *http.Request, req api.ResidentRequest) (api.Resident, error) {
	lease, err := s.leaseOf(r.Context(), req)
	if err != nil {
		return api.Resident{}, err
	}
	lease.Release()
	lease.Leases--
	return wireResident(lease.Resident), nil
}

func (s *Server) leaseOf(ctx context.Context, req api.ResidentRequest) (*gpuload.Lease, error) {
	request, err := s.request(ctx, tenant.Reader, req)
	if err != nil {
		return nil, err
	}
	lease, err := s.Memory.Attach(ctx, request)
	return lease, translate(err)
}

func (s *Server) unload(from *http.Request, req api.ResidentRequest) (api.Residents, error) {
	caller := access.Caller(from.Context())
	name, err := s.name(from.Context(), tenant.Reader, req.Model, true)
	if err != nil {
		return api.Residents{}, err
	}
	freed, err := s.Memory.Unload(req.Device, func(r gpuload.Resident) bool {
		return isNamed(r, name) && caller.In(tenant.Operator, r.Tenant) && (req.Variant == "" || r.Variant == req.Variant)
	})
	if err == nil && freed == nil {
		return api.Residents{}, httpjson.Errorf(http.StatusNotFound, "%s is not resident there; `stoke gpu ls` shows what is", name)
	}
	return api.Residents{GPUs: s.status(caller).GPUs, Residents: wireResidents(caller, freed)}, translate(err)
}

// isNamed takes a model, a folder around it, a revision, or a file or folder of a
// checkpoint. It needs no source.
func isNamed(r gpuload.Resident, name string) bool {
	for _, root := range []string{r.Model, r.Model + "@" + r.Revision} {
		file, inside := strings.CutPrefix(name, root+"/")
		if model.Inside(root, name) || inside && (model.SameSet(file, r.Checkpoint) || model.Inside(r.Checkpoint, file)) {
			return true
		}
	}
	return false
}

// withResidents adds the models whose files have left the cache, but are in memory.
func (s *Server) withResidents(models []store.Model) []store.Model {
	for _, r := range s.Memory.Residents() {
		if !r.Loading && !r.Condemned && !slices.ContainsFunc(models, func(m store.Model) bool { return m.Name == r.Model }) {
			models = append(models, store.Model{Name: r.Model, Revision: r.Revision, Checkpoint: r.Checkpoint, TotalBytes: r.Bytes})
		}
	}
	return models
}

func (s *Server) tierOf(m store.Model) api.Tier {
	tier := api.TierNone
	if m.Complete {
		tier = api.TierDisk
	} else if m.CachedBytes > 0 {
		tier = api.TierPartial
	}
	for _, r := range s.Memory.Residents() {
		sameWeights := r.Revision == m.Revision || r.Content != "" && r.Content == m.Digest
		if r.Model == m.Name && sameWeights && !r.Loading && !r.Condemned && (r.Checkpoint == "" || r.Checkpoint == m.Checkpoint) {
			if tier = api.TierMemory; r.Device != gpuload.Host {
				return api.TierGPU
			}
		}
	}
	return tier
}
