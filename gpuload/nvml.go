//go:build cgo

package gpuload

import (
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// OpenInventory loads NVIDIA's management library, if there is one.
func OpenInventory() *Inventory { return openNVML(nvml.New()) }

type driver struct {
	nvml.Interface
	mu     sync.Mutex // Any call after Shutdown would kill the process.
	closed bool
}

func openNVML(lib nvml.Interface) *Inventory {
	switch code := lib.Init(); code {
	case nvml.SUCCESS:
		d := &driver{Interface: lib}
		return &Inventory{read: d.devices, close: d.shutdown}
	case nvml.ERROR_LIBRARY_NOT_FOUND:
		return &Inventory{absent: "no NVIDIA driver is installed"}
	default:
		return &Inventory{absent: "the NVIDIA driver does not answer (" + code.String() + "); check nvidia-smi"}
	}
}

func (d *driver) shutdown() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	_ = d.Shutdown() // The process is ending.
}

// hasLocked guards calls that an old driver lacks, which would also kill the process.
func (d *driver) hasLocked(symbol string) bool { return d.Extensions().LookupSymbol(symbol) == nil }

func (d *driver) devices() (list []Device) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil
	}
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
