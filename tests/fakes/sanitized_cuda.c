/* A stand-in for the CUDA driver under compute-sanitizer. It tells the fake sanitizer what to log.
   As on a GPU, a kernel's finding shows only once something waits for that kernel. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int started;
static char pending[1 << 16], name[256];
static size_t free_bytes = 1000;

static void tell(const char *text) {
    const char *pipe = getenv("FAKE_SANITIZER_PIPE");
    if (!pipe) return;
    int file = open(pipe, O_WRONLY);
    if (write(file, text, strlen(text)) < 0) abort();
    close(file);
}

/* What the tests call. */
void launch(const char *finding) { strcat(pending, finding); }
void take_memory(int bytes) { free_bytes -= bytes; }

int cuInit(int flags) { started = 1; return 0; }
int cuCtxGetCurrent(void **context) { *context = &started; return started ? 0 : 3; }
int cuCtxSynchronize(void) { tell(pending); *pending = 0; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = free_bytes; *total = 1000; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *active) { *active = 1; return 0; }
int cuDeviceGetUuid(char *uuid, int gpu) { tell("api cuDeviceGetUuid\n"); return 101; }
int cuModuleGetFunction(void **kernel, void *module, const char *wanted) {
    snprintf(name, sizeof name, "write %s\n", wanted);
    return 0;
}
int cuLaunchKernel(void) { launch(name); return 0; }

#define SUCCEEDS(function) int function(void) { return 0; }
SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuMemAlloc_v2)
