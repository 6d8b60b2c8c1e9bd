package service

import (
	"context"
	"slices"
	"strings"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/store"
	"stoke.dev/stoke/internal/engine/tenant"
)

const startsCost = 512 * store.MaxStarts

// Starts gives the recent starts of a model, a revision or a folder, or of all that the caller may read. It asks no source.
// Who started a model is for its owner's callers alone.
func (s *Service) Starts(ctx context.Context, caller tenant.Caller, given string) ([]api.Start, error) {
	name, err := s.optionalPath(given)
	if err != nil {
		return nil, err
	}
	if err := s.opts.ReserveList.take(ctx, startsCost); err != nil {
		return nil, err
	}
	rows := slices.DeleteFunc(s.store.Starts(), func(row api.Start) bool {
		return !isStartOf(row, name) || !caller.May(tenant.Reader, row.Model)
	})
	for i := range rows {
		row := &rows[i]
		if !caller.In(tenant.Reader, s.opts.Tenants().Owner(row.Model).Name) {
			row.Readers = []api.Reader{}
		}
		if e := row.Evicted; e != nil && !caller.May(tenant.Reader, e.For) {
			row.Evicted = &api.Eviction{At: e.At, Reason: e.Reason}
		}
	}
	return rows, nil
}

func isStartOf(row api.Start, name string) bool {
	if name == "" || model.Inside(row.Model, name) || model.Inside(name, row.Model) {
		return true
	}
	digits, hasRevision := strings.CutPrefix(name, row.Model+"@")
	return hasRevision && strings.HasPrefix(row.Revision, digits)
}

func (s *Service) recordAttach(ctx context.Context, request gpuload.Request, lease *gpuload.Lease, asked time.Time) {
	c := request.Checkpoint
	attach := store.Attach{Model: c.Model, Revision: c.Revision, Checkpoint: c.Name, Asked: asked}
	if s.opts.Process != nil {
		user, pid := s.opts.Process(ctx)
		attach.By = &api.Reader{User: user, PID: pid, Namespace: request.Namespace}
	}
	switch {
	case lease.Warm && lease.Device == gpuload.Host:
		attach.Tier = api.TierMemory
	case lease.Warm:
		attach.Tier = api.TierGPU
	}
	s.store.Attached(attach)
}
