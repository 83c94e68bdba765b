/* Allocations. Device memory is the host's address space, which takes no RAM as long as nothing touches it. */
#include "emulator.h"

#include <stdint.h>
#include <sys/mman.h>

static struct range_set allocations;

static size_t whole_pages(size_t bytes) { return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

void *allocate_range(enum range_kind kind, size_t bytes) {
    bytes = whole_pages(bytes);
    /* Callers count on the driver's alignment, so map one page more and cut off both ends. */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *mapped = mmap(NULL, bytes + PAGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    char *start = (char *)whole_pages((uintptr_t)mapped);
    munmap(mapped, start - mapped);
    munmap(start + bytes, mapped + PAGE_BYTES - start);
    madvise(start, bytes, MADV_NOHUGEPAGE); /* or writing one byte would take 2 MiB of RAM */
    madvise(start, bytes, MADV_DONTDUMP);
    add_range(&allocations, (struct range){.start = start, .bytes = bytes, .kind = kind, .device = current_device()});
    return start;
}

cudaError_t free_range(void *start) {
    struct range range;
    if (!remove_range(&allocations, start, &range)) return cudaErrorInvalidValue;
    if (range.kind == DEVICE_MEMORY) give_back_to_device(range.device, range.bytes);
    if (range.kind != REGISTERED_MEMORY) munmap(range.start, range.bytes);
    return cudaSuccess;
}

bool find_allocation(const void *address, struct range *found) { return find_range(&allocations, address, found); }

static enum cudaMemoryType memory_type(const void *address, struct range *range) {
    *range = (struct range){.start = (char *)address, .device = current_device()};
    if (!find_allocation(address, range)) return cudaMemoryTypeUnregistered;
    bool on_device = range->kind == DEVICE_MEMORY || range->kind == RESERVED_ADDRESSES;
    return on_device ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
}

bool is_on_device(const void *address) {
    struct range range;
    return memory_type(address, &range) == cudaMemoryTypeDevice;
}

/* ---- Device memory */

cudaError_t cudaMalloc(void **start, size_t bytes) {
    *start = NULL;
    cudaError_t error = take_from_device(current_device(), whole_pages(bytes));
    if (error != cudaSuccess || bytes == 0) return remember(error);
    *start = allocate_range(DEVICE_MEMORY, bytes);
    if (*start) return cudaSuccess;
    /* Not "out of memory", which would be taken for the card's. */
    give_back_to_device(current_device(), whole_pages(bytes));
    return remember(cudaErrorNotSupported);
}

/* Programs free NULL in order to create the context. */
cudaError_t cudaFree(void *start) {
    return remember(start ? free_range(start) : take_from_device(current_device(), 0));
}

cudaError_t cudaMallocAsync(void **start, size_t bytes, cudaStream_t stream) { return cudaMalloc(start, bytes); }

cudaError_t cudaFreeAsync(void *start, cudaStream_t stream) { return cudaFree(start); }

CUresult cuMemAlloc(CUdeviceptr *start, size_t bytes) { return (CUresult)cudaMalloc((void **)start, bytes); }

CUresult cuMemFree(CUdeviceptr start) { return (CUresult)cudaFree((void *)start); }

/* ---- Host memory that a device can reach */

cudaError_t cudaHostAlloc(void **start, size_t bytes, unsigned flags) {
    *start = allocate_range(PINNED_MEMORY, bytes > 0 ? bytes : 1);
    return remember(*start ? cudaSuccess : cudaErrorNotSupported);
}

cudaError_t cudaMallocHost(void **start, size_t bytes) { return cudaHostAlloc(start, bytes, 0); }

cudaError_t cudaFreeHost(void *start) { return cudaFree(start); }

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned flags) {
    struct range range = {.start = start, .bytes = bytes, .kind = REGISTERED_MEMORY, .device = current_device()};
    add_range(&allocations, range);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) { return remember(free_range(start)); }

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
    *on_device = on_host;
    return cudaSuccess;
}

/* ---- What an address is */

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    struct range range;
    enum cudaMemoryType type = memory_type(address, &range);
    *attributes = (struct cudaPointerAttributes){
        .type = type,
        .device = range.device,
        .devicePointer = (void *)address,
        .hostPointer = type == cudaMemoryTypeDevice ? NULL : (void *)address,
    };
    return cudaSuccess;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    struct range range;
    enum cudaMemoryType type = memory_type((void *)address, &range);
    switch (which) {
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr *)value = address; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)value = (CUdeviceptr)range.start; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)value = range.bytes; break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)value = type; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = range.device; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}
