//go:build cgo

package gpuload

// The helper's side of the GPU tiers: the only calls to CUDA.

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
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The arguments and answers of the calls. They are aliases, since net/rpc refuses a type with a name that is not exported.
type (
	cudaDevice = struct {
		Name  string
		Total int64
	}
	allocArgs = struct {
		Device string
		Size   int64
	}
	madeArena = struct {
		ID   int
		Size int64
	}
	bufferArgs = struct {
		Arena, Buffer int
		Pinned        bool
	}
	copyArgs = struct {
		Arena, Buffer int
		Offset, Bytes int64
	}
)

// A numbered is things that the parent names by number. It is safe for concurrent use.
type numbered[T any] struct {
	mu     sync.Mutex
	things map[int]T
	last   int
}

func (n *numbered[T]) add(thing T) (id int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.things == nil {
		n.things = map[int]T{}
	}
	n.last++
	n.things[n.last] = thing
	return n.last
}

func (n *numbered[T]) get(id int) T {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.things[id]
}

func (n *numbered[T]) remove(id int) T {
	n.mu.Lock()
	defer n.mu.Unlock()
	defer delete(n.things, id)
	return n.things[id]
}

type cudaServer struct {
	devices sync.Map // Of C.CUdevice, by name.
	arenas  numbered[*allocation]
	buffers numbered[*hostBuffer]
}

func cudaError(doing string, code C.CUresult) error {
	switch code {
	case C.CUDA_SUCCESS:
		return nil
	case C.CUDA_ERROR_OUT_OF_MEMORY:
		return errGPUFull
	}
	var name *C.char
	C.cuGetErrorName(code, &name)
	return fmt.Errorf("CUDA could not %s: %s (%d); check nvidia-smi", doing, C.GoString(name), code)
}

// Open loads the driver, and lists the devices that can share memory.
func (s *cudaServer) Open(library string, devices *[]cudaDevice) error {
	path := C.CString(library)
	defer C.free(unsafe.Pointer(path))
	if missing := C.load_driver(path); missing != nil {
		return fmt.Errorf("%s was not found; install the NVIDIA driver, version 470 or later", C.GoString(missing))
	}
	if err := cudaError("start", C.cuInit(0)); err != nil {
		return err
	}
	var count C.int
	if err := cudaError("count devices", C.cuDeviceGetCount(&count)); err != nil {
		return err
	}
	for i := range count {
		var d C.CUdevice
		var uuid C.CUuuid
		var total C.size_t
		var virtual, shares C.int
		if err := cudaError("describe a device", cmp.Or(C.cuDeviceGet(&d, i), C.cuDeviceGetUuid(&uuid, d), C.cuDeviceTotalMem(&total, d),
			C.cuDeviceGetAttribute(&virtual, C.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, d),
			C.cuDeviceGetAttribute(&shares, C.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, d))); err != nil {
			return err
		}
		if b := C.GoBytes(unsafe.Pointer(&uuid), 16); virtual != 0 && shares != 0 {
			name := fmt.Sprintf("GPU-%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
			s.devices.Store(name, d)
			*devices = append(*devices, cudaDevice{name, int64(total)})
		}
	}
	return nil
}

// An allocation holds its device's context only while it lives, since a context itself takes hundreds of MiB.
type allocation struct {
	device  C.CUdevice
	context C.CUcontext
	handle  C.CUmemGenericAllocationHandle
	base    C.CUdeviceptr
	size    C.size_t
	undo    []func() // In the context, last first.
}

// in runs f with the context current, which is a state of the thread.
func (a *allocation) in(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cudaError("use the device", C.cuCtxPushCurrent(a.context)); err != nil {
		return err
	}
	defer C.cuCtxPopCurrent(new(C.CUcontext))
	return f()
}

// Alloc makes an arena.
func (s *cudaServer) Alloc(args allocArgs, made *madeArena) error {
	found, ok := s.devices.Load(args.Device)
	if !ok {
		return fmt.Errorf("the GPU %s has gone; name one from `stoke gpu ls`", args.Device)
	}
	device := found.(C.CUdevice)
	var context C.CUcontext
	if err := cudaError("make a context", C.cuDevicePrimaryCtxRetain(&context, device)); err != nil {
		return err
	}
	a := &allocation{device: device, context: context}
	if err := a.in(func() error { return a.create(C.size_t(args.Size)) }); err != nil {
		a.free()
		return err
	}
	*made = madeArena{s.arenas.add(a), int64(a.size)}
	return nil
}

func (a *allocation) create(size C.size_t) error {
	where := C.CUmemLocation{_type: C.CU_MEM_LOCATION_TYPE_DEVICE, id: a.device}
	kind := C.CUmemAllocationProp{
		_type:                C.CU_MEM_ALLOCATION_TYPE_PINNED,
		requestedHandleTypes: C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
		location:             where,
	}
	var grain C.size_t
	var handle C.CUmemGenericAllocationHandle
	var base C.CUdeviceptr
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
	a.handle, a.base, a.size = handle, base, size
	return nil
}

// Export passes an arena's descriptor.
func (s *cudaServer) Export(id int, _ *struct{}) error {
	a := s.arenas.get(id)
	var fd C.int
	err := a.in(func() error {
		return cudaError("export", C.cuMemExportToShareableHandle(unsafe.Pointer(&fd), a.handle, C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0))
	})
	if err != nil {
		return err
	}
	return sendFile(int(fd))
}

// Free frees an arena.
func (s *cudaServer) Free(id int, _ *struct{}) error {
	s.arenas.remove(id).free()
	return nil
}

func (a *allocation) free() {
	_ = a.in(func() error { // Without a context there is nothing left to free.
		for _, undo := range slices.Backward(a.undo) {
			undo()
		}
		return nil
	})
	C.cuDevicePrimaryCtxRelease(a.device)
}

// A hostBuffer is the helper's side of a sharedBuffer. A pinned one has a stream, so that its
// copy crosses the bus while the others are filled.
type hostBuffer struct {
	fd     int // Until it has been shared.
	bytes  []byte
	stream C.CUstream
}

func (b *hostBuffer) pointer() unsafe.Pointer { return unsafe.Pointer(&b.bytes[0]) }

// NewBuffer makes a buffer. A pinned one serves any arena of that arena's device.
func (s *cudaServer) NewBuffer(args bufferArgs, id *int) error {
	fd, err := unix.MemfdCreate("stoke-stage", unix.MFD_CLOEXEC)
	if err != nil {
		return fmt.Errorf("make shared memory: %w", err)
	}
	b := &hostBuffer{fd: fd}
	err = unix.Ftruncate(fd, stageBytes)
	if err == nil {
		b.bytes, err = unix.Mmap(fd, 0, stageBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err == nil && args.Pinned {
		err = s.arenas.get(args.Arena).in(b.pin)
	}
	if err != nil {
		unix.Close(fd)
		_ = unix.Munmap(b.bytes) // It may not be mapped.
		return err
	}
	*id = s.buffers.add(b)
	return nil
}

func (b *hostBuffer) pin() error {
	if err := cudaError("pin a buffer", C.cuMemHostRegister(b.pointer(), stageBytes, 0)); err != nil {
		return err
	}
	var stream C.CUstream
	if err := cudaError("make a stream", C.cuStreamCreate(&stream, C.CU_STREAM_NON_BLOCKING)); err != nil {
		C.cuMemHostUnregister(b.pointer())
		return err
	}
	b.stream = stream
	return nil
}

// ShareBuffer passes a buffer's descriptor, once.
func (s *cudaServer) ShareBuffer(id int, _ *struct{}) error { return sendFile(s.buffers.get(id).fd) }

// FreeBuffer frees a buffer.
func (s *cudaServer) FreeBuffer(args bufferArgs, _ *struct{}) error {
	b := s.buffers.remove(args.Buffer)
	if b.stream != nil {
		_ = s.arenas.get(args.Arena).in(func() error { // Without a context there is nothing left to free.
			C.cuStreamDestroy(b.stream)
			C.cuMemHostUnregister(b.pointer())
			return nil
		})
	}
	return unix.Munmap(b.bytes)
}

// Store copies from a pinned buffer to an arena.
func (s *cudaServer) Store(args copyArgs, _ *struct{}) error {
	a, b := s.arenas.get(args.Arena), s.buffers.get(args.Buffer)
	return a.in(func() error {
		started := C.cuMemcpyHtoDAsync(a.base+C.CUdeviceptr(args.Offset), b.pointer(), C.size_t(args.Bytes), b.stream)
		finished := C.cuStreamSynchronize(b.stream)
		return cudaError("copy to the device", cmp.Or(started, finished))
	})
}

// Read copies from an arena to a buffer.
func (s *cudaServer) Read(args copyArgs, _ *struct{}) error {
	a, b := s.arenas.get(args.Arena), s.buffers.get(args.Buffer)
	return a.in(func() error {
		return cudaError("copy from the device", C.cuMemcpyDtoH(b.pointer(), a.base+C.CUdeviceptr(args.Offset), C.size_t(args.Bytes)))
	})
}
