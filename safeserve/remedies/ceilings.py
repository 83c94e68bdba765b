"""How much of the card a server may take from its first launch: `--safe-memory`, and the host's reserve."""

import math
from collections.abc import Iterator
from dataclasses import replace

from safeserve.budget.cache import layout
from safeserve.budget.estimate import CONTEXT_BYTES, VARIATION_BYTES, estimate, graphs_are_budgeted, overhead
from safeserve.budget.setup import Card, Setup
from safeserve.budget.weights import weight_bytes
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Feature
from safeserve.remedies.changes import describe
from safeserve.remedies.learn import learn
from safeserve.remedies.memory_share import NEED_SLACK, NOMINAL_UTILIZATION, UTILIZATION_STEPS
from safeserve.remedies.types import Policy, Remedy
from safeserve.units import MIB, size

HOST_RESERVE_SHARE = 0.12  # of the RAM; people settle on utilizations of 0.82 to 0.87 on a DGX Spark
# For a model whose need is not known: vLLM then fails and states it, unless this is enough.
_PROBING_CACHE_BYTES = 256 * MIB


def host_reserve_bytes(card: Card | None, policy: Policy) -> float:
    """Zero where the GPU has memory of its own."""
    if not (card and card.unified):
        return 0
    return HOST_RESERVE_SHARE * card.total_bytes if policy.host_reserve_bytes is None else policy.host_reserve_bytes


def needed_cache_bytes(setup: Setup, knobs: Knobs, length: int | None, policy: Policy) -> int:
    if not (setup.model and length):
        return _PROBING_CACHE_BYTES
    blocks = layout(setup, knobs)
    needed = NEED_SLACK * (blocks.workload_bytes(length, policy.workload(setup)) + blocks.block_bytes)
    return max(1, math.ceil(needed / MIB)) * MIB


def footprint_bytes(setup: Setup, knobs: Knobs, cache_bytes: float) -> float:
    """All that a server with this cache takes of each card, on a start that takes more than most."""
    assert setup.model
    costs = overhead(setup, knobs)
    budget = estimate(setup, knobs)
    doubt = max(VARIATION_BYTES / 2, budget.kv_cache_bytes - budget.kv_cache_bytes_low if budget else 0)
    others = costs.non_torch + costs.activation + costs.graphs + doubt
    return CONTEXT_BYTES + weight_bytes(setup, knobs, setup.model) + others + cache_bytes


def utilization_for(setup: Setup, knobs: Knobs, card: Card, taken_bytes: float) -> float:
    """The utilization at which the whole process takes this much."""
    inside = taken_bytes - (0 if graphs_are_budgeted(setup, knobs) else overhead(setup, knobs).graphs)
    # Before its check of free memory came, vLLM charged itself all that was in use on the card.
    inside += -CONTEXT_BYTES if setup.release.has(Feature.FREE_MEMORY_CHECK) else card.neighbour_bytes
    return max(NOMINAL_UTILIZATION, math.floor(UTILIZATION_STEPS * inside / card.total_bytes) / UTILIZATION_STEPS)


def _ceilings(setup: Setup, asked: Knobs, policy: Policy) -> Iterator[tuple[Knobs, str]]:
    """Each as settings with a utilization or pinned bytes, and its reason."""
    card, memory = setup.card, policy.memory
    because = f"--safe-memory {memory.text}"
    if memory.is_needed:
        cache = needed_cache_bytes(setup, asked, setup.limits(asked).length, policy)
        if setup.release.has(Feature.KV_CACHE_BYTES):
            yield Knobs(NOMINAL_UTILIZATION, cache), because
        elif card and setup.model:
            yield Knobs(utilization_for(setup, asked, card, footprint_bytes(setup, asked, cache))), because
    elif card and (memory.share or memory.size_bytes):
        yield Knobs(utilization_for(setup, asked, card, memory.size_bytes or memory.share * card.total_bytes)), because
    elif memory.share:
        yield Knobs(memory.share), because
    elif memory.size_bytes and setup.model and setup.release.has(Feature.KV_CACHE_BYTES):
        # Without the card's size no utilization can be worked out, so the cache is pinned to what the size leaves.
        yield Knobs(NOMINAL_UTILIZATION, max(MIB, int(memory.size_bytes - footprint_bytes(setup, asked, 0)))), because
    if card and (reserve := host_reserve_bytes(card, policy)) and not (asked.utilization or asked.kv_cache_bytes):
        left = f"{size(reserve)} of the {size(card.free_bytes)} available is left"
        because = f"the GPU shares the host's memory, so {left} (--safe-host-reserve)"
        yield Knobs(utilization_for(setup, asked, card, card.free_bytes - reserve)), because


def _with_room_for_the_workload(setup: Setup, asked: Knobs, policy: Policy) -> Knobs:
    """vLLM's default limit on sequences would keep the workload's requests waiting, however large the cache."""
    limits, requests = setup.limits(asked), policy.workload(setup).requests
    if asked.max_num_seqs or policy.locks("max_num_seqs"):
        return asked
    return replace(asked, max_num_seqs=requests) if limits.seqs < requests <= limits.batched_tokens else asked


def within_ceilings(setup: Setup, asked: Knobs, policy: Policy) -> Remedy:
    """The settings that were asked for, lowered where they would take more than is permitted."""
    knobs = _with_room_for_the_workload(setup, asked, policy)
    reasons = [f"--safe-concurrency {policy.concurrency}"] if knobs != asked else []
    for ceiling, because in _ceilings(setup, asked, policy):
        lowered = knobs
        if ceiling.kv_cache_bytes and not (knobs.kv_cache_bytes or policy.locks("kv_cache_bytes")):
            lowered = replace(lowered, kv_cache_bytes=ceiling.kv_cache_bytes)
        lower = (ceiling.utilization or 1) < setup.limits(lowered).utilization
        if lower and not policy.locks("utilization") and (lowered.kv_cache_bytes or not ceiling.kv_cache_bytes):
            lowered = lowered.with_utilization(ceiling.utilization)
        if lowered != knobs:
            reasons.append(because)
        knobs = lowered
    changes = describe(learn(setup, []), asked, knobs) if reasons else ()
    raised = (
        replace(one, cost="so that they all run at once") if one.knob == "max_num_seqs" else one for one in changes
    )
    return Remedy(knobs, "; ".join(reasons), tuple(raised))


def cannot_be_applied(setup: Setup, asked: Knobs, policy: Policy) -> bool:
    """Whether `--safe-memory` was given, and too little is known to honour it."""
    memory = policy.memory
    return (memory.is_needed or bool(memory.size_bytes)) and not any(_ceilings(setup, asked, policy))
