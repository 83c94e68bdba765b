/* cuBLAS and NCCL. PyTorch allocates cuBLAS's workspace itself, so only what these libraries take directly is booked.
 *
 * Their headers are not included, so only the leading parameters that are used are named.
 */
#include "emulator.h"

#include <stdatomic.h>
#include <string.h>

enum { SUCCESS = 0, CUBLAS_STATUS_ALLOC_FAILED = 3, NCCL_UNHANDLED_CUDA_ERROR = 1 };
enum { HEURISTIC_RESULT_BYTES = 96 }; /* the size of cublasLtMatmulHeuristicResult_t */

/* Nothing looks behind a handle, but PyTorch keys its workspaces by them, so they must differ. */
static void *new_handle(void) {
    static atomic_size_t handles_given;
    return (void *)++handles_given;
}

/* ---- cuBLAS */

int count_matrix_product(void) {
    return charge_for_cublas() == cudaSuccess ? count_kernel() : CUBLAS_STATUS_ALLOC_FAILED;
}

int cublasCreate_v2(void **handle) {
    *handle = new_handle();
    return take_from_device(current_device(), 0) == cudaSuccess ? SUCCESS : CUBLAS_STATUS_ALLOC_FAILED;
}

int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }

int cublasGetMathMode(void *handle, int *mode) {
    *mode = 0;
    return SUCCESS;
}

int cublasGetPointerMode_v2(void *handle, int *mode) {
    *mode = 0;
    return SUCCESS;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    memset(results, 0, HEURISTIC_RESULT_BYTES);
    *found = 1;
    return SUCCESS;
}

/* ---- NCCL */

int ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE; /* build.py copies it from the real header */
    return SUCCESS;
}

const char *ncclGetErrorString(int error) {
    return error == SUCCESS ? "no error" : "unhandled cuda error (run with NCCL_DEBUG=INFO for details)";
}

const char *ncclGetLastError(void *communicator) { return "Cuda failure 2 'out of memory'"; }

int ncclCommInitRank(void **communicator) {
    if (take_from_device(current_device(), machine()->communicator_bytes) != cudaSuccess)
        return NCCL_UNHANDLED_CUDA_ERROR;
    *communicator = new_handle();
    return SUCCESS;
}

int ncclCommInitRankConfig(void **communicator) { return ncclCommInitRank(communicator); }

int ncclCommGetAsyncError(void *communicator, int *error) {
    *error = SUCCESS;
    return SUCCESS;
}
