"""The utilizations, or pinned cache sizes, that are worth trying: the most that is permitted, then ever less."""

import math
from collections.abc import Iterator
from dataclasses import replace

from safeserve.budget.estimate import CONTEXT_BYTES, margin_bytes
from safeserve.diagnosis.stages import OVERRUNS
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Sizing
from safeserve.remedies.card_evidence import free_at_startup
from safeserve.remedies.knob_table import MORE_MEMORY
from safeserve.remedies.predict import Load, Step, predict, request_bytes
from safeserve.remedies.problem import Problem
from safeserve.remedies.types import MemoryLimit
from safeserve.units import GIB, MIB

# An untyped utilization may rise to this on a card that nothing else uses.
HIGHEST_UTILIZATION = 0.95
# vLLM checks that its utilization is free even beside pinned bytes, where it sizes nothing. This much always is.
NOMINAL_UTILIZATION = 0.01
UTILIZATION_STEPS = 1000  # A utilization is written with three decimals.
_DESKTOP_RESERVE_BYTES = GIB
# A cache that is pinned to what the context needs gets this much more, since vLLM rounds what it logs.
NEED_SLACK = 1.02
# Left below what is free for vLLM's check at startup: more while the size of the CUDA context is only a guess.
_LOGGED_MARGIN_BYTES, _GUESSED_MARGIN_BYTES = 100 * MIB, 300 * MIB
# The room that may be left beyond what the steps are estimated to need.
_HEADROOMS_GIB = (0.15, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# A cache that just holds the context is given this many spreads more.
_CONTEXT_MARGIN = 3


def _rounded_down(utilization: float) -> float:
    return math.floor(round(utilization * UTILIZATION_STEPS, 3)) / UTILIZATION_STEPS


def highest_utilization(problem: Problem, knobs: Knobs) -> float:
    setup, card, first = problem.setup, problem.costs.card, problem.first_limits.utilization
    capped = card.unified or problem.policy.memory != MemoryLimit()
    granted = MORE_MEMORY in problem.policy.allowed
    may_rise = (card.dedicated and not problem.first.utilization) or (granted and card.dedicated is not False)
    ceilings = [max(first, HIGHEST_UTILIZATION) if may_rise and not (capped or knobs.kv_cache_bytes) else first]
    ceilings += [setup.limits(one.knobs).utilization for one in problem.history if one.diagnosis.stage in OVERRUNS]
    free = card.free_bytes - problem.costs.late_bytes - CONTEXT_BYTES
    if setup.checks_free_memory(knobs):
        logged = any(free_at_startup(attempt) for attempt in problem.history)
        # Beside pinned bytes the utilization sizes nothing, so a wide margin is free.
        margin = GIB if knobs.kv_cache_bytes else _LOGGED_MARGIN_BYTES if logged else _GUESSED_MARGIN_BYTES
        passes = first * card.total_bytes <= free - (0 if logged else _LOGGED_MARGIN_BYTES)
        ceilings.append(max(first if passes else 0, (free - margin) / card.total_bytes))
    if card.desktop and not knobs.kv_cache_bytes:
        reserve = _DESKTOP_RESERVE_BYTES + (margin_bytes(setup) if setup.sizing(knobs) is Sizing.EXTENSIBLE else 0)
        ceilings.append((free - reserve) / card.total_bytes)
    return min(ceilings)


def memory_shares(problem: Problem, knobs: Knobs, load: Load) -> Iterator[Knobs]:
    """`knobs` has the first launch's utilization and pinned bytes."""
    costs, first, highest = problem.costs, problem.first_limits.utilization, highest_utilization(problem, knobs)
    exceeds_free = first * costs.card.total_bytes > costs.card.free_bytes - CONTEXT_BYTES
    if problem.may_change("utilization") and highest != first:
        if _rounded_down(highest) <= 0:
            return
        top = replace(knobs, utilization=_rounded_down(highest))
    elif exceeds_free and problem.setup.checks_free_memory(knobs):
        return
    else:
        top = knobs
    context = request_bytes(costs, load, load.limits.length or problem.wanted_length, problem.workload)
    resizable = problem.may_change("kv_cache_bytes" if knobs.kv_cache_bytes else "utilization")
    may_grow = MORE_MEMORY in problem.policy.allowed or problem.policy.memory.is_needed
    if resizable and may_grow and 0 < (knobs.kv_cache_bytes or 0) < context:
        top = replace(top, kv_cache_bytes=math.ceil(NEED_SLACK * context / MIB) * MIB)
    yield top
    if highest > first:
        yield knobs
    if problem.setup.options.fixed_blocks or not resizable:
        return
    seen = predict(costs, top, load)
    overrun = max(0, -seen.spare_bytes[Step.SERVING])
    cuts = [overrun + gib * GIB for gib in _HEADROOMS_GIB]
    least_context = request_bytes(costs, load, problem.least_length, problem.workload)
    cuts += [seen.cache_bytes - need - _CONTEXT_MARGIN * seen.spread_bytes - MIB for need in (context, least_context)]
    for cut in sorted(cut for cut in cuts if 0 < cut < seen.cache_bytes):
        if top.kv_cache_bytes:
            yield replace(top, kv_cache_bytes=max(1, int(top.kv_cache_bytes - cut) // MIB) * MIB)
            continue
        # An extensible cache stops short of its utilization, which does nothing until it is the tighter limit.
        extensible = problem.setup.sizing(top) is Sizing.EXTENSIBLE
        now = seen.allowance_bytes / costs.card.total_bytes if extensible else top.utilization or first
        if (lower := _rounded_down(now - cut / costs.card.total_bytes)) > 0:
            yield replace(top, utilization=lower)
