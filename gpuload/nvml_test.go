//go:build cgo

package gpuload

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
)

// An unset function of a mock panics, as a missing one kills a real process.
func mockDevice(uuid string, memory, rates nvml.Return) *mock.Device {
	return &mock.Device{
		GetUUIDFunc:                    func() (string, nvml.Return) { return uuid, nvml.SUCCESS },
		GetNameFunc:                    func() (string, nvml.Return) { return "", nvml.ERROR_UNKNOWN },
		GetMemoryInfoFunc:              func() (nvml.Memory, nvml.Return) { return nvml.Memory{Total: 80, Free: 30}, memory },
		GetUtilizationRatesFunc:        func() (nvml.Utilization, nvml.Return) { return nvml.Utilization{Gpu: 7}, rates },
		GetComputeRunningProcessesFunc: func() ([]nvml.ProcessInfo, nvml.Return) { return []nvml.ProcessInfo{{Pid: 5}}, memory },
	}
}

func mockDriver(symbol string, devices ...nvml.Device) *mock.Interface {
	return &mock.Interface{
		InitFunc:                   func() nvml.Return { return nvml.SUCCESS },
		DeviceGetCountFunc:         func() (int, nvml.Return) { return len(devices), nvml.SUCCESS },
		DeviceGetHandleByIndexFunc: func(i int) (nvml.Device, nvml.Return) { return devices[i], nvml.SUCCESS },
		ExtensionsFunc: func() nvml.ExtendedInterface {
			return &mock.ExtendedInterface{LookupSymbolFunc: func(name string) error {
				if name != symbol {
					return errors.New("undefined symbol")
				}
				return nil
			}}
		},
	}
}

func expectDevices(t *testing.T, lib nvml.Interface, want ...Device) {
	t.Helper()
	got, _ := json.Marshal(openNVML(lib).Devices())
	if wanted, _ := json.Marshal(want); string(got) != string(wanted) {
		t.Errorf("got  %s\nwant %s", got, wanted)
	}
}

func TestNoDriverMeansNoGPUs(t *testing.T) {
	inv := openNVML(&mock.Interface{InitFunc: func() nvml.Return { return nvml.ERROR_LIBRARY_NOT_FOUND }})
	defer inv.Close()
	if inv.Devices() != nil || inv.Absent() == "" {
		t.Errorf("got %v, %q", inv.Devices(), inv.Absent())
	}
}

func TestAnOldDriverAndUnknownReadings(t *testing.T) {
	unreadable := mockDevice("b", nvml.ERROR_NO_PERMISSION, nvml.ERROR_NOT_SUPPORTED)
	expectDevices(t, mockDriver("", mockDevice("a", nvml.SUCCESS, nvml.SUCCESS), unreadable),
		Device{UUID: "a", TotalBytes: 80, FreeBytes: new(int64(30)), Utilization: new(7), Processes: []int{5}}, Device{UUID: "b"})
}

func TestMemoryComesFromTheSlice(t *testing.T) {
	parent := mockDevice("parent", nvml.ERROR_NO_PERMISSION, nvml.ERROR_NOT_SUPPORTED)
	parent.GetMigModeFunc = func() (int, int, nvml.Return) { return nvml.DEVICE_MIG_ENABLE, 0, nvml.SUCCESS }
	parent.GetMaxMigDeviceCountFunc = func() (int, nvml.Return) { return 7, nvml.SUCCESS }
	parent.GetMigDeviceHandleByIndexFunc = func(slot int) (nvml.Device, nvml.Return) {
		if uuid := map[int]string{1: "MIG-1", 4: "MIG-4"}[slot]; uuid != "" {
			return mockDevice(uuid, nvml.SUCCESS, nvml.ERROR_NOT_SUPPORTED), nvml.SUCCESS
		}
		return nil, nvml.ERROR_NOT_FOUND
	}
	slice := func(uuid string) Device {
		return Device{UUID: uuid, Slice: true, TotalBytes: 80, FreeBytes: new(int64(30)), Processes: []int{5}}
	}
	expectDevices(t, mockDriver("nvmlDeviceGetMigMode", parent), slice("MIG-1"), slice("MIG-4"))
}
