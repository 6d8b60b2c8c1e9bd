package service

// What happens to the memory tiers with no caller asking: the cache's verdicts, and the hint
// service's orders.

import (
	"context"
	"math"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
)

// condemn withdraws the arenas of a revision whose files were found wrong.
func (s *Service) condemn(name, revision string) {
	s.memory.Condemn(func(r gpuload.Resident) bool { return r.Model == name && r.Revision == revision })
}

// GiveWay starts to free the GPUs of idle models, for a pod of a namespace that attaches to those in keep.
func (s *Service) GiveWay(keep []string, namespace string) {
	go func() {
		// These go at once, since a look at the others may have to ask their source.
		s.memory.GiveWay(math.MaxInt64, func(r gpuload.Resident) bool {
			return r.Namespace != "" && r.Namespace != namespace || !slices.Contains(keep, r.Model)
		})
		for _, name := range keep {
			s.giveWayWithin(name, namespace)
		}
	}()
}

// giveWayWithin frees the GPUs of those copies of a model that an attach would not get. If the
// name does not say which that is, as with several checkpoints in one folder, all stay.
func (s *Service) giveWayWithin(name, namespace string) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	request, err := s.request(ctx, s.callerOf(namespace), api.ResidentRequest{Model: name})
	if err != nil {
		return
	}
	s.memory.GiveWay(math.MaxInt64, func(r gpuload.Resident) bool { return r.Model == name && !isFor(request, r) })
}

// isFor reports whether an arena has the request's weights, for its tenant.
func isFor(request gpuload.Request, r gpuload.Resident) bool {
	c := request.Checkpoint
	sameWeights := r.Revision == c.Revision || r.Content != "" && r.Content == c.Content
	return sameWeights && r.Tenant == request.Tenant
}

func (s *Service) gpuQuota(name string) int64 {
	for _, t := range s.opts.Tenants().Tenants {
		if t.Name == name {
			return t.GPUQuota
		}
	}
	return 0
}
