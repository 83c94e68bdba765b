/* A stub libnvidia-ml for the real nvidia-ml-py to load. Every nvmlInit reads the file named by STUB_NVML again:
 *
 *   gpu TOTAL RESERVED FREE PARENT QUIRKS UUID NAME...     PARENT is -1, or the card that a MIG slice is part of
 *   process GPU PID BYTES GRAPHICS
 *   ledger GPU PATH                                        adds the running holders in a ledger of shared_card.py
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long long u64;
enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9 };
enum { NO_MEMORY_INFO = 1, NO_V2 = 2, NO_PROCESSES = 4 };
static struct gpu { u64 total, reserved, free; int parent, quirks; char uuid[80], name[96]; } gpus[64];
static struct holder { int gpu; unsigned pid; u64 bytes; int graphics; } holders[64];
static int gpu_count, holder_count;
struct process_info { unsigned pid; u64 bytes; unsigned instance, compute_instance; };

static int is_running(unsigned pid) {
    char text[512] = "", *name_end;
    snprintf(text, sizeof text, "/proc/%u/stat", pid);
    FILE *file = fopen(text, "r");
    if (!file) return 0;
    name_end = fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
    fclose(file);
    return name_end && !strchr("ZX", name_end[2]);
}

static void load_ledger(int gpu, const char *path) {
    FILE *file = fopen(path, "r");
    struct holder h = {0};
    if (!file) return;
    while (3 == fscanf(file, "%d %u %llu", &h.gpu, &h.pid, &h.bytes)) {
        if (h.gpu != gpu || !is_running(h.pid)) continue;
        holders[holder_count++] = h;
        gpus[gpu].free -= h.bytes < gpus[gpu].free ? h.bytes : gpus[gpu].free;
    }
    fclose(file);
}

static int load(void) {
    const char *path = getenv("STUB_NVML");
    FILE *file = path ? fopen(path, "r") : NULL;
    char line[512], ledger[512];
    int gpu;
    if (!file) return NO_DRIVER;
    gpu_count = holder_count = 0;
    while (fgets(line, sizeof line, file)) {
        struct gpu *g = &gpus[gpu_count];
        struct holder *h = &holders[holder_count];
        gpu_count += 7 == sscanf(line, "gpu %llu %llu %llu %d %d %79s %95[^\n]", &g->total, &g->reserved, &g->free,
                                 &g->parent, &g->quirks, g->uuid, g->name);
        holder_count += 4 == sscanf(line, "process %d %u %llu %d", &h->gpu, &h->pid, &h->bytes, &h->graphics);
        if (2 == sscanf(line, "ledger %d %511[^\n]", &gpu, ledger)) load_ledger(gpu, ledger);
    }
    fclose(file);
    return OK;
}

static int nth_child(int parent, unsigned n, struct gpu **found) {
    for (int i = 0; i < gpu_count; i++)
        if (gpus[i].parent == parent && n-- == 0) return *found = &gpus[i], OK;
    return NOT_FOUND;
}

static int list(struct gpu *g, int graphics, unsigned *count, struct process_info *out) {
    unsigned room = *count, n = 0;
    if (g->quirks & NO_PROCESSES) return NO_PERMISSION;
    for (struct holder *h = holders; h < holders + holder_count; h++)
        if (h->gpu == g - gpus && h->graphics == graphics && n++ < room)
            out[n - 1] = (struct process_info){h->pid, h->bytes, 0, 0};
    *count = n;
    return n > room ? TOO_SMALL : OK;
}

int nvmlInitWithFlags(unsigned flags) { return load(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stub error"; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, struct gpu **g) { return nth_child(-1, i, g); }
int nvmlDeviceGetMigDeviceHandleByIndex(struct gpu *g, unsigned i, struct gpu **s) { return nth_child(g - gpus, i, s); }
int nvmlDeviceGetMaxMigDeviceCount(struct gpu *g, unsigned *count) { return *count = 7, OK; }
int nvmlDeviceGetName(struct gpu *g, char *out, unsigned size) { return snprintf(out, size, "%s", g->name), OK; }
int nvmlDeviceGetUUID(struct gpu *g, char *out, unsigned size) { return snprintf(out, size, "%s", g->uuid), OK; }
int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *g, unsigned *n, void *out) { return list(g, 0, n, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(struct gpu *g, unsigned *n, void *out) { return list(g, 1, n, out); }

int nvmlDeviceGetCount_v2(unsigned *count) {
    struct gpu *g;
    for (*count = 0; nth_child(-1, *count, &g) == OK;) ++*count;
    return OK;
}

int nvmlDeviceGetMigMode(struct gpu *g, unsigned *current, unsigned *pending) {
    struct gpu *slice;
    *current = *pending = 1;
    return nth_child(g - gpus, 0, &slice) == OK ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(struct gpu *g, u64 *out) {
    out[0] = g->total, out[1] = g->free, out[2] = g->total - g->free;
    return g->quirks & NO_MEMORY_INFO ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMemoryInfo_v2(struct gpu *g, u64 *out) {
    out[1] = g->total, out[2] = g->reserved, out[3] = g->free, out[4] = g->total - g->reserved - g->free;
    return g->quirks & (NO_MEMORY_INFO | NO_V2) ? NOT_SUPPORTED : OK;
}
