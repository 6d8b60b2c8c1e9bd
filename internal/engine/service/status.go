package service

// The calls that describe the node. A tenant's caller sees only the models that it may read.

import (
	"context"
	"iter"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/tenant"
)

var wholeNodeReader = tenant.Caller{{Role: tenant.Reader}}

// Ready fails while the keeper, and so the mount, has gone, or while the kubelet cannot make volumes.
func (s *Service) Ready() error {
	if err := s.opts.Daemon.Registered(); err != nil {
		return &Error{Unavailable, err.Error()}
	}
	if mount := s.opts.Daemon.Mount(); mount.Keeper != "" && mount.Mode == api.ModeNone {
		return &Error{Unavailable, mount.Reason}
	}
	return nil
}

// Figures is the status of the whole node, for its metrics.
func (s *Service) Figures() api.Status { return s.status(wholeNodeReader) }

// Status describes the node.
func (s *Service) Status(ctx context.Context, caller tenant.Caller) (api.Status, error) {
	if err := s.opts.ReserveList.take(ctx, residentsCost); err != nil {
		return api.Status{}, err
	}
	return s.status(caller), nil
}

func (s *Service) status(caller tenant.Caller) api.Status {
	residents := s.memory.Residents()
	status := s.opts.Daemon.Status()
	status.Activity = s.activity()
	status.GPUs = s.visibleGPUs(caller, residents)
	status.Residents = residentRows(caller, residents)
	status.Transfers = []api.Model{}
	status.Draining = s.store.IsDraining()
	models := s.summary(0)
	status.Cache.Models = countReadable(caller, models.names)
	status.Cache.Pinned = countReadable(caller, models.pinned)
	for _, m := range models.fetching {
		if caller.May(tenant.Reader, m.Name) {
			status.Transfers = append(status.Transfers, s.row(residencyOfOne(residents, m.Name), m))
		}
	}
	if !caller.Everywhere(tenant.Reader) {
		status.Sources = []api.Source{}
		status.Hints = nil
	}
	return status
}

func countReadable(caller tenant.Caller, names []string) (count int) {
	if caller.Everywhere(tenant.Reader) {
		return len(names)
	}
	for _, name := range names {
		if caller.May(tenant.Reader, name) {
			count++
		}
	}
	return count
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
func (s *Service) Residents(ctx context.Context, caller tenant.Caller) (api.Residents, error) {
	if err := s.opts.ReserveList.take(ctx, residentsCost); err != nil {
		return api.Residents{}, err
	}
	s.refreshGPUs(ctx)
	residents := s.memory.Residents()
	list := api.Residents{GPUs: s.visibleGPUs(caller, residents), Residents: residentRows(caller, residents)}
	list.NoGPUs = s.gpuWatch.reading().absent
	return list, nil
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

// Usage is an api.Usage whose rows are still to be made.
type Usage struct {
	Node, Since, Until string
	Rows               iter.Seq[api.TenantUsage]
}

// Usage sums the days asked for, for the caller's tenants.
func (s *Service) Usage(ctx context.Context, caller tenant.Caller, req api.UsageRequest) (Usage, error) {
	for _, day := range []string{req.Since, req.Until} {
		if _, err := time.Parse(time.DateOnly, day); day != "" && err != nil {
			return Usage{}, errorf(Invalid, "%.40q is not a day; write it like 2026-12-25", day)
		}
	}
	if err := s.opts.ReserveList.take(ctx, usageCost); err != nil {
		return Usage{}, err
	}
	var names []string
	for _, t := range s.opts.Tenants().Tenants {
		names = append(names, t.Name)
	}
	visible := func(name string) bool { return caller.In(tenant.Reader, name) }
	_ = s.opts.Ledger.Save() // What is reported is never lost in a crash. The meter reports a failure.
	report := s.opts.Ledger.Report(req, names, visible)
	return Usage{s.opts.Daemon.Status().Node, report.Since, report.Until, report.Rows}, nil
}
