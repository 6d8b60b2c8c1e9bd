package service

// The calls that change what is cached. Pull has a file of its own.

import (
	"context"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
)

// Pin keeps a model from eviction.
func (s *Service) Pin(ctx context.Context, caller tenant.Caller, req api.ModelRequest) (api.Model, error) {
	name, err := s.name(ctx, caller, tenant.Operator, req.Model)
	if err != nil {
		return api.Model{}, err
	}
	m, err := s.store.Pin(ctx, name, req.All)
	return s.describe(m), classify(err)
}

// Unpin releases a model's pins.
func (s *Service) Unpin(ctx context.Context, caller tenant.Caller, req api.ModelRequest) (api.Model, error) {
	name, err := s.name(ctx, caller, tenant.Operator, req.Model)
	if err != nil {
		return api.Model{}, err
	}
	m, err := s.store.Unpin(ctx, name)
	return s.describe(m), classify(err)
}

// Evict removes a model from the disk and from memory. It refuses one that is in use in either.
func (s *Service) Evict(ctx context.Context, caller tenant.Caller, req api.ModelRequest) (api.Evicted, error) {
	name, err := s.name(ctx, caller, tenant.Operator, req.Model)
	if err != nil {
		return api.Evicted{}, err
	}
	if req.StartCaches {
		m, freed, err := s.store.EvictStartCaches(ctx, name)
		return api.Evicted{Model: s.describe(m), FreedBytes: freed}, classify(err)
	}
	named := func(r gpuload.Resident) bool { return isNamed(r, name) }
	attached := func(r gpuload.Resident) bool { return named(r) && r.Leases > 0 }
	if slices.ContainsFunc(s.memory.Residents(), attached) {
		return api.Evicted{}, errorf(Conflict, "%s is in use: a process is attached to it; end that process first", name)
	}
	m, freed, err := s.store.Evict(ctx, name)
	if err == nil {
		_, err = s.memory.Unload("", named)
	}
	return api.Evicted{Model: s.describe(m), FreedBytes: freed}, classify(err)
}

// Use makes a plain name mean one revision, or follow its source again.
func (s *Service) Use(ctx context.Context, caller tenant.Caller, req api.UseRequest) (api.Model, error) {
	name, err := s.name(ctx, caller, tenant.Operator, req.Model)
	if err != nil {
		return api.Model{}, err
	}
	use := s.store.Use
	if req.Latest {
		use = s.store.UseLatest
	}
	m, err := use(ctx, name)
	return s.describe(m), classify(err)
}

// Prune removes what is outdated or unused, of the tenants that the caller operates.
func (s *Service) Prune(ctx context.Context, caller tenant.Caller, req api.PruneRequest) (api.Pruned, error) {
	how := store.Pruning{
		DryRun: req.DryRun, Orphans: caller.Everywhere(tenant.Operator),
		May: func(owner string) bool { return caller.In(tenant.Operator, owner) },
	}
	if unused := req.UnusedSeconds; unused != nil {
		if *unused < 0 || *unused > 1e9 {
			return api.Pruned{}, errorf(Invalid, "unused_seconds must be from 0 to 1e9")
		}
		how.UnusedSince = time.Now().Add(-time.Duration(*unused * float64(time.Second)))
	}
	if err := s.opts.ReserveList.take(ctx, 4*s.listCost("")); err != nil {
		return api.Pruned{}, err
	}
	return s.store.Prune(how), nil
}

// Verify hashes the cached bytes of one model, or of all if none is named, and repairs them.
func (s *Service) Verify(ctx context.Context, caller tenant.Caller, req api.ModelRequest) (api.Verified, error) {
	name, err := s.optionalName(ctx, caller, tenant.Operator, req.Model)
	if err != nil {
		return api.Verified{}, err
	}
	if name == "" && !caller.Everywhere(tenant.Operator) {
		return api.Verified{}, errorf(Forbidden, "only the node's operator may verify every model; name one of your tenant's")
	}
	verdicts, err := s.store.Verify(ctx, name)
	out := api.Verified{Sound: true, Models: []api.Verdict{}}
	for _, v := range verdicts {
		verdict := api.Verdict{Model: v.Name, Revision: v.Revision, CheckedBytes: v.CheckedBytes, DamagedBytes: v.DamagedBytes}
		if v.Err != nil {
			out.Sound = false
			verdict.Error = v.Err.Error()
		}
		out.Models = append(out.Models, verdict)
	}
	return out, classify(err)
}

// DropPages removes a model's files from the page cache, so that the benchmark can time the disk.
func (s *Service) DropPages(ctx context.Context, caller tenant.Caller, req api.ModelRequest) (api.Model, error) {
	name, err := s.name(ctx, caller, tenant.Operator, req.Model)
	if err != nil {
		return api.Model{}, err
	}
	m, err := s.store.DropPages(ctx, name)
	return s.describe(m), classify(err)
}
