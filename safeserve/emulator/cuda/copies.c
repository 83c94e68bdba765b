/* Copies, and what the host sees when it reads device memory.
 *
 * No kernel writes its result, and PyTorch reuses blocks, so a result's memory still holds what its last owner left.
 * Host code that took such leftovers for a token or a length would crash, or fill the RAM. So the host reads true
 * values only where they were copied in after the last kernel. Everything else reads as zero.
 */
#include "emulator.h"

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Enough for the indices of a step, which vllm_kernels.c reads. Larger copies are weights, which must take no RAM. */
enum { MOST_KEPT_BYTES = 256 << 10 };
/* Reading back follows closely on copying in, so a few recent copies are enough. */
enum { MOST_KNOWN_RANGES = 64 };

static __thread struct { const char *start, *end; } known[MOST_KNOWN_RANGES];
static __thread size_t known_count;

void mark_as_known(const void *start, size_t bytes) {
    size_t index = known_count++ % MOST_KNOWN_RANGES;
    known[index].start = start;
    known[index].end = (const char *)start + bytes;
}

void forget_known_values(void) { known_count = 0; }

static bool is_known(const char *start, size_t bytes) {
    for (size_t index = 0; index < known_count && index < MOST_KNOWN_RANGES; index++)
        if (known[index].start <= start && start + bytes <= known[index].end) return true;
    return !is_on_device(start) || claim_imitated_result(start);
}

/* Sleep mode copies all weights to pinned memory. Dropping those pages zeroes them without taking RAM. */
static void write_zeros(char *start, size_t bytes) {
    struct range range;
    size_t host_page_bytes = getpagesize(), dropped = 0;
    if (find_allocation(start, &range) && range.kind == PINNED_MEMORY && (uintptr_t)start % host_page_bytes == 0) {
        dropped = bytes - bytes % host_page_bytes;
        madvise(start, dropped, MADV_DONTNEED);
    }
    memset(start + dropped, 0, bytes - dropped);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    if (bytes == 0 || capture_node()) return cudaSuccess;
    bool values_are_true = is_known(from, bytes);
    if (!is_on_device(to)) {
        if (values_are_true)
            memmove(to, from, bytes);
        else
            write_zeros(to, bytes);
    } else if (values_are_true && bytes <= MOST_KEPT_BYTES) {
        memmove(to, from, bytes);
        mark_as_known(to, bytes);
    } else {
        forget_known_values(); /* It may have overwritten some. */
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (is_on_device(to)) return count_kernel();
    for (size_t row = 0; row < height; row++)
        cudaMemcpy((char *)to + row * to_pitch, (const char *)from + row * from_pitch, width, kind);
    return cudaSuccess;
}
