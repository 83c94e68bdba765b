/* NVML, which shows every card whatever CUDA_VISIBLE_DEVICES says. The functions that are not here are "not supported".
 *
 * No wheel has NVML's header, so its types are declared here as nvidia-ml-py declares them.
 */
#include "emulator.h"

#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { P2P_NOT_SUPPORTED = 5 };

typedef intptr_t handle; /* a card plus one, since NULL means none */

struct memory_v1 { unsigned long long total, free, used; };
struct memory_v2 { unsigned version; unsigned long long total, reserved, free, used; };
struct process_v1 { unsigned pid; unsigned long long bytes; };
struct process_v3 { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return "Not Supported"; }

int nvmlSystemGetDriverVersion(char *text, unsigned room) {
    snprintf(text, room, "580.0.0"); /* the first series that has CUDA 13 */
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion(int *version) { return cudaDriverGetVersion(version); }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cudaDriverGetVersion(version); }

/* ---- Finding a card */

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = machine()->cards;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned card, handle *found) {
    *found = card + 1;
    return card < machine()->cards ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, handle *found) {
    unsigned bus;
    return sscanf(address, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus, found) : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, handle *found) {
    for (size_t card = 0; card < machine()->cards; card++) {
        char uuid[64];
        write_card_uuid(card, uuid, sizeof uuid);
        if (strcmp(uuid, wanted) == 0) return nvmlDeviceGetHandleByIndex_v2(card, found);
    }
    return NOT_FOUND;
}

/* ---- What a card is */

int nvmlDeviceGetIndex(handle device, unsigned *card) {
    *card = device - 1;
    return SUCCESS;
}

int nvmlDeviceGetName(handle device, char *text, unsigned room) {
    snprintf(text, room, "%s", machine()->name);
    return SUCCESS;
}

int nvmlDeviceGetUUID(handle device, char *text, unsigned room) {
    write_card_uuid(device - 1, text, room);
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(handle device, int *major, int *minor) {
    *major = machine()->major;
    *minor = machine()->minor;
    return SUCCESS;
}

int nvmlDeviceGetP2PStatus(handle device, handle peer, int capability, int *status) {
    *status = P2P_NOT_SUPPORTED;
    return SUCCESS;
}

/* ---- Who uses it */

int nvmlDeviceGetMemoryInfo(handle device, struct memory_v1 *memory) {
    size_t total = machine()->total_bytes, free = ledger_free_bytes(device - 1);
    *memory = (struct memory_v1){total, free, total - free};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(handle device, struct memory_v2 *memory) {
    size_t total = machine()->total_bytes, free = ledger_free_bytes(device - 1);
    *memory = (struct memory_v2){memory->version, total, .reserved = 0, free, total - free};
    return SUCCESS;
}

static int list_processes(handle device, bool desktops, unsigned *count, struct process_v3 *processes) {
    struct holder holders[MOST_HOLDERS];
    int holder_count = ledger_holders(device - 1, holders);
    unsigned room = *count;
    *count = 0;
    for (struct holder *holder = holders; holder < holders + holder_count; holder++) {
        if (holder->is_desktop != desktops) continue;
        if (*count < room) processes[*count] = (struct process_v3){holder->pid, holder->bytes, UINT32_MAX, UINT32_MAX};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle device, unsigned *count, struct process_v3 *processes) {
    return list_processes(device, false, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(handle device, unsigned *count, struct process_v3 *processes) {
    return list_processes(device, true, count, processes);
}

/* PyTorch calls this for the list of processes in its out-of-memory error. */
int nvmlDeviceGetComputeRunningProcesses(handle device, unsigned *count, struct process_v1 *processes) {
    struct process_v3 all[MOST_HOLDERS];
    unsigned room = *count;
    *count = MOST_HOLDERS;
    list_processes(device, false, count, all);
    for (unsigned index = 0; index < *count && index < room; index++)
        processes[index] = (struct process_v1){all[index].pid, all[index].bytes};
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}
