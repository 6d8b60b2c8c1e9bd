package service

// The GPUs are read in the background, so that no probe, volume or report waits for the driver.

import (
	"context"
	"slices"
	"sync"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
)

const (
	readEvery     = 15 * time.Second // While no GPU has an arena. The driver is let go in between.
	readHeldEvery = 2 * time.Second
	freshFor      = time.Second
	freshWait     = 5 * time.Second // How long a list of the GPUs waits for a new reading.

	pressureEvery = 200 * time.Millisecond
	gpuHeadroom   = 20 // Idle models give way when less than this part of a GPU is free.
)

// A gpuReading never changes.
type gpuReading struct {
	devices  []gpuload.Device
	absent   string // Why there are none, if that is known.
	made     time.Time
	replaced chan struct{}
}

type gpuWatch struct {
	wanted        chan struct{} // Has a value when a caller waits for a reading.
	arenasChanged chan struct{}

	mu     sync.Mutex // Guards latest.
	latest *gpuReading
}

func newGPUWatch() *gpuWatch {
	first := &gpuReading{absent: "the NVIDIA driver has not answered yet", replaced: make(chan struct{})}
	return &gpuWatch{wanted: make(chan struct{}, 1), arenasChanged: make(chan struct{}, 1), latest: first}
}

func raise(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

func (w *gpuWatch) reading() *gpuReading {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.latest
}

func (w *gpuWatch) record(devices []gpuload.Device, absent string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	close(w.latest.replaced)
	w.latest = &gpuReading{devices, absent, time.Now(), make(chan struct{})}
}

// refreshGPUs waits a while for a new reading.
func (s *Service) refreshGPUs(ctx context.Context) {
	latest := s.gpuWatch.reading()
	if s.opts.NoGPUs != nil || time.Since(latest.made) < freshFor {
		return
	}
	raise(s.gpuWatch.wanted)
	select {
	case <-latest.replaced:
	case <-time.After(freshWait):
	case <-ctx.Done():
	}
}

// watchGPUs opens the driver afresh for each reading, so one that comes late or is replaced is found.
func (s *Service) watchGPUs(ctx context.Context) {
	for ctx.Err() == nil {
		wasHolding := s.holdsAGPU()
		inventory := gpuload.OpenInventory()
		if s.readGPUs(inventory) {
			s.keepHeadroom(ctx, inventory)
			wasHolding = false
		}
		inventory.Close()
		s.awaitNextReading(ctx, wasHolding)
	}
}

func (s *Service) readGPUs(inventory *gpuload.Inventory) (found bool) {
	devices := inventory.Devices()
	if len(devices) != len(s.gpuWatch.reading().devices) {
		s.opts.Log.Info("the GPUs have changed", "gpus", len(devices))
	}
	select {
	case <-s.gpuWatch.wanted: // This reading answers it.
	default:
	}
	s.gpuWatch.record(devices, inventory.Absent())
	return len(devices) > 0
}

// awaitNextReading also returns when a GPU gets its first arena.
func (s *Service) awaitNextReading(ctx context.Context, wasHolding bool) {
	due := time.After(readEvery)
	for wasHolding || !s.holdsAGPU() {
		select {
		case <-s.gpuWatch.arenasChanged:
			continue
		case <-s.gpuWatch.wanted:
		case <-due:
		case <-ctx.Done():
		}
		return
	}
}

func (s *Service) holdsAGPU() bool {
	return slices.ContainsFunc(s.memory.Residents(), func(r gpuload.Resident) bool { return r.Device != gpuload.Host && !r.External })
}

// keepHeadroom returns when no GPU has an arena, or the driver fails.
func (s *Service) keepHeadroom(ctx context.Context, inventory *gpuload.Inventory) {
	pressure, due := time.Tick(pressureEvery), time.Tick(readHeldEvery)
	for s.holdsAGPU() {
		select {
		case <-pressure:
			s.memory.Relieve(inventory, gpuHeadroom)
			continue
		case <-due:
		case <-s.gpuWatch.wanted:
		case <-ctx.Done():
			return
		}
		if !s.readGPUs(inventory) {
			return
		}
	}
}

// gpus describes each device, with those of the residents that are on it.
func (s *Service) gpus(residents []gpuload.Resident) []api.GPU {
	list := []api.GPU{}
	for _, device := range s.gpuWatch.reading().devices {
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
