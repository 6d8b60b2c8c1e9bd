//go:build cgo

package gpuload

import (
	"encoding/json"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// stuckHelper is the last helper that did not answer. While it cannot even be killed, no other is started.
var stuckHelper atomic.Pointer[helper]

// OpenInventory loads NVIDIA's management library, if there is one, and holds the driver until Close.
func OpenInventory() *Inventory {
	if stuck := stuckHelper.Load(); stuck != nil && !stuck.hasEnded() {
		return &Inventory{absent: "the NVIDIA driver has hung; check nvidia-smi"}
	}
	h, err := startHelper()
	if err != nil {
		return &Inventory{absent: err.Error()}
	}
	call := func(method string, reply any) error {
		began := time.Now()
		err := h.call(method, 0, reply)
		if time.Since(began) >= callLimit {
			stuckHelper.Store(h)
		}
		return err
	}
	if err := call("NVML.Open", &struct{}{}); err != nil {
		h.close()
		return &Inventory{absent: err.Error()}
	}
	read := func() (devices []Device) {
		var text []byte
		if call("NVML.Devices", &text) == nil {
			_ = json.Unmarshal(text, &devices) // The helper has encoded it.
		}
		return devices
	}
	return &Inventory{read: read, close: h.close}
}

// An nvmlServer is the helper's side of an Inventory.
type nvmlServer struct{ inventory atomic.Pointer[Inventory] }

// Open loads the library.
func (s *nvmlServer) Open(int, *struct{}) error {
	inventory := openNVML(nvml.New())
	if inventory.absent != "" {
		return errors.New(inventory.absent)
	}
	s.inventory.Store(inventory)
	return nil
}

// Devices answers in JSON, since gob would turn a reading of zero into none.
func (s *nvmlServer) Devices(_ int, text *[]byte) (err error) {
	*text, err = json.Marshal(s.inventory.Load().Devices())
	return err
}

type driver struct {
	nvml.Interface
	mu sync.Mutex // Held for a reading.
}

func openNVML(lib nvml.Interface) *Inventory {
	switch code := lib.Init(); code {
	case nvml.SUCCESS:
		return &Inventory{read: (&driver{Interface: lib}).devices}
	case nvml.ERROR_LIBRARY_NOT_FOUND:
		return &Inventory{absent: "no NVIDIA driver is installed"}
	default:
		return &Inventory{absent: "the NVIDIA driver does not answer (" + code.String() + "); check nvidia-smi"}
	}
}

// hasLocked guards calls that an old driver lacks, which would kill the process.
func (d *driver) hasLocked(symbol string) bool { return d.Extensions().LookupSymbol(symbol) == nil }

func (d *driver) devices() (list []Device) {
	d.mu.Lock()
	defer d.mu.Unlock()
	count, _ := d.DeviceGetCount() // 0 on an error.
	for i := range count {
		gpu, code := d.DeviceGetHandleByIndex(i)
		if code != nvml.SUCCESS {
			continue
		}
		if !d.slicedLocked(gpu) {
			list = d.describeLocked(list, gpu, false)
			continue
		}
		slots, _ := gpu.GetMaxMigDeviceCount()
		for slot := range slots {
			if slice, code := gpu.GetMigDeviceHandleByIndex(slot); code == nvml.SUCCESS {
				list = d.describeLocked(list, slice, true)
			}
		}
	}
	return list
}

func (d *driver) slicedLocked(gpu nvml.Device) bool {
	if !d.hasLocked("nvmlDeviceGetMigMode") {
		return false
	}
	mode, _, code := gpu.GetMigMode()
	return code == nvml.SUCCESS && mode == nvml.DEVICE_MIG_ENABLE
}

func (d *driver) describeLocked(list []Device, handle nvml.Device, slice bool) []Device {
	uuid, code := handle.GetUUID()
	if code != nvml.SUCCESS {
		return list
	}
	device := Device{UUID: uuid, Slice: slice}
	device.Name, _ = handle.GetName() // It is only shown.
	if memory, code := handle.GetMemoryInfo(); code == nvml.SUCCESS {
		device.TotalBytes, device.FreeBytes = int64(memory.Total), new(int64(memory.Free))
	}
	if rates, code := handle.GetUtilizationRates(); code == nvml.SUCCESS {
		device.Utilization = new(int(rates.Gpu))
	}
	if processes, code := handle.GetComputeRunningProcesses(); code == nvml.SUCCESS {
		if d.hasLocked("nvmlDeviceGetMPSComputeRunningProcesses") { // MPS shows its clients as one process.
			if clients, _ := handle.GetMPSComputeRunningProcesses(); len(clients) > len(processes) {
				processes = clients
			}
		}
		device.Processes = make([]int, len(processes))
		for i, p := range processes {
			device.Processes[i] = int(p.Pid)
		}
	}
	return append(list, device)
}
