"""What NVIDIA's driver and libraries take from a card for themselves: the only part of the books that is not vLLM's."""

from typing import NamedTuple

from safeserve.units import KIB, MIB


class DriverCosts(NamedTuple):
    context_bytes: int  # for each process that uses a card
    library_bytes: int  # for the kernels that it loads
    communicator_bytes: int  # for each of its NCCL communicators
    graph_node_bytes: int  # for each node of its CUDA graphs


def driver_costs(resident_threads: int) -> DriverCosts:
    return DriverCosts(16 * MIB + 1950 * resident_threads, 64 * MIB, 200 * MIB, 10 * KIB)
