/* Enough of libcuda for vLLM's compiled libraries to load and register their operators. No kernel is ever launched. */
enum { CUDA_ERROR_NO_DEVICE = 100 };

int cuDriverGetVersion(void) { return CUDA_ERROR_NO_DEVICE; }
int cuGetProcAddress_v2(void) { return CUDA_ERROR_NO_DEVICE; }
int cuPointerGetAttribute(void) { return CUDA_ERROR_NO_DEVICE; }
int cuTensorMapEncodeTiled(void) { return CUDA_ERROR_NO_DEVICE; }
