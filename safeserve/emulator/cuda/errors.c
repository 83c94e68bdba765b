/* Error codes and their texts, which PyTorch and vLLM put in their own messages. */
#include "emulator.h"

static const struct error {
    cudaError_t code;
    const char *runtime_name, *driver_name, *text;
} ERRORS[] = {
    {cudaSuccess, "cudaSuccess", "CUDA_SUCCESS", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    /* The last row stands for every other code. */
    {cudaErrorNotSupported, "cudaErrorNotSupported", "CUDA_ERROR_NOT_SUPPORTED", "not supported by the emulated GPU"},
};

static __thread cudaError_t last_error;

static const struct error *describe(int code) {
    const struct error *row = ERRORS, *last = &ERRORS[sizeof ERRORS / sizeof *ERRORS - 1];
    while (row < last && (int)row->code != code) row++;
    return row;
}

cudaError_t remember(cudaError_t error) {
    if (error != cudaSuccess) last_error = error;
    return error;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(cudaError_t error) { return describe(error)->runtime_name; }

const char *cudaGetErrorString(cudaError_t error) { return describe(error)->text; }

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = describe(error)->driver_name;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = describe(error)->text;
    return CUDA_SUCCESS;
}
