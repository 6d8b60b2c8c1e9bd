//go:build cgo

package gpuload

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>
#include "cuda_driver.h"

#define WRAP(name, symbol, params, args) \
  static CUresult (*found_##name) params; \
  static CUresult name params { return found_##name args; }
STOKE_CUDA_CALLS(WRAP)

// load_driver gives NULL, or what is missing.
#define FIND(name, symbol, params, args) if (!(found_##name = dlsym(library, #symbol))) return #symbol;
static const char *load_driver(const char *path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return path;
  STOKE_CUDA_CALLS(FIND)
  return NULL;
}
*/
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

var cudaLibrary = "libcuda.so.1"

func cudaError(doing string, code C.CUresult) error {
	switch code {
	case C.CUDA_SUCCESS:
		return nil
	case C.CUDA_ERROR_OUT_OF_MEMORY:
		return &Error{NoRoom, "the GPU is out of memory; other processes hold it, so stop one or choose another device"}
	}
	var name *C.char
	C.cuGetErrorName(code, &name)
	return fmt.Errorf("CUDA could not %s: %s (%d); check nvidia-smi", doing, C.GoString(name), code)
}

// openCUDA lists the devices that can share memory. It makes no context.
func openCUDA() (devices []*tier, err error) {
	path := C.CString(cudaLibrary)
	defer C.free(unsafe.Pointer(path))
	if missing := C.load_driver(path); missing != nil {
		return nil, fmt.Errorf("%s was not found; install the NVIDIA driver, version 470 or later", C.GoString(missing))
	}
	var count C.int
	if err := cudaError("start", C.cuInit(0)); err != nil {
		return nil, err
	} else if err := cudaError("count devices", C.cuDeviceGetCount(&count)); err != nil {
		return nil, err
	}
	for i := range count {
		var d C.CUdevice
		var uuid C.CUuuid
		var total C.size_t
		var virtual, shares C.int
		if err := cudaError("describe a device", cmp.Or(C.cuDeviceGet(&d, i), C.cuDeviceGetUuid(&uuid, d), C.cuDeviceTotalMem(&total, d),
			C.cuDeviceGetAttribute(&virtual, C.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, d),
			C.cuDeviceGetAttribute(&shares, C.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, d))); err != nil {
			return nil, err
		}
		if b := C.GoBytes(unsafe.Pointer(&uuid), 16); virtual != 0 && shares != 0 {
			name := fmt.Sprintf("GPU-%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
			devices = append(devices, gpuTier(name, int64(total), func(size int64) (arena, error) { return allocCUDA(d, size) }))
		}
	}
	return devices, nil
}

// A cudaArena holds the device's context only while it lives, since a context
// itself takes hundreds of MiB.
type cudaArena struct {
	device  C.CUdevice
	context C.CUcontext
	base    C.CUdeviceptr
	size    C.size_t
	file    *os.File
	undo    []func() // In the context, last first.
}

// in runs f with the context current, which is a state of the thread.
func (a *cudaArena) in(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cudaError("use the device", C.cuCtxPushCurrent(a.context)); err != nil {
		return err
	}
	defer C.cuCtxPopCurrent(new(C.CUcontext))
	return f()
}

func allocCUDA(device C.CUdevice, size int64) (arena, error) {
	var context C.CUcontext
	if err := cudaError("make a context", C.cuDevicePrimaryCtxRetain(&context, device)); err != nil {
		return nil, err
	}
	a := &cudaArena{device: device, context: context}
	if err := a.in(func() error { return a.create(C.size_t(size)) }); err != nil {
		a.free()
		return nil, err
	}
	return a, nil
}

func (a *cudaArena) create(size C.size_t) error {
	where := C.CUmemLocation{_type: C.CU_MEM_LOCATION_TYPE_DEVICE, id: a.device}
	kind := C.CUmemAllocationProp{
		_type:                C.CU_MEM_ALLOCATION_TYPE_PINNED,
		requestedHandleTypes: C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
		location:             where,
	}
	var grain C.size_t
	var handle C.CUmemGenericAllocationHandle
	var base C.CUdeviceptr
	var fd C.int
	if err := cudaError("size an allocation", C.cuMemGetAllocationGranularity(&grain, &kind, C.CU_MEM_ALLOC_GRANULARITY_MINIMUM)); err != nil {
		return err
	}
	size = (size + grain - 1) / grain * grain
	if err := cudaError("allocate", C.cuMemCreate(&handle, size, &kind, 0)); err != nil {
		return err
	}
	a.undo = append(a.undo, func() { C.cuMemRelease(handle) })
	if err := cudaError("reserve addresses", C.cuMemAddressReserve(&base, size, 0, 0, 0)); err != nil {
		return err
	}
	a.undo = append(a.undo, func() { C.cuMemAddressFree(base, size) })
	if err := cudaError("map", C.cuMemMap(base, size, 0, handle, 0)); err != nil {
		return err
	}
	a.undo = append(a.undo, func() { C.cuMemUnmap(base, size) })
	access := C.CUmemAccessDesc{location: where, flags: C.CU_MEM_ACCESS_FLAGS_PROT_READWRITE}
	if err := cudaError("allow access", C.cuMemSetAccess(base, size, &access, 1)); err != nil {
		return err
	}
	exported := C.cuMemExportToShareableHandle(unsafe.Pointer(&fd), handle, C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)
	if err := cudaError("export", exported); err != nil {
		return err
	}
	unix.CloseOnExec(int(fd))
	a.base, a.size, a.file = base, size, os.NewFile(uintptr(fd), "cuda")
	return nil
}

func (a *cudaArena) share() (*os.File, int64) { return a.file, int64(a.size) }
func (a *cudaArena) seal() error              { return nil }

func (a *cudaArena) free() {
	a.file.Close()
	_ = a.in(func() error { // Without a context there is nothing left to free.
		for i := len(a.undo) - 1; i >= 0; i-- {
			a.undo[i]()
		}
		return nil
	})
	C.cuDevicePrimaryCtxRelease(a.device)
}

func (a *cudaArena) readAt(p []byte, off int64) error {
	return a.in(func() error {
		return cudaError("copy from the device", C.cuMemcpyDtoH(unsafe.Pointer(&p[0]), a.base+C.CUdeviceptr(off), C.size_t(len(p))))
	})
}

// A cudaStage is a pinned buffer and a stream. While its copy crosses the bus, the others are filled.
type cudaStage struct {
	pinned unsafe.Pointer
	stream C.CUstream
}

func (s cudaStage) buffer() []byte { return unsafe.Slice((*byte)(s.pinned), stageBytes) }

func (a *cudaArena) newStage() (stage, error) {
	var pinned unsafe.Pointer
	var stream C.CUstream
	err := a.in(func() error {
		if err := cudaError("pin a buffer", C.cuMemHostAlloc(&pinned, stageBytes, 0)); err != nil {
			return err
		}
		err := cudaError("make a stream", C.cuStreamCreate(&stream, C.CU_STREAM_NON_BLOCKING))
		if err != nil {
			C.cuMemFreeHost(pinned)
		}
		return err
	})
	return cudaStage{pinned, stream}, err
}

func (a *cudaArena) freeStage(unused stage) {
	s := unused.(cudaStage)
	_ = a.in(func() error { // Without a context there is nothing left to free.
		C.cuStreamDestroy(s.stream)
		C.cuMemFreeHost(s.pinned)
		return nil
	})
}

func (a *cudaArena) store(from stage, off, n int64) error {
	s := from.(cudaStage)
	return a.in(func() error {
		started := C.cuMemcpyHtoDAsync(a.base+C.CUdeviceptr(off), s.pinned, C.size_t(n), s.stream)
		finished := C.cuStreamSynchronize(s.stream)
		return cudaError("copy to the device", cmp.Or(started, finished))
	})
}
