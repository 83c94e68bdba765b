"""What NVIDIA's driver and libraries take from a GPU for themselves: the only figures that vLLM does not decide.

scripts/driver-costs.py measures each of them on a real GPU. docs/emulator.md has the method and the errors.
"""

from typing import NamedTuple

from safeserve.units import KIB, MIB

# Measured on an H200.
_HOPPER_CUBLAS_BYTES, _HOPPER_FIRST_GRAPH_BYTES = 160 * MIB, 68 * MIB
_GRAPH_NODE_BYTES = 6 * KIB
# Major compute capabilities. No start on a B200 was at hand, so it is taken to be like its predecessor.
LIKE_HOPPER = (9, 10)
# Fitted to starts on real GPUs. `scripts/calibrate` scores them, and suggests others.
CUBLAS_BYTES, FIRST_GRAPH_BYTES = 24 * MIB, 150 * MIB
KERNEL_BYTES = 1280 * KIB

# vLLM begins to count only when these exist, so the logged starts cannot fit them. They match an H200, and are
# estimates elsewhere. A context grows with the threads that the GPU can run at once: 100 MiB on a T4.
_CONTEXT_BYTES, _CONTEXT_BYTES_PER_THREAD = 16 * MIB, 1950
_COMMUNICATOR_BYTES = 200 * MIB


class DriverCosts(NamedTuple):
    """For each process on a GPU."""

    context_bytes: int
    communicator_bytes: int  # for each NCCL communicator
    cublas_bytes: int  # at the first matrix product
    kernel_bytes: int  # for each kernel, at its first launch
    first_graph_bytes: int  # for what all its CUDA graphs share
    graph_node_bytes: int  # for each node of those graphs


def driver_costs(capability: tuple[int, int], resident_threads: int) -> DriverCosts:
    is_like_hopper = capability[0] in LIKE_HOPPER
    return DriverCosts(
        _CONTEXT_BYTES + _CONTEXT_BYTES_PER_THREAD * resident_threads,
        _COMMUNICATOR_BYTES,
        _HOPPER_CUBLAS_BYTES if is_like_hopper else CUBLAS_BYTES,
        KERNEL_BYTES,
        _HOPPER_FIRST_GRAPH_BYTES if is_like_hopper else FIRST_GRAPH_BYTES,
        _GRAPH_NODE_BYTES,
    )
