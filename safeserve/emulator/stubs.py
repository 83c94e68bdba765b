"""The C source of the thousands of functions that the emulator must have, but that have nothing to do."""

import re
from collections.abc import Iterable

# What a function does, by its name. The first row that matches counts, and a name that matches none is left to the
# real library. A function that the sources in cuda/ define is never replaced.
_BEHAVIOURS = (
    (r"cublas\w*Get(Version|Property|Status\w+|CudartVersion)(_v2)?", None),  # These need no GPU.
    (r"cublas(LtMatmul|\w*[gG]em[mv]\w*|\wdot\w*)", "multiply"),
    (r"(__cuda|cuda|cu)Launch\w*|cu(da)?Memset\w*|cudaGraphLaunch", "launch"),
    (r"nccl(AllReduce|AllGather|ReduceScatter|Reduce|Broadcast|Send|Recv)", "launch"),
    (r"nvmlSystemGetConfCompute\w+", "succeed"),  # Their answer starts as zeros, which means "off".
    (r"nvml\w+", "refuse"),
    (r"(__cuda|cuda[A-Z]|cu[A-Z]|cublas|nccl)\w+|cuda_dialect_init_library_once", "succeed"),
)
_PREAMBLE = """\
int count_kernel(void), count_matrix_product(void);
__attribute__((unused)) static int succeed(void) { return 0; }
__attribute__((unused)) static int refuse(void) { return 3; /* NVML_ERROR_NOT_SUPPORTED */ }
__attribute__((unused)) static int launch(void) { return count_kernel(); }
__attribute__((unused)) static int multiply(void) { return count_matrix_product(); }
"""


def stub_source(names: Iterable[str]) -> str:
    lines = []
    for name in sorted(set(names)):
        behaviour = next((behaviour for pattern, behaviour in _BEHAVIOURS if re.fullmatch(pattern, name)), None)
        if behaviour:
            lines.append(f'int {name}(void) __attribute__((weak, alias("{behaviour}")));\n')
    return _PREAMBLE + "".join(lines)


def cute_redirections(wrappers: Iterable[str], defined: set[str]) -> list[str]:
    """Linker options that send CuTe DSL's `_cudaX` to our `cudaX`.

    CuTe DSL has a private copy of the CUDA runtime, which cannot work without a real driver. But its compiled kernels
    reach that copy only through these wrappers.
    """
    targets = {name: name[1:].replace("cudaLaunchKernelEx", "cudaLaunchKernelExC") for name in wrappers}
    return [
        f"-Wl,--defsym={name}={target}"
        for name, target in targets.items()
        if name.startswith("_cu") and target in defined
    ]
