"""All that a server takes of a GPU, and the utilization or cache size at which it takes a given amount."""

import math
from dataclasses import replace

from safeserve.budget.cache import cache_layout
from safeserve.budget.estimate import (
    CUDA_CONTEXT_BYTES,
    VARIATION_BYTES,
    BesideCache,
    estimate,
    graphs_are_budgeted,
    margin_bytes,
    overhead,
)
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Card, Setup
from safeserve.budget.weights import weight_bytes
from safeserve.engine.release import Feature
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.units import MIB

# vLLM checks that its utilization is free even beside pinned bytes, where it sizes nothing. This much always is.
NOMINAL_UTILIZATION = 0.01
UTILIZATION_STEPS = 1000  # A utilization is never written more finely than in thousandths.
# A cache that is pinned to what the context needs gets this much more, since vLLM rounds what it logs.
NEED_SLACK = 1.02
HOST_RESERVE_SHARE = 0.12  # of the RAM; people settle on utilizations of 0.82 to 0.87 on a DGX Spark
# For a model whose need is not known: vLLM then fails and states it, unless this is enough.
_PROBING_CACHE_BYTES = 256 * MIB
# What a process holds before vLLM begins to count: 717 MiB on a real H200, of which cuBLAS takes about 190. Older GPUs
# have smaller contexts. Each further rank's share of NCCL is an estimate.
_UNCOUNTED_BYTES, _UNCOUNTED_BEFORE_HOPPER_BYTES, _NCCL_BYTES = 750 * MIB, 550 * MIB, 600 * MIB
# The most that vLLM's authors have seen serving take outside PyTorch (v1/worker/extensible_kv_cache.py).
_NON_TORCH_GROWTH_BYTES = 175 * MIB


def host_reserve_bytes(card: Card | None, policy: Policy) -> float:
    """Zero where the GPU has memory of its own."""
    if not (card and card.unified):
        return 0
    return HOST_RESERVE_SHARE * card.total_bytes if policy.host_reserve_bytes is None else policy.host_reserve_bytes


def needed_cache_bytes(setup: Setup, settings: VllmSettings, length: int | None, policy: Policy) -> int:
    if not (setup.model and length):
        return _PROBING_CACHE_BYTES
    blocks = cache_layout(setup, settings)
    needed = NEED_SLACK * (blocks.workload_bytes(length, policy.workload(setup)) + blocks.block_bytes)
    return max(1, math.ceil(needed / MIB)) * MIB


def limit_margin_bytes(setup: Setup, settings: VllmSettings) -> float:
    """How far below a limit a server must aim, for its processes to stay within that under load."""
    costs = overhead(setup, settings)
    uncounted = _UNCOUNTED_BEFORE_HOPPER_BYTES if (setup.generation or math.inf) < 9 else _UNCOUNTED_BYTES
    uncounted += _NCCL_BYTES if setup.ranks(settings) > 1 else 0
    profiled = max(costs.forward, costs.sampler, costs.encoder, costs.prompt_logprobs)
    # PyTorch keeps the blocks that a growing batch has outgrown. vLLM's margin is for those, and small peaks need less.
    under_load = max(profiled + min(profiled, margin_bytes(setup, profiled)), costs.real_sampler)
    return uncounted - CUDA_CONTEXT_BYTES + under_load - profiled + _NON_TORCH_GROWTH_BYTES


def least_beside_cache(setup: Setup, settings: VllmSettings) -> float:
    assert setup.model
    return CUDA_CONTEXT_BYTES + weight_bytes(setup, settings, setup.model)


def usual_beside_cache(setup: Setup, settings: VllmSettings) -> float:
    return CUDA_CONTEXT_BYTES + sum(BesideCache.estimated(setup, settings, overhead(setup, settings)))


def most_beside_cache(setup: Setup, settings: VllmSettings) -> float:
    budget = estimate(setup, settings)
    doubt = max(VARIATION_BYTES / 2, budget.kv_cache_bytes - budget.kv_cache_bytes_low if budget else 0)
    return usual_beside_cache(setup, settings) + doubt


def footprint_bytes(setup: Setup, settings: VllmSettings, cache_bytes: float) -> float:
    """All that a server with this cache takes of each GPU, on a start that takes more than most."""
    return most_beside_cache(setup, settings) + cache_bytes


def cache_beside_reserve_bytes(setup: Setup, settings: VllmSettings, policy: Policy) -> float:
    """The largest pinned cache that leaves the host its reserve."""
    if not (setup.card and setup.model and (reserve := host_reserve_bytes(setup.card, policy))):
        return math.inf
    return setup.card.free_bytes - reserve - usual_beside_cache(setup, replace(settings, kv_cache_bytes=None))


def utilization_for(setup: Setup, settings: VllmSettings, card: Card, taken_bytes: float) -> float:
    """The utilization at which the whole process takes this much."""
    inside = taken_bytes - (0 if graphs_are_budgeted(setup, settings) else overhead(setup, settings).graphs)
    # Before its check of free memory came, vLLM charged itself all that was in use on the GPU.
    inside += -CUDA_CONTEXT_BYTES if setup.release.has(Feature.FREE_MEMORY_CHECK) else card.neighbour_bytes
    return max(NOMINAL_UTILIZATION, math.floor(UTILIZATION_STEPS * inside / card.total_bytes) / UTILIZATION_STEPS)
