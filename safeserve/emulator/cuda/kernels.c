/* Loading kernels, asking about them, and launching them, which runs nothing. */
#include "emulator.h"

#include <string.h>

/* What every kernel is said to need. Libraries only work out their grids from these. */
enum { KERNEL_REGISTERS = 32, KERNEL_MOST_THREADS = 1024, ACTIVE_BLOCKS = 2, ACTIVE_CLUSTERS = 16 };
enum { KERNEL_MOST_SHARED_BYTES = 48 << 10, TURING = 75 };

/* The handle of every module and library. The handle of a kernel from one is its name. */
static void *some_module;

int count_kernel(void) {
    if (!capture_node()) forget_known_values();
    return 0;
}

/* ---- Kernels that nvcc compiled into a library. It generates these calls, and no public header declares them. */

void **__cudaRegisterFatBinary(void *binary) { return &some_module; }

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *function) {
    *kernel = (cudaKernel_t)function;
    return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void *stream) {
    *(cudaStream_t *)stream = NULL;
    return cudaSuccess;
}

/* From CUDA 13 on, nvcc launches through this, and before that through the public function. */
cudaError_t __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                               cudaStream_t stream) {
    cudaError_t error = charge_for_kernel(function);
    if (error != cudaSuccess || capture_node()) return remember(error);
    forget_known_values();
    imitate_check_of_scale(function, arguments);
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return __cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    /* CUB refuses an architecture that the wheel was not compiled for, and an 8.9 card runs the code for 8.0. */
    int capability = machine()->major * 10 + machine()->minor;
    int compiled_for = capability == TURING ? TURING : capability / 10 * 10;
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = KERNEL_MOST_THREADS,
        .numRegs = KERNEL_REGISTERS,
        .maxDynamicSharedSizeBytes = KERNEL_MOST_SHARED_BYTES,
        .ptxVersion = compiled_for,
        .binaryVersion = compiled_for,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function, int threads,
                                                          size_t shared_bytes) {
    *blocks = ACTIVE_BLOCKS;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

cudaError_t cudaOccupancyMaxActiveClusters(int *clusters, const void *function, const cudaLaunchConfig_t *launch) {
    *clusters = ACTIVE_CLUSTERS;
    return cudaSuccess;
}

/* ---- Kernels that are compiled while the program runs, as Triton's are */

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    *module = (CUmodule)&some_module;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return cuModuleLoad(module, NULL); }

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
    return cuModuleLoad(module, NULL);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)strdup(name);
    return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options, void **jit_values,
                           unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
    *library = (CUlibrary)&some_module;
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    *kernel = (CUkernel)strdup(name);
    return CUDA_SUCCESS;
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_options, void **jit_values,
                               unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
    *library = (CUlibrary)&some_module;
    return CUDA_SUCCESS;
}

/* DeepGEMM compiles one kernel into each library, and finds it by listing them. */
CUresult cuLibraryGetKernelCount(unsigned *count, CUlibrary library) {
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuLibraryEnumerateKernels(CUkernel *kernels, unsigned count, CUlibrary library) {
    return cuLibraryGetKernel(kernels, library, "");
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    *function = (CUfunction)kernel;
    return CUDA_SUCCESS;
}

#if CUDART_VERSION >= 12080
cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *image, enum cudaJitOption *jit_options,
                                void **jit_values, unsigned jit_count, enum cudaLibraryOption *options, void **values,
                                unsigned count) {
    *library = (cudaLibrary_t)&some_module;
    return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library, const char *name) {
    return (cudaError_t)cuLibraryGetKernel(kernel, library, name);
}
#endif

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = KERNEL_MOST_THREADS; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = KERNEL_REGISTERS; break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute which, CUkernel kernel, CUdevice device) {
    return cuFuncGetAttribute(value, which, (CUfunction)kernel);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
    *blocks = ACTIVE_BLOCKS;
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction function, const CUlaunchConfig *launch) {
    *clusters = ACTIVE_CLUSTERS;
    return CUDA_SUCCESS;
}

/* Triton launches through this. */
CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **arguments, void **extra) {
    cudaError_t error = charge_for_kernel(function);
    if (error != cudaSuccess || capture_node()) return (CUresult)error;
    forget_known_values();
    if (function) imitate_vllm_kernel((const char *)function, launch->gridDimX, arguments);
    return CUDA_SUCCESS;
}
