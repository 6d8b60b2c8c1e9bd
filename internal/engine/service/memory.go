package service

// What happens to the memory tiers with no caller asking: the cache's verdicts, pressure on a
// GPU, and the hint service's orders.

import (
	"context"
	"math"
	"slices"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/util/backoff"
)

const (
	pressureEvery = 200 * time.Millisecond
	gpuHeadroom   = 20 // Idle models give way when less than this part of a GPU is free.
)

// condemn withdraws the arenas of a revision whose files were found wrong.
func (s *Service) condemn(name, revision string) {
	s.memory.Condemn(func(r gpuload.Resident) bool { return r.Model == name && r.Revision == revision })
}

func (s *Service) keepHeadroom(ctx context.Context) {
	if s.opts.Inventory.Absent() != "" {
		return
	}
	for backoff.Sleep(ctx, pressureEvery) {
		s.memory.Relieve(s.opts.Inventory, gpuHeadroom)
	}
}

// GiveWay starts to free the GPUs of idle models, for a pod that uses only those in keep.
func (s *Service) GiveWay(keep []string) {
	go s.memory.GiveWay(math.MaxInt64, func(r gpuload.Resident) bool { return !slices.Contains(keep, r.Model) })
}

func (s *Service) gpuQuota(name string) int64 {
	for _, t := range s.opts.Tenants().Tenants {
		if t.Name == name {
			return t.GPUQuota
		}
	}
	return 0
}

// gpus describes each device, with those of the residents that are on it.
func (s *Service) gpus(residents []gpuload.Resident) []api.GPU {
	list := []api.GPU{}
	for _, device := range s.opts.Inventory.Devices() {
		g := api.GPU{
			UUID: device.UUID, Name: device.Name, Kind: api.GPUWhole, TotalBytes: device.TotalBytes,
			FreeBytes: device.FreeBytes, PIDs: device.Processes, Utilization: device.Utilization,
		}
		if device.Slice {
			g.Kind = api.GPUSlice
		} else if s.opts.GPUSlots > 1 {
			g.Kind = api.GPUShared
			g.Slots = s.opts.GPUSlots
		}
		own := 0 // The daemon is one of the processes, and no replica.
		for _, r := range residents {
			if !gpuload.SameDevice(r.Device, g.UUID) || r.External {
				continue
			}
			own = 1
			if !r.Condemned {
				g.Resident = append(g.Resident, r.Model+"@"+r.Revision)
			}
			if r.Leases == 0 {
				g.IdleBytes += r.Bytes
			}
		}
		if device.Processes != nil {
			g.Processes = new(max(0, len(device.Processes)-own))
		}
		list = append(list, g)
	}
	return list
}
