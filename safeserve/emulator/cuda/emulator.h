/* A CUDA that runs no kernels, but keeps honest books of device memory.
 *
 * One library stands in for libcudart, libcuda, cuBLAS, NCCL and NVML. These sources have the functions that must do
 * something. build.py generates all the others, which only report success or count a kernel.
 *
 * The runtime (cudaX) and the driver (cuX) give the same numbers to the errors that are used here.
 */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "machine.h"

#pragma GCC visibility push(hidden)

/* The driver hands out device memory in pages of this size. */
#define PAGE_BYTES ((size_t)2 << 20)

/* ---- devices.c */

int current_device(void);
/* Takes memory from a device. The first call for a device also pays for this process's context on it. */
cudaError_t take_from_device(int device, size_t bytes);
void give_back_to_device(int device, size_t bytes);

/* ---- driver_costs.c: each is for the current device, and fails if that has no room. */

cudaError_t charge_for_cublas(void);
cudaError_t charge_for_kernel(const void *function);
cudaError_t charge_for_graph(size_t nodes);
void refund_graph(int device, size_t nodes);
void note_reading_of_free_memory(void);

/* ---- errors.c */

/* Returns `error`, and keeps it for cudaGetLastError. */
cudaError_t remember(cudaError_t error);

/* ---- ranges.c: sets of address ranges that do not overlap. Any thread may use them. */

struct range {
    char *start;
    size_t bytes;
    enum range_kind { DEVICE_MEMORY, RESERVED_ADDRESSES, PINNED_MEMORY, REGISTERED_MEMORY, MAPPING } kind;
    int device;
    struct physical_memory *mapped; /* only in a MAPPING */
};

struct range_set {
    void *root;
};

void add_range(struct range_set *set, struct range range);
/* Both copy the range that contains the address to `found`, and return whether there is one. */
bool find_range(struct range_set *set, const void *address, struct range *found);
bool remove_range(struct range_set *set, const void *address, struct range *found);

/* ---- memory.c */

/* Returns NULL if the host has no address space left. */
void *allocate_range(enum range_kind kind, size_t bytes);
cudaError_t free_range(void *start);
bool find_allocation(const void *address, struct range *found);
bool is_on_device(const void *address);

/* ---- copies.c */

/* These bytes of device memory hold true values, until the next kernel runs. */
void mark_as_known(const void *start, size_t bytes);
void forget_known_values(void);

/* ---- graphs.c */

/* If this thread is capturing a graph, adds a node to it and returns true: the work is then not done now. */
bool capture_node(void);

/* ---- kernels.c */

/* Whatever runs a kernel calls this. It returns success, which is 0 in every library that is emulated. */
int count_kernel(void);

/* ---- libraries.c */

int count_matrix_product(void);

/* ---- scales.c */

void imitate_check_of_scale(const void *function, void **arguments);

/* ---- vllm_kernels.c */

void imitate_vllm_kernel(const char *name, int programs, void **arguments);
/* Returns true once for each result of an imitated kernel. It stays true although other kernels have run since. */
bool claim_imitated_result(const void *start);

#pragma GCC visibility pop
