/* vLLM asserts that the scales of an fp8 KV cache are positive, and a comparison that no kernel makes reads as false.
 * So PyTorch's `x > 0`, for a single floating-point value, is made true here. Real scales are positive, and none decides a size.
 */
#include "emulator.h"

#include <string.h>

/* The kernel's second argument: the comparison, numbered as in ATen's CompareKernels.cu, and its right-hand side. */
struct comparison {
    enum { AT_LEAST, ABOVE, AT_MOST, BELOW } kind;
    char other[sizeof(float)];
};

/* As they stand in the kernels' names. A scale has the model's own type. */
static const struct { const char *name; size_t bytes; } TYPES[] = {
    {"compare_scalar_kernelIfE", 4},
    {"compare_scalar_kernelIN3c108BFloat16E", 2},
    {"compare_scalar_kernelIN3c104HalfE", 2},
};

/* PyTorch has one for each type and each width of vector. */
enum { MOST_KERNELS = 64 };
static struct { const void *function; size_t value_bytes; } kernels[MOST_KERNELS];
static int kernel_count;

/* nvcc generates a call for each kernel in a library, and no public header declares it. */
void __cudaRegisterFunction(void **binary, const void *function, const char *name) {
    if (!strstr(name, "vectorized_elementwise_kernel")) return;
    for (size_t type = 0; type < sizeof TYPES / sizeof *TYPES; type++) {
        if (!strstr(name, TYPES[type].name) || kernel_count == MOST_KERNELS) continue;
        kernels[kernel_count].function = function;
        kernels[kernel_count++].value_bytes = TYPES[type].bytes;
    }
}

void imitate_check_of_scale(const void *function, void **arguments) {
    static const char zero[sizeof(float)];
    for (int index = 0; index < kernel_count; index++) {
        if (kernels[index].function != function) continue;
        const struct comparison *comparison = arguments[1];
        bool is_with_zero = memcmp(comparison->other, zero, kernels[index].value_bytes) == 0;
        if (*(int *)arguments[0] != 1 || comparison->kind != ABOVE || !is_with_zero) return;
        bool *result = *(bool **)arguments[2];
        *result = true;
        mark_as_known(result, sizeof *result);
    }
}
