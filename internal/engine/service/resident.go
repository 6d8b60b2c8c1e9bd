package service

// The calls that put weights in RAM or on a GPU, and take them out.

import (
	"cmp"
	"context"
	"path"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/engine/usage"
)

// Attach leases a checkpoint's arena, and loads it first if need be.
func (s *Service) Attach(ctx context.Context, caller tenant.Caller, req api.ResidentRequest) (*Lease, error) {
	request, err := s.request(ctx, caller, req)
	if err != nil {
		return nil, err
	}
	return s.attach(ctx, request)
}

func (s *Service) attach(ctx context.Context, request gpuload.Request) (*Lease, error) {
	asked := time.Now()
	lease, err := s.load(ctx, request)
	if err != nil {
		return nil, err
	}
	s.recordAttach(ctx, request, lease, asked)
	if lease.Warm { // Otherwise the store has counted the start, when its files were opened.
		s.opts.Ledger.Add(time.Now(), lease.Tenant, usage.Record{Starts: 1})
		if lease.Device == gpuload.Host {
			s.hostAttaches.Add(1)
		} else {
			s.gpuAttaches.Add(1)
		}
	}
	return &Lease{arena: lease}, nil
}

// Load makes a checkpoint resident, and keeps no lease on it.
func (s *Service) Load(ctx context.Context, caller tenant.Caller, req api.ResidentRequest) (api.Resident, error) {
	request, err := s.request(ctx, caller, req)
	if err != nil {
		return api.Resident{}, err
	}
	return s.loadAndLeave(ctx, request)
}

func (s *Service) loadAndLeave(ctx context.Context, request gpuload.Request) (api.Resident, error) {
	lease, err := s.load(ctx, request)
	if err != nil {
		return api.Resident{}, err
	}
	lease.Release()
	lease.Leases--
	return residentRow(lease.Resident), nil
}

func (s *Service) load(ctx context.Context, request gpuload.Request) (*gpuload.Lease, error) {
	if request.Slicing.Ranks > 1 {
		if err := s.roomForArena(request); err != nil {
			return nil, err
		}
	}
	if len(request.Slicing.Rules) > 0 {
		if err := s.opts.ReserveWork.take(ctx, rulesCost); err != nil {
			return nil, err
		}
	}
	lease, err := s.memory.Attach(ctx, request)
	return lease, classify(err)
}

// Publish leases an empty arena, which the caller fills with its own tensors and then commits.
func (s *Service) Publish(ctx context.Context, caller tenant.Caller, req api.ResidentRequest) (*Lease, error) {
	request, err := s.request(ctx, caller, req)
	if err != nil {
		return nil, err
	}
	if !caller.In(tenant.Operator, request.Tenant) {
		return nil, errorf(Forbidden, "only an operator of %s may publish for it", request.Tenant)
	}
	return s.publish(request, req.Tensors)
}

func (s *Service) publish(request gpuload.Request, given []api.Tensor) (*Lease, error) {
	table, err := tableOf(given)
	if err != nil {
		return nil, err
	}

	s.publishing.Lock()
	defer s.publishing.Unlock()
	if err := cmp.Or(s.roomForArena(request), s.roomForTableLocked(table)); err != nil {
		return nil, err
	}
	tensors := make([]gpuload.Tensor, len(given))
	for i, t := range given {
		tensors[i] = gpuload.Tensor(t)
	}
	lease, err := s.memory.Publish(request, tensors)
	if err != nil {
		return nil, classify(err)
	}
	s.tables[lease.Key] = table
	return &Lease{arena: lease}, nil
}

// Declare counts a model that the caller holds in its own memory as resident, while the lease lasts.
func (s *Service) Declare(ctx context.Context, caller tenant.Caller, req api.ResidentRequest) (*Lease, error) {
	request, err := s.request(ctx, caller, req)
	if err != nil {
		return nil, err
	}
	if !caller.Everywhere(tenant.Operator) {
		req.Bytes = plausibleBytes(request, req.Bytes)
	}
	return s.declare(request, req.Bytes)
}

// plausibleBytes bounds a declared size, which counts against every tenant's budget.
func plausibleBytes(request gpuload.Request, declared int64) int64 {
	return min(declared, 2*request.Checkpoint.Bytes+1<<20)
}

func (s *Service) declare(request gpuload.Request, bytes int64) (*Lease, error) {
	if err := s.roomForArena(request); err != nil {
		return nil, err
	}
	lease, err := s.memory.Declare(request, bytes)
	if err != nil {
		return nil, classify(err)
	}
	return &Lease{arena: lease}, nil
}

// Unload frees the named arenas of the tenants that the caller operates.
func (s *Service) Unload(ctx context.Context, caller tenant.Caller, req api.ResidentRequest) (api.Residents, error) {
	name, err := s.name(ctx, caller, tenant.Reader, req.Model)
	if err != nil {
		return api.Residents{}, err
	}
	freed, err := s.unload(name, req, func(r gpuload.Resident) bool { return caller.In(tenant.Operator, r.Tenant) })
	if err != nil {
		return api.Residents{}, err
	}
	return api.Residents{GPUs: s.visibleGPUs(caller, s.memory.Residents()), Residents: residentRows(caller, freed)}, nil
}

func (s *Service) unload(name string, req api.ResidentRequest, may func(gpuload.Resident) bool) ([]gpuload.Resident, error) {
	if err := checkResident(req); err != nil {
		return nil, err
	}
	freed, err := s.memory.Unload(req.Device, func(r gpuload.Resident) bool {
		sameVariant := req.Variant == "" || r.Variant == req.Variant
		return sameVariant && isNamed(r, name) && may(r)
	})
	if err != nil {
		return nil, classify(err)
	}
	if freed == nil {
		return nil, errorf(NotFound, "%s is not resident there; `stoke gpu ls` shows what is", name)
	}
	return freed, nil
}

// request finds the checkpoint, within the metadata TTL, so that an attach to a
// resident model asks nothing of the source.
func (s *Service) request(ctx context.Context, caller tenant.Caller, req api.ResidentRequest) (gpuload.Request, error) {
	if err := checkResident(req); err != nil {
		return gpuload.Request{}, err
	}
	name, err := s.name(ctx, caller, tenant.Reader, req.Model)
	if err != nil {
		return gpuload.Request{}, err
	}
	c, err := s.store.Attachable(ctx, name)
	if err != nil {
		return gpuload.Request{}, classify(err)
	}
	device := cmp.Or(req.Device, "cuda")
	// The kernel keeps a checkpoint in RAM from being changed, so all can share its owner's.
	payer := s.opts.Tenants().Owner(c.Name)
	if device != gpuload.Host || req.Variant != "" {
		payer = s.opts.Tenants().Acting(caller, c.Name)
	}
	return gpuload.Request{
		Checkpoint: s.loadable(c), Device: device, Variant: req.Variant, Slicing: slicingOf(req),
		Tenant: payer.Name, Priority: allowedPriority(caller, payer, req.Priority), DefaultPriority: payer.Priority,
	}, nil
}

// allowedPriority lets a tenant's callers lower the priority of its arenas, and nothing else.
func allowedPriority(caller tenant.Caller, payer *tenant.Tenant, asked *int) *int {
	switch {
	case asked == nil || caller.Everywhere(tenant.Operator):
		return asked
	case caller.In(tenant.Reader, payer.Name):
		return new(min(*asked, payer.Priority))
	}
	return nil
}

func slicingOf(req api.ResidentRequest) gpuload.Slicing {
	slicing := gpuload.Slicing{Rank: req.Rank, Ranks: req.Ranks}
	if req.Rules != nil { // An empty list cuts nothing, and no list means Llama's.
		slicing.Rules = make([]gpuload.Rule, len(req.Rules))
	}
	for i, rule := range req.Rules {
		slicing.Rules[i] = gpuload.Rule(rule)
	}
	return slicing
}

// loadable lets the memory tiers read a checkpoint from the store, at its revision.
func (s *Service) loadable(c store.Checkpoint) gpuload.Checkpoint {
	out := gpuload.Checkpoint{Model: c.Name, Revision: c.Revision, Name: c.Checkpoint, Bytes: c.TotalBytes, Content: c.Digest}
	for _, f := range c.Weights {
		out.Files = append(out.Files, f.Path)
	}
	out.Open = func(ctx context.Context, file string) (gpuload.File, error) {
		if c.Dir != c.Name { // The model is that one file.
			file = ""
		}
		return s.store.Open(ctx, path.Join(c.Name+"@"+c.Revision, file), "")
	}
	return out
}

// isNamed takes a model, a folder around it, a revision, or a file or folder of a
// checkpoint. It needs no source.
func isNamed(r gpuload.Resident, name string) bool {
	for _, root := range []string{r.Model, r.Model + "@" + r.Revision} {
		if model.Inside(root, name) {
			return true
		}
		file, inside := strings.CutPrefix(name, root+"/")
		if inside && (model.SameSet(file, r.Checkpoint) || model.Inside(r.Checkpoint, file)) {
			return true
		}
	}
	return false
}

func residentRow(r gpuload.Resident) api.Resident {
	return api.Resident{
		Model: r.Model, Revision: r.Revision, Variant: r.Variant, Tenant: shownTenant(r.Tenant), Device: r.Device, Bytes: r.Bytes,
		Leases: r.Leases, Priority: r.Priority, LastUsed: r.LastUsed, Loading: r.Loading, External: r.External, Condemned: r.Condemned,
		Namespace: r.Namespace,
	}
}

// residentRows leaves out the models that the caller may not read.
func residentRows(caller tenant.Caller, residents []gpuload.Resident) []api.Resident {
	rows := []api.Resident{}
	for _, r := range residents {
		if caller.May(tenant.Reader, r.Model) {
			rows = append(rows, residentRow(r))
		}
	}
	return rows
}
