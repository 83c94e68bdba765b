"""The headroom: the utilizations, or pinned cache sizes, that are worth trying. The largest cache comes first."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile

from safeserve.budget.estimate import CUDA_CONTEXT_BYTES
from safeserve.budget.footprint import NEED_SLACK, UTILIZATION_STEPS, cache_beside_reserve_bytes
from safeserve.budget.policy import MemoryLimit
from safeserve.diagnosis.stages import OVERRUNS, Stage
from safeserve.engine.release import Sizing
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies.neighbours import free_at_startup
from safeserve.remedies.prediction import GpuMemoryUse, Prediction, Step, predict
from safeserve.remedies.problem import Problem
from safeserve.remedies.setting_table import MORE_MEMORY
from safeserve.units import GIB, MIB

# An untyped utilization may rise to this on a GPU that nothing else uses.
HIGHEST_UTILIZATION = 0.95
# A utilization is written in hundredths, as people type it, or in thousandths where a context needs the difference.
_USUAL_STEPS = 100
_CACHE_DIGITS = 3  # that are not zero, in a pinned size
# Left below what is free for vLLM's check at startup: more while the size of the CUDA context is only a guess, and more
# again for a desktop to grow into. Beside pinned bytes the utilization sizes nothing, so the widest margin is free.
_LOGGED_MARGIN_BYTES, _GUESSED_MARGIN_BYTES, _WIDE_MARGIN_BYTES = 100 * MIB, 300 * MIB, GIB
# Left to a step that has not failed, beyond its estimate.
_CUSHIONS_BYTES = (300 * MIB, 600 * MIB)
# A cache that just holds the context is given this many spreads more.
_CONTEXT_MARGIN = 3


def _rounded_down(utilization: float, steps: int = _USUAL_STEPS) -> float:
    return math.floor(round(utilization * steps, 3)) / steps


def _round_size(size_bytes: float) -> int:
    unit = 10 ** max(0, len(str(int(size_bytes))) - _CACHE_DIGITS)
    return int(max(1, size_bytes // unit * unit))


def _has_ceiling(problem: Problem) -> bool:
    """The first launch took all that `--safe-memory` or the host's reserve leaves."""
    return problem.is_unified or problem.policy.memory != MemoryLimit()


def highest_utilization(problem: Problem, settings: VllmSettings) -> float:
    setup, card = problem.setup, problem.calibrated.card
    first = setup.utilization(replace(settings, utilization=problem.first.utilization))
    granted = MORE_MEMORY in problem.policy.allowed
    # An extensible cache takes all that is free, so leaving it takes nothing from a neighbour.
    takes_the_card = card.dedicated or problem.is_extensible
    may_rise = (takes_the_card and not problem.first.utilization) or (granted and card.dedicated is not False)
    may_rise = may_rise and not (_has_ceiling(problem) or settings.kv_cache_bytes)
    ceilings = [max(first, HIGHEST_UTILIZATION) if may_rise else first]
    ceilings += [setup.utilization(one.settings) for one in problem.history if one.diagnosis.stage in OVERRUNS]
    if setup.checks_free_memory(settings):
        free = card.free_bytes - problem.calibrated.late_bytes - CUDA_CONTEXT_BYTES
        logged = any(free_at_startup(attempt) for attempt in problem.history)
        margin = _LOGGED_MARGIN_BYTES if logged else _GUESSED_MARGIN_BYTES
        margin = _WIDE_MARGIN_BYTES if settings.kv_cache_bytes or card.desktop else margin
        passes = first * card.total_bytes <= free - (0 if logged else _LOGGED_MARGIN_BYTES)
        ceilings.append(max(first if passes else 0, (free - margin) / card.total_bytes))
    return min(ceilings)


def _usual_share(problem: Problem, settings: VllmSettings, highest: float) -> VllmSettings | None:
    """The first launch's utilization, unless that much is no longer free."""
    setup, card = problem.setup, problem.calibrated.card
    first = setup.utilization(settings)
    if highest < first and problem.may_change("utilization"):
        lower = _rounded_down(highest) or _rounded_down(highest, UTILIZATION_STEPS)
        return settings.with_utilization(lower) if lower > 0 else None
    exceeds_free = first * card.total_bytes > card.free_bytes - CUDA_CONTEXT_BYTES
    return None if exceeds_free and setup.checks_free_memory(settings) else settings


def _larger_share(problem: Problem, usual: VllmSettings, short_bytes: float, highest: float) -> VllmSettings | None:
    """As much more as the cache lacks, where that is permitted."""
    if usual.kv_cache_bytes or short_bytes <= 0 or not problem.may_change("utilization"):
        return None
    now = problem.setup.utilization(usual)
    enough = min(1, now + short_bytes / problem.calibrated.card.total_bytes)
    higher = min(math.ceil(enough * _USUAL_STEPS) / _USUAL_STEPS, _rounded_down(highest, UTILIZATION_STEPS))
    return usual.with_utilization(higher) if higher > now else None


def sure_cache_bytes(seen: Prediction) -> float:
    return seen.cache_bytes - _CONTEXT_MARGIN * seen.spread_bytes


def _missing_bytes(seen: Prediction) -> Iterator[float]:
    """What each step that runs beside the KV cache lacks. For one that has failed, the shortfall and the margin."""
    for step in dropwhile(lambda step: step is not Step.CACHE, seen.spare_bytes):
        yield from (wanted - seen.spare_bytes[step] for wanted in seen.excess_bytes.get(step, _CUSHIONS_BYTES))


def kv_cache_size_candidates(
    problem: Problem, settings: VllmSettings, use: GpuMemoryUse, warm: GpuMemoryUse | None = None
) -> Iterator[VllmSettings]:
    """`settings` has the first launch's utilization and pinned bytes. `warm` is its use once it has compiled."""
    calibrated, highest = problem.calibrated, highest_utilization(problem, settings)
    if not (usual := _usual_share(problem, settings, highest)):
        return
    context = use.request_bytes(use.limits.length or problem.wanted_length, problem.workload)
    resizable = problem.may_change("kv_cache_bytes" if settings.kv_cache_bytes else "utilization")
    may_grow = problem.policy.memory.is_needed or (MORE_MEMORY in problem.policy.allowed and not _has_ceiling(problem))
    if resizable and may_grow and settings.kv_cache_bytes and settings.kv_cache_bytes < context:
        most = cache_beside_reserve_bytes(problem.setup, settings, problem.policy)
        grown = int(min(math.ceil(NEED_SLACK * context / MIB), most / MIB)) * MIB
        usual = replace(usual, kv_cache_bytes=max(settings.kv_cache_bytes, grown))
    seen = predict(calibrated, usual, use)
    sure_bytes = sure_cache_bytes(seen)
    short = math.inf if problem.last.diagnosis.stage is Stage.STATE_BLOCKS else context - sure_bytes
    if larger := _larger_share(problem, usual, short, highest):
        yield larger
    yield usual
    if problem.setup.fixed_flags.fixed_blocks or not resizable:
        return
    later = predict(calibrated, usual, warm) if warm and use.compile_bytes else seen
    cuts = [(missing, _USUAL_STEPS) for missing in _missing_bytes(later)]
    least_context = use.request_bytes(problem.least_length, problem.workload)
    spares = (sure_bytes - context, sure_cache_bytes(later) - context, sure_bytes - least_context)
    cuts += [(spare - MIB, UTILIZATION_STEPS) for spare in spares]
    cuts = [(cut, steps) for cut, steps in cuts if 0 < cut < later.cache_bytes]
    if pinned := usual.kv_cache_bytes:
        # The cuts in thousandths leave just what a context needs, so they are not rounded down any further.
        sizes = {_round_size(pinned - cut) if steps == _USUAL_STEPS else int(pinned - cut) for cut, steps in cuts}
        yield from (replace(usual, kv_cache_bytes=size) for size in sorted(sizes, reverse=True))
        return
    # An extensible cache stops short of its utilization, which does nothing until it is the tighter limit.
    total, is_extensible_now = calibrated.card.total_bytes, problem.setup.sizing(usual) is Sizing.EXTENSIBLE
    now = seen.allowance_bytes / total if is_extensible_now else problem.setup.utilization(usual)
    lower = {_rounded_down(now - cut / total, steps) for cut, steps in cuts}
    yield from (usual.with_utilization(one) for one in sorted(lower, reverse=True) if one > 0)
