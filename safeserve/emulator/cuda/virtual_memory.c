/* The driver's virtual memory: addresses and physical memory are obtained apart, and then mapped to each other.
 * vLLM's extensible KV cache and its sleep mode use it, as do PyTorch's expandable segments.
 */
#include "emulator.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

/* It returns to the card only when its handle has been released and its last mapping has gone. */
struct physical_memory {
    int device;
    size_t device_bytes; /* 0 if it lies on the host */
    atomic_int users;
};

static struct range_set mappings;

static void stop_using(struct physical_memory *memory) {
    if (atomic_fetch_sub(&memory->users, 1) > 1) return;
    give_back_to_device(memory->device, memory->device_bytes);
    free(memory);
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *bytes = PAGE_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr wish,
                             unsigned long long flags) {
    *start = (CUdeviceptr)allocate_range(RESERVED_ADDRESSES, bytes);
    return *start ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) { return (CUresult)free_range((void *)start); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    bool on_device = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    int device = on_device ? properties->location.id : current_device();
    size_t device_bytes = on_device ? bytes : 0;
    cudaError_t error = take_from_device(device, device_bytes);
    if (error != cudaSuccess) return (CUresult)error;
    struct physical_memory *memory = malloc(sizeof *memory);
    *memory = (struct physical_memory){device, device_bytes, .users = 1};
    *handle = (CUmemGenericAllocationHandle)memory;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    stop_using((struct physical_memory *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    struct physical_memory *memory = (struct physical_memory *)handle;
    atomic_fetch_add(&memory->users, 1);
    add_range(&mappings, (struct range){(char *)start, bytes, MAPPING, memory->device, memory});
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    for (char *page = (char *)start; page < (char *)start + bytes; page += PAGE_BYTES) {
        struct range mapping;
        if (remove_range(&mappings, page, &mapping)) stop_using(mapping.mapped);
    }
    madvise((void *)start, bytes, MADV_DONTNEED);
    return CUDA_SUCCESS;
}

/* No process can map another's emulated memory. */
CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
    return CUDA_ERROR_NOT_SUPPORTED;
}
