/* A CUDA driver for tests, with two devices of 64 MiB whose memory is memfds. It
 * aborts on a call that is out of order, or on a thread without the context.
 *
 * FAKE_CUDA_FAIL names a symbol that fails. FAKE_CUDA_LIVE names a file that is kept
 * at the number of contexts, handles, ranges, mappings, buffers and streams. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include "../cuda_driver.h"

#define DECLARE(name, symbol, params, args) CUresult symbol params;
STOKE_CUDA_CALLS(DECLARE)

enum { GRAIN = 2 << 20, MOST = 1024 };
enum kind { FREE, CONTEXT, HANDLE, RANGE, MAPPING, PINNED, STREAM };
static struct thing { enum kind kind; uintptr_t at; size_t size; } things[MOST];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int initialised;
static __thread uintptr_t current; /* A stack of contexts, a byte each. */
struct stoke_stream { void *to; const void *from; size_t size; };
static struct stoke_stream kernel; /* The one that is running, if it has a size. */

#define MUST(ok) if (!(ok)) { fprintf(stderr, "fake CUDA: %s needs %s\n", __func__, #ok); abort(); }
#define ENTER MUST(initialised) if (fails(__func__)) return 999;
#define ENTER_IN_CONTEXT MUST(has(CONTEXT, current & 0xff, 0)) ENTER

static int fails(const char *symbol) {
  const char *name = getenv("FAKE_CUDA_FAIL");
  return name && !strcmp(name, symbol);
}

static struct thing *find(enum kind kind, uintptr_t at, size_t size) {
  for (struct thing *t = things; t < things + MOST; t++)
    if (t->kind == kind && (kind == FREE || (at >= t->at && at + size <= t->at + t->size && (size || at == t->at)))) return t;
  return NULL;
}

static int has(enum kind kind, uintptr_t at, size_t size) {
  pthread_mutex_lock(&lock);
  int found = find(kind, at, size) != NULL;
  pthread_mutex_unlock(&lock);
  return found;
}

/* change turns a thing of one kind into another, where FREE is none. */
static CUresult change(enum kind from, enum kind to, uintptr_t at, size_t size) {
  pthread_mutex_lock(&lock);
  struct thing *t = find(from, at, size);
  MUST(t && (from == FREE || !size || (t->at == at && t->size == size)))
  *t = (struct thing){to, at, size};
  int live = 0;
  for (int i = 0; i < MOST; i++) live += things[i].kind != FREE;
  FILE *f = getenv("FAKE_CUDA_LIVE") ? fopen(getenv("FAKE_CUDA_LIVE"), "w") : NULL;
  if (f) fprintf(f, "%d", live), fclose(f);
  pthread_mutex_unlock(&lock);
  return 0;
}

CUresult cuInit(unsigned flags) { initialised = !flags; ENTER return 0; }
CUresult cuGetErrorName(CUresult code, const char **name) { *name = "CUDA_ERROR_UNKNOWN"; return 0; }
CUresult cuDeviceGetCount(int *n) { ENTER *n = 2; return 0; }
CUresult cuDeviceGet(CUdevice *d, int i) { ENTER MUST(i == 0 || i == 1) *d = i; return 0; }
CUresult cuDeviceGetUuid_v2(CUuuid *id, CUdevice d) { ENTER memset(id, 0xa0 + d, 16); return 0; }
CUresult cuDeviceTotalMem_v2(size_t *n, CUdevice d) { ENTER *n = 64 << 20; return 0; }
CUresult cuDeviceGetAttribute(int *v, CUdevice_attribute a, CUdevice d) { ENTER *v = a == 102 || a == 103; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) { ENTER *c = (CUcontext)(uintptr_t)(d + 1); return change(FREE, CONTEXT, d + 1, 0); }
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice d) { ENTER MUST(!current) return change(CONTEXT, FREE, d + 1, 0); }
CUresult cuCtxPushCurrent_v2(CUcontext c) { ENTER MUST(current < 1 << 16 && has(CONTEXT, (uintptr_t)c, 0)) current = current << 8 | (uintptr_t)c; return 0; }
CUresult cuCtxPopCurrent_v2(CUcontext *c) { ENTER_IN_CONTEXT current >>= 8; return 0; }

CUresult cuMemGetAllocationGranularity(size_t *n, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags f) { ENTER *n = GRAIN; return 0; }
CUresult cuMemCreate(CUmemGenericAllocationHandle *h, size_t n, const CUmemAllocationProp *p, unsigned long long flags) {
  ENTER_IN_CONTEXT
  MUST(n && n % GRAIN == 0 && !flags && p->type == 1 && p->requestedHandleTypes == 1 && p->location.type == 1 && p->location.id + 1 == (current & 0xff))
  *h = memfd_create("fake-cuda", MFD_CLOEXEC);
  MUST(ftruncate(*h, n) == 0)
  return change(FREE, HANDLE, *h, 0);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle h) { ENTER_IN_CONTEXT change(HANDLE, FREE, h, 0); return close(h); }
CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle h, CUmemAllocationHandleType t, unsigned long long flags) {
  ENTER_IN_CONTEXT MUST(t == 1 && !flags && has(HANDLE, h, 0))
  *(int *)fd = dup(h);
  return 0;
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *h, void *fd, CUmemAllocationHandleType t) {
  ENTER_IN_CONTEXT MUST(t == 1 && (uintptr_t)fd < 1 << 20)
  *h = dup((uintptr_t)fd);
  return change(FREE, HANDLE, *h, 0);
}
CUresult cuMemAddressReserve(CUdeviceptr *at, size_t n, size_t align, CUdeviceptr hint, unsigned long long flags) {
  ENTER_IN_CONTEXT MUST(n % GRAIN == 0 && !flags)
  *at = (uintptr_t)mmap(NULL, n, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return change(FREE, RANGE, *at, n);
}
CUresult cuMemAddressFree(CUdeviceptr at, size_t n) { ENTER_IN_CONTEXT change(RANGE, FREE, at, n); return munmap((void *)at, n); }
/* Until its access is set, a mapping faults. */
CUresult cuMemMap(CUdeviceptr at, size_t n, size_t off, CUmemGenericAllocationHandle h, unsigned long long flags) {
  ENTER_IN_CONTEXT MUST(!off && !flags && has(HANDLE, h, 0) && lseek(h, 0, SEEK_END) == n)
  MUST(mmap((void *)at, n, PROT_NONE, MAP_SHARED | MAP_FIXED, h, 0) != MAP_FAILED)
  return change(RANGE, MAPPING, at, n);
}
CUresult cuMemUnmap(CUdeviceptr at, size_t n) {
  ENTER_IN_CONTEXT MUST(!kernel.size)
  mprotect((void *)at, n, PROT_NONE);
  return change(MAPPING, RANGE, at, n);
}
CUresult cuMemSetAccess(CUdeviceptr at, size_t n, const CUmemAccessDesc *d, size_t count) {
  ENTER_IN_CONTEXT MUST(count == 1 && has(MAPPING, at, n) && d->location.type == 1 && d->location.id + 1 == (current & 0xff) && (d->flags | 2) == 3)
  return mprotect((void *)at, n, d->flags);
}

CUresult cuMemHostRegister_v2(void *p, size_t n, unsigned flags) { ENTER_IN_CONTEXT MUST(!flags) return change(FREE, PINNED, (uintptr_t)p, n); }
CUresult cuMemHostUnregister(void *p) { ENTER_IN_CONTEXT return change(PINNED, FREE, (uintptr_t)p, 0); }
CUresult cuStreamCreate(CUstream *s, unsigned flags) { ENTER_IN_CONTEXT *s = calloc(1, sizeof **s); return change(FREE, STREAM, (uintptr_t)*s, 0); }
CUresult cuStreamDestroy_v2(CUstream s) { ENTER_IN_CONTEXT change(STREAM, FREE, (uintptr_t)s, 0); free(s); return 0; }
/* The copy happens as late as it may, so a buffer that is reused too soon gives wrong bytes. */
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t n, CUstream s) {
  ENTER_IN_CONTEXT MUST(has(STREAM, (uintptr_t)s, 0) && !s->size && has(MAPPING, to, n) && has(PINNED, (uintptr_t)from, n))
  *s = (struct stoke_stream){(void *)to, from, n};
  return 0;
}
CUresult cuStreamSynchronize(CUstream s) { ENTER_IN_CONTEXT memcpy(s->to, s->from, s->size); s->size = 0; return 0; }
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t n) { ENTER_IN_CONTEXT MUST(has(MAPPING, from, n)) memcpy(to, (void *)from, n); return 0; }

/* fakeLaunch stands for a kernel that reads device memory. It runs until cuCtxSynchronize. */
void fakeLaunch(void *to, const void *from, size_t n) { kernel = (struct stoke_stream){to, from, n}; }
CUresult cuCtxSynchronize(void) {
  struct stoke_stream ended = kernel;
  kernel.size = 0;
  ENTER_IN_CONTEXT
  if (ended.size) memcpy(ended.to, ended.from, ended.size);
  return 0;
}
