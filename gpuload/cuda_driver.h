/* The part of the CUDA driver API that Stoke calls. The library is opened at run
 * time, so no CUDA is needed to build. testdata/abi.c proves that all of this
 * agrees with NVIDIA's own cuda.h. */
#ifndef STOKE_CUDA_DRIVER_H
#define STOKE_CUDA_DRIVER_H
#include <stddef.h>

#ifdef STOKE_REAL_CUDA_H
#include <cuda.h>
#else
typedef enum { CUDA_SUCCESS = 0, CUDA_ERROR_OUT_OF_MEMORY = 2 } CUresult;
typedef enum {
  CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
  CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103
} CUdevice_attribute;
typedef enum { CU_MEM_ALLOCATION_TYPE_PINNED = 1 } CUmemAllocationType;
typedef enum { CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1 } CUmemAllocationHandleType;
typedef enum { CU_MEM_LOCATION_TYPE_DEVICE = 1 } CUmemLocationType;
typedef enum { CU_MEM_ACCESS_FLAGS_PROT_READ = 1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3 } CUmemAccess_flags;
typedef enum { CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0 } CUmemAllocationGranularity_flags;
enum { CU_STREAM_NON_BLOCKING = 1 };
typedef int CUdevice;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;
typedef struct stoke_context *CUcontext;
typedef struct stoke_stream *CUstream;
typedef struct { char bytes[16]; } CUuuid;
typedef struct { CUmemLocationType type; int id; } CUmemLocation;
typedef struct { CUmemLocation location; CUmemAccess_flags flags; } CUmemAccessDesc;
typedef struct {
  CUmemAllocationType type;
  CUmemAllocationHandleType requestedHandleTypes;
  CUmemLocation location;
  void *win32HandleMetaData;
  unsigned char allocFlags[8];
} CUmemAllocationProp;
#endif

/* X(the name in programs, the symbol in the library, parameters, arguments) */
#define STOKE_CUDA_CALLS(X) \
  X(cuInit, cuInit, (unsigned a), (a)) \
  X(cuGetErrorName, cuGetErrorName, (CUresult a, const char **b), (a, b)) \
  X(cuDeviceGetCount, cuDeviceGetCount, (int *a), (a)) \
  X(cuDeviceGet, cuDeviceGet, (CUdevice *a, int b), (a, b)) \
  X(cuDeviceGetUuid, cuDeviceGetUuid_v2, (CUuuid *a, CUdevice b), (a, b)) \
  X(cuDeviceTotalMem, cuDeviceTotalMem_v2, (size_t *a, CUdevice b), (a, b)) \
  X(cuDeviceGetAttribute, cuDeviceGetAttribute, (int *a, CUdevice_attribute b, CUdevice c), (a, b, c)) \
  X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, (CUcontext *a, CUdevice b), (a, b)) \
  X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2, (CUdevice a), (a)) \
  X(cuCtxPushCurrent, cuCtxPushCurrent_v2, (CUcontext a), (a)) \
  X(cuCtxPopCurrent, cuCtxPopCurrent_v2, (CUcontext *a), (a)) \
  X(cuMemGetAllocationGranularity, cuMemGetAllocationGranularity, \
    (size_t *a, const CUmemAllocationProp *b, CUmemAllocationGranularity_flags c), (a, b, c)) \
  X(cuMemCreate, cuMemCreate, \
    (CUmemGenericAllocationHandle *a, size_t b, const CUmemAllocationProp *c, unsigned long long d), (a, b, c, d)) \
  X(cuMemRelease, cuMemRelease, (CUmemGenericAllocationHandle a), (a)) \
  X(cuMemAddressReserve, cuMemAddressReserve, \
    (CUdeviceptr *a, size_t b, size_t c, CUdeviceptr d, unsigned long long e), (a, b, c, d, e)) \
  X(cuMemAddressFree, cuMemAddressFree, (CUdeviceptr a, size_t b), (a, b)) \
  X(cuMemMap, cuMemMap, \
    (CUdeviceptr a, size_t b, size_t c, CUmemGenericAllocationHandle d, unsigned long long e), (a, b, c, d, e)) \
  X(cuMemUnmap, cuMemUnmap, (CUdeviceptr a, size_t b), (a, b)) \
  X(cuMemSetAccess, cuMemSetAccess, (CUdeviceptr a, size_t b, const CUmemAccessDesc *c, size_t d), (a, b, c, d)) \
  X(cuMemExportToShareableHandle, cuMemExportToShareableHandle, \
    (void *a, CUmemGenericAllocationHandle b, CUmemAllocationHandleType c, unsigned long long d), (a, b, c, d)) \
  X(cuMemImportFromShareableHandle, cuMemImportFromShareableHandle, \
    (CUmemGenericAllocationHandle *a, void *b, CUmemAllocationHandleType c), (a, b, c)) \
  X(cuMemHostRegister, cuMemHostRegister_v2, (void *a, size_t b, unsigned c), (a, b, c)) \
  X(cuMemHostUnregister, cuMemHostUnregister, (void *a), (a)) \
  X(cuStreamCreate, cuStreamCreate, (CUstream *a, unsigned b), (a, b)) \
  X(cuStreamSynchronize, cuStreamSynchronize, (CUstream a), (a)) \
  X(cuStreamDestroy, cuStreamDestroy_v2, (CUstream a), (a)) \
  X(cuMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2, (CUdeviceptr a, const void *b, size_t c, CUstream d), (a, b, c, d)) \
  X(cuMemcpyDtoH, cuMemcpyDtoH_v2, (void *a, CUdeviceptr b, size_t c), (a, b, c))
#endif
