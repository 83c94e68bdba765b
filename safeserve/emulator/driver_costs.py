"""What NVIDIA's driver and libraries take from a card for themselves: the only figures that vLLM does not decide.

scripts/driver-costs.py measures each of them on a real card. docs/emulator.md has the method and the errors.
"""

from typing import NamedTuple

from safeserve.units import KIB, MIB

# These four were chosen to match starts on real GPUs. `scripts/calibrate` scores them, and suggests others.
LIBRARY_BYTES = 8 * MIB
HOPPER_LIBRARY_BYTES = 160 * MIB
FIRST_GRAPH_BYTES = 68 * MIB
GRAPH_NODE_BYTES = 7 * KIB
# Major compute capabilities. No start on a B200 was at hand, so it is taken to be like its predecessor.
LIKE_HOPPER = (9, 10)

# vLLM begins to count only when these exist, so the logged starts cannot fit them, and they are estimates. A context
# grows with the threads that the card can run at once: about 100 MiB on a T4, 400 on an RTX 4090 and 520 on an H100.
_CONTEXT_BYTES, _CONTEXT_BYTES_PER_THREAD = 16 * MIB, 1950
_COMMUNICATOR_BYTES = 200 * MIB


class DriverCosts(NamedTuple):
    """For each process on a card."""

    context_bytes: int
    communicator_bytes: int  # for each NCCL communicator
    cublas_bytes: int
    kernel_bytes: int
    first_graph_bytes: int  # for what all its CUDA graphs share
    graph_node_bytes: int  # for each node of those graphs


def driver_costs(capability: tuple[int, int], resident_threads: int) -> DriverCosts:
    return DriverCosts(
        _CONTEXT_BYTES + _CONTEXT_BYTES_PER_THREAD * resident_threads,
        _COMMUNICATOR_BYTES,
        HOPPER_LIBRARY_BYTES if capability[0] in LIKE_HOPPER else LIBRARY_BYTES,
        MIB,
        FIRST_GRAPH_BYTES,
        GRAPH_NODE_BYTES,
    )
