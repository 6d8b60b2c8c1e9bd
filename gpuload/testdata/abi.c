/* Built twice, with Stoke's declarations and with NVIDIA's cuda.h. The second build
 * checks signatures, and both must print the same names, layouts and constants. */
#include <stdio.h>
#include "../cuda_driver.h"

#define TEXT(x) #x
#ifdef STOKE_REAL_CUDA_H
/* cuda.h defines each name as its versioned symbol, and name arrives expanded. */
#define CALL(name, symbol, params, args) \
  _Static_assert(__builtin_types_compatible_p(__typeof__(&symbol), CUresult(*) params), #symbol); \
  puts(TEXT(name));
#else
#define CALL(name, symbol, params, args) puts(#symbol);
#endif
#define SHOW(x) printf("%s %zu\n", #x, (size_t)(x));

int main(void) {
  STOKE_CUDA_CALLS(CALL)
  SHOW(sizeof(CUresult)) SHOW(sizeof(CUdevice)) SHOW(sizeof(CUdeviceptr)) SHOW(sizeof(CUuuid))
  SHOW(sizeof(CUmemGenericAllocationHandle)) SHOW(sizeof(CUmemAllocationProp)) SHOW(sizeof(CUmemAccessDesc))
  SHOW(offsetof(CUmemAllocationProp, requestedHandleTypes)) SHOW(offsetof(CUmemAllocationProp, location))
  SHOW(offsetof(CUmemAllocationProp, allocFlags)) SHOW(offsetof(CUmemLocation, id)) SHOW(offsetof(CUmemAccessDesc, flags))
  SHOW(CUDA_SUCCESS) SHOW(CUDA_ERROR_OUT_OF_MEMORY) SHOW(CU_STREAM_NON_BLOCKING)
  SHOW(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
  SHOW(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)
  SHOW(CU_MEM_ALLOCATION_TYPE_PINNED) SHOW(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) SHOW(CU_MEM_LOCATION_TYPE_DEVICE)
  SHOW(CU_MEM_ACCESS_FLAGS_PROT_READ) SHOW(CU_MEM_ACCESS_FLAGS_PROT_READWRITE) SHOW(CU_MEM_ALLOC_GRANULARITY_MINIMUM)
  return 0;
}
