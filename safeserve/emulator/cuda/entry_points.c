/* CUDA's version, and finding the driver's functions by name, as PyTorch and the Python bindings do. */
#include "emulator.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }

CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaRuntimeGetVersion(version); }

/* cuda.h renames many functions to NAME_v2, and they are defined here under that name. */
static void *driver_function(const char *name) {
    if (strcmp(name, "cuCtxGetDevice") == 0) return cuCtxGetDevice; /* Its _v2 is another function. */
    char renamed[128];
    snprintf(renamed, sizeof renamed, "%s_v2", name);
    void *function = dlsym(RTLD_DEFAULT, renamed);
    return function ? function : dlsym(RTLD_DEFAULT, name);
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *result) {
    *function = driver_function(name);
    if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    *function = driver_function(name);
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *result) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}
#endif

/* A library that has its own copy of the runtime linked in asks for the driver's private tables, and stops here. */
CUresult cuGetExportTable(const void **table, const CUuuid *which) { return CUDA_ERROR_NOT_SUPPORTED; }
