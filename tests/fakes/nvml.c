/* A stand-in for libnvidia-ml.so.1. It never calls a real driver.
 *
 * nvmlInit reads the file that FAKE_NVML_STATE names. The first line is its own return code.
 * Each further line is a card, or a MIG instance of an earlier card:
 *     parent (-1 for a card)|return code of its handle|bytes|major|minor|uuid|name
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7,
       DRIVER_NOT_LOADED = 9, MAX_DEVICES = 64 };

typedef struct {
    int parent, status, major, minor;
    unsigned slot;
    unsigned long long bytes;
    char uuid[96], name[96];
} Device;

static Device devices[MAX_DEVICES];
static int total;

static unsigned children(int parent, int among) {
    unsigned count = 0;
    for (int i = 0; i < among; i++) count += devices[i].parent == parent;
    return count;
}

static int child(int parent, unsigned slot, Device **handle) {
    for (Device *d = devices; d < devices + total; d++) {
        if (d->parent == parent && d->slot == slot) {
            *handle = d;
            return d->status;
        }
    }
    return NOT_FOUND;
}

static int copy(const char *text, char *buffer, unsigned size) {
    snprintf(buffer, size, "%s", text);
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    const char *path = getenv("FAKE_NVML_STATE");
    FILE *state = path ? fopen(path, "r") : NULL;
    int status;
    if (!state) return DRIVER_NOT_LOADED;
    if (fscanf(state, "%d", &status) != 1) status = DRIVER_NOT_LOADED;
    for (total = 0; total < MAX_DEVICES; total++) {
        Device *d = &devices[total];
        if (fscanf(state, "%d|%d|%llu|%d|%d|%95[^|]|%95[^\n]", &d->parent, &d->status, &d->bytes,
                   &d->major, &d->minor, d->uuid, d->name) != 7) break;
        d->slot = children(d->parent, total);
    }
    fclose(state);
    return status;
}

int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return copy("590.48.01", text, size); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = children(-1, total); return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **d) { return child(-1, index, d); }
int nvmlDeviceGetUUID(Device *d, char *text, unsigned size) { return copy(d->uuid, text, size); }
int nvmlDeviceGetName(Device *d, char *text, unsigned size) { return copy(d->name, text, size); }
int nvmlDeviceGetGpuInstanceId(Device *d, unsigned *id) { *id = d->slot + 1; return SUCCESS; }
int nvmlDeviceGetComputeInstanceId(Device *d, unsigned *id) { *id = 0; return SUCCESS; }

int nvmlDeviceGetMemoryInfo(Device *d, unsigned long long *total_free_used) {
    total_free_used[0] = total_free_used[1] = d->bytes;
    total_free_used[2] = 0;
    return d->bytes ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetCudaComputeCapability(Device *d, int *major, int *minor) {
    *major = d->major;
    *minor = d->minor;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *count) { *count = 7; return SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned slot, Device **instance) {
    return child(d - devices, slot, instance);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **handle) {
    for (*handle = devices; *handle < devices + total; ++*handle)
        if (!strcmp((*handle)->uuid, uuid)) return SUCCESS;
    return NOT_FOUND;
}

/* Lists a neighbour whose figure swings, and this process once it has set FAKE_NVML_OWN_BYTES. */
typedef struct { unsigned pid; unsigned long long bytes; unsigned instance, compute; } Process;

int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *count, Process *processes) {
    static unsigned long long neighbour;
    const char *own = getenv("FAKE_NVML_OWN_BYTES");
    *count = own ? 2 : 1;
    if (!processes) return INSUFFICIENT_SIZE;
    processes[0] = (Process){1, neighbour += 64 << 20, 0, 0};
    if (own) processes[1] = (Process){getpid(), strtoull(own, NULL, 10), 0, 0};
    return SUCCESS;
}

/* A copy named libcuda.so.1 lists cards as CUDA does. FAKE_CUDA_CARDS has 32 hex digits for each,
 * fastest first, and CUDA_VISIBLE_DEVICES chooses among them by single digits. */
enum { NO_DEVICE = 100, UUID_DIGITS = 32 };

int cuInit(unsigned flags) { return *getenv("FAKE_CUDA_CARDS") ? SUCCESS : NO_DEVICE; }

int cuDeviceGetCount(int *count) {
    const char *chosen = getenv("CUDA_VISIBLE_DEVICES");
    *count = chosen ? (strlen(chosen) + 1) / 2 : strlen(getenv("FAKE_CUDA_CARDS")) / UUID_DIGITS;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    const char *chosen = getenv("CUDA_VISIBLE_DEVICES");
    *device = chosen ? chosen[2 * ordinal] - '0' : ordinal;
    return SUCCESS;
}

int cuDeviceGetUuid(unsigned char *uuid, int device) {
    const char *digits = getenv("FAKE_CUDA_CARDS") + UUID_DIGITS * device;
    for (int i = 0; i < UUID_DIGITS / 2; i++) sscanf(digits + 2 * i, "%2hhx", uuid + i);
    return SUCCESS;
}

/* The suite's guard lets pynvml call the setters of no library that lacks this symbol. */
#ifndef AS_IF_REAL
int isStandIn(void) { return 1; }
#endif

/* Each setting is a number in the file $FAKE_GPU_SETTINGS/UUID.NAME, shared with smi.py. */
enum { NO_PERMISSION = 4, TOP_MHZ = 1980, LOWEST_MHZ = 345, STEP_MHZ = 15 };

static FILE *open_setting(Device *d, const char *name, const char *mode) {
    const char *folder = getenv("FAKE_GPU_SETTINGS");
    char path[4096];
    if (!folder) return NULL;
    snprintf(path, sizeof path, "%s/%s.%s", folder, d->uuid, name);
    return fopen(path, mode);
}

static unsigned get(Device *d, const char *name) {
    FILE *file = open_setting(d, name, "r");
    unsigned value = 0;
    if (!file) return 0;
    if (fscanf(file, "%u", &value) != 1) value = 0;
    fclose(file);
    return value;
}

static int set(Device *d, const char *name, unsigned value) {
    FILE *file = get(d, "needs_root") ? NULL : open_setting(d, name, "w");
    if (!file) return NO_PERMISSION;
    fprintf(file, "%u", value);
    fclose(file);
    return SUCCESS;
}

int nvmlDeviceSetGpuLockedClocks(Device *d, unsigned low, unsigned high) {
    if (get(d, "needs_root")) return NO_PERMISSION;
    if (get(d, "refuses")) return NOT_SUPPORTED;
    return get(d, "ignores") ? SUCCESS : set(d, "locked", high);
}

int nvmlDeviceResetGpuLockedClocks(Device *d) { return set(d, "locked", 0); }
int nvmlDeviceSetPersistenceMode(Device *d, unsigned on) { return set(d, "persistent", on); }
int nvmlDeviceGetPersistenceMode(Device *d, unsigned *on) { *on = get(d, "persistent"); return SUCCESS; }

int nvmlDeviceGetUtilizationRates(Device *d, unsigned *gpu_and_memory) {
    gpu_and_memory[0] = gpu_and_memory[1] = get(d, "busy");
    return SUCCESS;
}

int nvmlDeviceGetClockInfo(Device *d, unsigned kind, unsigned *mhz) {
    *mhz = get(d, "idle") ? LOWEST_MHZ : get(d, "locked") ? get(d, "locked") : TOP_MHZ;
    return SUCCESS;
}

int nvmlDeviceGetCurrentClocksEventReasons(Device *d, unsigned long long *reasons) {
    *reasons = get(d, "idle");
    return SUCCESS;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device *d, unsigned long long *reasons) {
    return nvmlDeviceGetCurrentClocksEventReasons(d, reasons);
}

int nvmlDeviceGetSupportedMemoryClocks(Device *d, unsigned *count, unsigned *mhz) {
    *count = 1;
    if (!mhz) return INSUFFICIENT_SIZE;
    *mhz = 3201;
    return SUCCESS;
}

int nvmlDeviceGetSupportedGraphicsClocks(Device *d, unsigned memory, unsigned *count, unsigned *mhz) {
    *count = (TOP_MHZ - LOWEST_MHZ) / STEP_MHZ + 1;
    if (!mhz) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) mhz[i] = TOP_MHZ - i * STEP_MHZ;
    return SUCCESS;
}
