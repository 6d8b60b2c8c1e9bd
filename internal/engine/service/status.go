package service

// The calls that describe the node. A tenant's caller sees only the models that it may read.

import (
	"context"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/tenant"
)

var wholeNodeReader = tenant.Caller{{Role: tenant.Reader}}

// Ready fails while the keeper, and so the mount, has gone.
func (s *Service) Ready() error {
	if mount := s.opts.Daemon.Mount(); mount.Keeper != "" && mount.Mode == api.ModeNone {
		return &Error{Unavailable, mount.Reason}
	}
	return nil
}

// WholeStatus is Status for a reader of the whole node.
func (s *Service) WholeStatus() api.Status { return s.Status(wholeNodeReader) }

// Status describes the node.
func (s *Service) Status(caller tenant.Caller) api.Status {
	residents := s.memory.Residents()
	status := s.opts.Daemon.Status()
	status.Activity = s.activity()
	status.GPUs = s.visibleGPUs(caller, residents)
	status.Residents = residentRows(caller, residents)
	status.Transfers = []api.Model{}
	in := residencyOf(residents)
	for _, m := range readable(caller, s.store.Models()) {
		status.Cache.Models++
		if m.Pinned {
			status.Cache.Pinned++
		}
		if m.Fetching {
			status.Transfers = append(status.Transfers, s.row(in, m))
		}
	}
	if !caller.Everywhere(tenant.Reader) {
		status.Sources = []api.Source{}
		status.Hints = nil
	}
	return status
}

func (s *Service) activity() api.Activity {
	a := s.store.Activity()
	return api.Activity{
		Opens: map[api.Tier]int64{
			api.TierGPU: s.gpuAttaches.Load(), api.TierMemory: s.hostAttaches.Load(),
			api.TierDisk: a.CompleteOpens, api.TierPartial: a.PartialOpens, api.TierNone: a.EmptyOpens,
		},
		BlockedSeconds: a.Blocked.Seconds(), ReadErrors: a.ReadErrors, Evictions: a.Evictions, EvictedBytes: a.EvictedBytes,
		ScrubbedBytes: a.ScrubbedBytes, DamagedBytes: a.DamagedBytes, ChecksumFailures: a.ChecksumFailures,
	}
}

// Residents lists the GPUs, and the arenas on them and in RAM.
func (s *Service) Residents(caller tenant.Caller) api.Residents {
	residents := s.memory.Residents()
	return api.Residents{GPUs: s.visibleGPUs(caller, residents), Residents: residentRows(caller, residents)}
}

// visibleGPUs is gpus, without what would tell a tenant about the others.
func (s *Service) visibleGPUs(caller tenant.Caller, residents []gpuload.Resident) []api.GPU {
	gpus := s.gpus(residents)
	if caller.Everywhere(tenant.Reader) {
		return gpus
	}
	for i, g := range gpus {
		gpus[i].PIDs = nil
		gpus[i].Resident = slices.DeleteFunc(g.Resident, func(name string) bool { return !caller.May(tenant.Reader, name) })
	}
	return gpus
}

// Usage sums the days asked for, for the caller's tenants.
func (s *Service) Usage(_ context.Context, caller tenant.Caller, req api.UsageRequest) (api.Usage, error) {
	for _, day := range []string{req.Since, req.Until} {
		if _, err := time.Parse(time.DateOnly, day); day != "" && err != nil {
			return api.Usage{}, errorf(Invalid, "%.40q is not a day; write it like 2026-12-25", day)
		}
	}
	var names []string
	for _, t := range s.opts.Tenants().Tenants {
		names = append(names, t.Name)
	}
	visible := func(name string) bool { return caller.In(tenant.Reader, name) }
	_ = s.opts.Ledger.Save() // What is reported is never lost in a crash. The meter reports a failure.
	out := s.opts.Ledger.Report(req, names, visible)
	out.Node = s.opts.Daemon.Status().Node
	return out, nil
}
