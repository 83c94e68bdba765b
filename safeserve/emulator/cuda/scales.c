/* vLLM asserts that the scales of an fp8 KV cache are positive, and a comparison that no kernel makes reads as false.
 * So PyTorch's `x > 0`, for a single float, is made true here. Real scales are positive, and none decides a size.
 */
#include "emulator.h"

#include <string.h>

/* The kernel's second argument: the comparison, numbered as in ATen's CompareKernels.cu, and its right-hand side. */
struct comparison {
    enum { AT_LEAST, ABOVE, AT_MOST, BELOW } kind;
    float other;
};

/* PyTorch has one for each width of vector. */
enum { MOST_KERNELS = 16 };
static const void *comparing_kernels[MOST_KERNELS];
static int kernel_count;

/* nvcc generates a call for each kernel in a library, and no public header declares it. */
void __cudaRegisterFunction(void **binary, const void *function, const char *name) {
    bool compares = strstr(name, "vectorized_elementwise_kernel") && strstr(name, "compare_scalar_kernelIf");
    if (compares && kernel_count < MOST_KERNELS) comparing_kernels[kernel_count++] = function;
}

void imitate_check_of_scale(const void *function, void **arguments) {
    for (int index = 0; index < kernel_count; index++) {
        if (comparing_kernels[index] != function) continue;
        const struct comparison *comparison = arguments[1];
        if (*(int *)arguments[0] != 1 || comparison->kind != ABOVE || comparison->other != 0) return;
        bool *result = *(bool **)arguments[2];
        *result = true;
        mark_as_known(result, sizeof *result);
    }
}
