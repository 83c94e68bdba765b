/* The devices that a process sees, their properties, and its context on each. */
#include "emulator.h"

#include <stdint.h>
#include <stdio.h>

/* These are the same on every card since Volta. */
enum {
    WARP_THREADS = 32,
    MOST_BLOCK_THREADS = 1024,
    MOST_BLOCK_DEPTH = 64,
    MOST_GRID_HEIGHT = 65535,
    REGISTERS = 65536,
    DEFAULT_SHARED_BYTES = 48 << 10,
    CONSTANT_BYTES = 64 << 10,
};
/* Since Ampere, CUDA keeps this much of a multiprocessor's shared memory from each block. */
enum { RESERVED_SHARED_BYTES = 1024, AMPERE = 8, HOPPER = 9 };
/* These only feed estimates of speed, but must not be zero. */
enum { CLOCK_KHZ = 2000000, BUS_BITS = 384, BLOCKS_PER_MULTIPROCESSOR = 16 };

static __thread int selected_device;

int current_device(void) { return selected_device; }

static bool has_context(int device) {
    /* A process with no context must stay free to change CUDA_VISIBLE_DEVICES, which card_of_device would end. */
    bool has_any = false;
    for (int card = 0; card < MOST_CARDS; card++) has_any |= ledger_own_bytes(card) > 0;
    return has_any && card_of_device(device) >= 0 && ledger_own_bytes(card_of_device(device)) > 0;
}

cudaError_t take_from_device(int device, size_t bytes) {
    int card = card_of_device(device);
    if (card < 0) return device_count() > 0 ? cudaErrorInvalidDevice : cudaErrorNoDevice;
    if (!has_context(device) && !ledger_take(card, machine()->context_bytes)) return cudaErrorMemoryAllocation;
    return bytes == 0 || ledger_take(card, bytes) ? cudaSuccess : cudaErrorMemoryAllocation;
}

void give_back_to_device(int device, size_t bytes) { ledger_give_back(card_of_device(device), bytes); }

static int attribute(int which) {
    const struct machine *card = machine();
    int reserved_shared_bytes = card->major >= AMPERE ? RESERVED_SHARED_BYTES : 0;
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card->major;
    case cudaDevAttrComputeCapabilityMinor: return card->minor;
    case cudaDevAttrMultiProcessorCount: return card->multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card->threads_per_multiprocessor;
    case cudaDevAttrL2CacheSize: return card->l2_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card->shared_bytes_per_multiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card->shared_bytes_per_multiprocessor - reserved_shared_bytes;
    case cudaDevAttrReservedSharedMemoryPerBlock: return reserved_shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerBlock: return DEFAULT_SHARED_BYTES;
    case cudaDevAttrTotalConstantMemory: return CONSTANT_BYTES;
    case cudaDevAttrWarpSize: return WARP_THREADS;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return MOST_BLOCK_THREADS;
    case cudaDevAttrMaxBlockDimZ: return MOST_BLOCK_DEPTH;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return MOST_GRID_HEIGHT;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTERS;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return BLOCKS_PER_MULTIPROCESSOR;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return CLOCK_KHZ;
    case cudaDevAttrGlobalMemoryBusWidth: return BUS_BITS;
    case cudaDevAttrClusterLaunch: return card->major >= HOPPER;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrCooperativeLaunch:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return true;
    default: return 0;
    }
}

/* ---- The runtime */

cudaError_t cudaGetDeviceCount(int *count) {
    *count = device_count();
    return remember(*count > 0 ? cudaSuccess : cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *device) {
    *device = selected_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    cudaError_t error = take_from_device(device, 0);
    if (error == cudaSuccess) selected_device = device;
    return remember(error);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    *value = attribute(which);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    int card = card_of_device(device);
    if (card < 0) return remember(cudaErrorInvalidDevice);
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = machine()->total_bytes,
        .major = machine()->major,
        .minor = machine()->minor,
        .multiProcessorCount = machine()->multiprocessors,
        .maxThreadsPerMultiProcessor = machine()->threads_per_multiprocessor,
        .l2CacheSize = machine()->l2_bytes,
        .sharedMemPerMultiprocessor = machine()->shared_bytes_per_multiprocessor,
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .reservedSharedMemPerBlock = attribute(cudaDevAttrReservedSharedMemoryPerBlock),
        .sharedMemPerBlock = DEFAULT_SHARED_BYTES,
        .totalConstMem = CONSTANT_BYTES,
        .warpSize = WARP_THREADS,
        .maxThreadsPerBlock = MOST_BLOCK_THREADS,
        .maxThreadsDim = {MOST_BLOCK_THREADS, MOST_BLOCK_THREADS, MOST_BLOCK_DEPTH},
        .maxGridSize = {INT32_MAX, MOST_GRID_HEIGHT, MOST_GRID_HEIGHT},
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .maxBlocksPerMultiProcessor = BLOCKS_PER_MULTIPROCESSOR,
        .memoryBusWidth = BUS_BITS,
        .clusterLaunch = attribute(cudaDevAttrClusterLaunch),
        .unifiedAddressing = true,
        .canMapHostMemory = true,
        .cooperativeLaunch = true,
        .pciBusID = card, /* nvml.c reads it back */
        .uuid.bytes = {0xe0 | card}, /* as write_card_uuid spells it */
    };
    snprintf(properties->name, sizeof properties->name, "%s", machine()->name);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int room, int device) {
    snprintf(text, room, "0000:%02X:00.0", card_of_device(device));
    return cudaSuccess;
}

/* No process can map another's emulated memory, so vLLM must use NCCL and not its own all-reduce. */
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = false;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    cudaError_t error = take_from_device(selected_device, 0);
    if (error != cudaSuccess) return remember(error);
    note_reading_of_free_memory();
    *free_bytes = ledger_free_bytes(card_of_device(selected_device));
    *total_bytes = machine()->total_bytes;
    return cudaSuccess;
}

/* ---- The driver. The handle of a context is its device plus one, since NULL means none. */

CUresult cuDeviceGetCount(int *count) {
    *count = device_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < device_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    snprintf(name, room, "%s", machine()->name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = attribute(which);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    *bytes = machine()->total_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    return (CUresult)cudaMemGetInfo(free_bytes, total_bytes);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = has_context(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)(intptr_t)(device + 1);
    return (CUresult)take_from_device(device, 0);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)(intptr_t)(has_context(selected_device) ? selected_device + 1 : 0);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (context) selected_device = (intptr_t)context - 1;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = selected_device;
    return CUDA_SUCCESS;
}
