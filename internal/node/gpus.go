package node

import (
	"context"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
)

const (
	pressureEvery = 200 * time.Millisecond
	gpuHeadroom   = 20 // Idle models give way when less than this part of a GPU is free.
)

func (d *daemon) startMemory() {
	var system unix.Sysinfo_t
	_ = unix.Sysinfo(&system) // It fails only for a bad pointer.
	d.memory = gpuload.New(gpuload.Options{
		HostBudget: d.MemorySize.Of(int64(system.Totalram) * int64(system.Unit)), GPUBudget: d.GPUMemory.Of, GPUQuota: d.gpuQuota, Changed: d.store.Notify, Log: d.Log,
	})
	d.store.OnCondemned(func(name, revision string) {
		d.memory.Condemn(func(r gpuload.Resident) bool { return r.Model == name && r.Revision == revision })
	})
	if d.inventory.Absent() == "" {
		ctx, cancel := context.WithCancel(context.Background())
		d.onStop(func() error { cancel(); return nil })
		go func() {
			for ; ctx.Err() == nil; time.Sleep(pressureEvery) {
				d.memory.Relieve(d.inventory, gpuHeadroom)
			}
		}()
	}
}

// giveWay frees the GPUs of idle models for a pod that does not use them.
func (d *daemon) giveWay(keep []string) {
	go d.memory.GiveWay(math.MaxInt64, func(r gpuload.Resident) bool { return !slices.Contains(keep, r.Model) })
}

func (d *daemon) gpus() []api.GPU {
	list, residents := []api.GPU{}, d.memory.Residents()
	for _, device := range d.inventory.Devices() {
		g := api.GPU{
			UUID: device.UUID, Name: device.Name, Kind: api.GPUWhole, TotalBytes: device.TotalBytes,
			FreeBytes: device.FreeBytes, PIDs: device.Processes, Utilization: device.Utilization,
		}
		if device.Slice {
			g.Kind = api.GPUSlice
		} else if d.GPUSlots > 1 {
			g.Kind, g.Slots = api.GPUShared, d.GPUSlots
		}
		own := 0 // The daemon is one of the processes, and no replica.
		for _, r := range residents {
			if gpuload.SameDevice(r.Device, g.UUID) && !r.External {
				own = 1
				if !r.Condemned {
					g.Resident = append(g.Resident, r.Model+"@"+r.Revision)
				}
				if r.Leases == 0 {
					g.IdleBytes += r.Bytes
				}
			}
		}
		if device.Processes != nil {
			g.Processes = new(max(0, len(device.Processes)-own))
		}
		list = append(list, g)
	}
	return list
}
