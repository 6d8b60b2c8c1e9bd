/* A management library for tests, with the first device of fakecuda.c.
 *
 * FAKE_NVML names a folder. While it has a file "hang", nvmlInit waits. While it has "full", no memory is free. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, TOTAL = 64 << 20 };

static int has(const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML") ? getenv("FAKE_NVML") : "/nonexistent", name);
  return access(path, F_OK) == 0;
}

int nvmlInit(void) { while (has("hang")) usleep(10000); return 0; }
int nvmlDeviceGetCount(unsigned *n) { *n = 1; return 0; }
int nvmlDeviceGetHandleByIndex(unsigned i, void **device) { static int one; *device = &one; return 0; }
int nvmlDeviceGetUUID(void *device, char *text, unsigned n) { snprintf(text, n, "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0"); return 0; }
int nvmlDeviceGetName(void *device, char *text, unsigned n) { snprintf(text, n, "Fake"); return 0; }
int nvmlDeviceGetUtilizationRates(void *device, unsigned rates[2]) { rates[0] = rates[1] = 0; return 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *n, void *list) { return NOT_SUPPORTED; }

int nvmlDeviceGetMemoryInfo(void *device, unsigned long long memory[3]) {
  memory[0] = TOTAL;
  memory[1] = has("full") ? 0 : TOTAL;
  memory[2] = TOTAL - memory[1];
  return 0;
}
