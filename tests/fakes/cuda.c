/* A stand-in for the CUDA driver: one context, which a test can kill, and a GPU that can be sick.
 *
 * The file $FAKE_CUDA_STATE holds "FUNCTION STATUS", and that function then returns the status.
 * With the status -1 it hangs. The words "exclusive" and "wrong" stand for no function: they give
 * the compute mode, and a kernel's wrong result. Each launch and context adds to $FAKE_CUDA_LOG. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int sticky, memory;

static int status_of(const char *function) {
    const char *path = getenv("FAKE_CUDA_STATE");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file) return 0;
    char name[64] = "", gpu[64] = "";
    int status = 0, fields = fscanf(file, "%63s %d %63s", name, &status, gpu);
    fclose(file);
    /* A third word limits the trouble to one GPU. */
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (strcmp(name, function) || (fields == 3 && (!visible || strcmp(gpu, visible)))) return 0;
    if (status == -1) sleep(600);
    return status;
}

static int logged(const char *function) {
    const char *path = getenv("FAKE_CUDA_LOG");
    FILE *file = path ? fopen(path, "a") : NULL;
    if (file) fprintf(file, "%s\n", function), fclose(file);
    return status_of(function);
}

void poison(int code) { sticky = code; }
int cuCtxSynchronize(void) { return sticky; }
int cuCtxGetCurrent(void **context) {
    *context = &sticky;
    return 0;
}

int cuInit(unsigned flags) { return status_of(__func__); }
int cuDeviceGet(int *device, int ordinal) { return status_of(__func__); }
int cuDeviceGetAttribute(int *mode, int attribute, int device) {
    *mode = status_of("exclusive");
    return 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { return logged(__func__); }
int cuCtxSetCurrent(void *context) { return 0; }
int cuModuleLoadData(void **module, const char *ptx) {
    const char *store = strstr(ptx, "[address], ");
    if (store) memory = atoi(store + strlen("[address], "));
    return status_of(__func__);
}
int cuModuleGetFunction(void **kernel, void *module, const char *name) { return 0; }
int cuMemAlloc_v2(void **buffer, size_t size) { return status_of(__func__); }
int cuLaunchKernel(void) { return logged(__func__); }
int cuMemcpyDtoH_v2(int *result, void *buffer, size_t size) {
    *result = memory + status_of("wrong");
    return status_of(__func__);
}
