"""Explaining the cache sizes that vLLM has logged, so as to foresee the cache under other settings.

A cache that is smaller than estimated does not show why. Memory outside PyTorch stays whatever the flags, while a peak
that grows with the batched tokens, the sequences or the context shrinks with them. Each explanation is fitted to the
newest size, and weighed by how usual it is and how well it gives the other sizes and the memory outside PyTorch.

For example, the estimate is 6 GiB and vLLM logs 3. If the batched tokens took the other 3, a quarter of them brings
most of it back; if NCCL did, nothing does. With both kept, the search neither counts on that cut nor rules it out, and
the next size that is logged settles it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from safeserve.budget.estimate import overhead as estimated_overhead
from safeserve.diagnosis.sites import ScalesWith
from safeserve.diagnosis.stages import SHORTAGES, LogFact, Stage
from safeserve.engine.release import Sizing
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies.compiling import has_compiled, was_warm
from safeserve.remedies.costs import (
    CalibratedEstimate,
    GpuMemoryUse,
    OverheadHypothesis,
    SetAside,
    Step,
    memory_use,
    request_bytes,
    set_aside,
)
from safeserve.remedies.predict import predict
from safeserve.remedies.types import Attempt
from safeserve.units import GIB, MIB

# Multiples of the estimates for compiling and for a full batch, and the odds of each.
_COMPILE_SCALES = {0: 2, 0.8: 1, 1.3: 1}  # where no log says whether the compile cache was warm
_COLD_COMPILE_SCALES = {0: 0.3, 0.8: 0.7, 1: 2, 1.3: 1}
_BATCH_SCALES = {0.5: 0.5, 1: 1, 1.6: 0.7, 2.5: 0.2}
# The odds that a peak which the estimate does not know of grows with each of these.
_SUSPECTS = {ScalesWith.TOKENS: 0.4, ScalesWith.SEQUENCES: 0.3, ScalesWith.CONTEXT: 0.15}
# Its size, as a multiple of the largest shortfall seen. A log that says only "no memory" may hide several times that.
_SIZES = (0.3, 0.45, 0.6, 0.75, 0.9, 1.5, 3)
# Real starts take up to 2 GiB more outside PyTorch than estimated, but rarely much less.
_MORE_OUTSIDE_BYTES, _LESS_OUTSIDE_BYTES = GIB, 400 * MIB
# Starts of one command usually differ by less than this, though by up to 0.9 GiB at times.
_MEASURED_SPREAD_BYTES = 150 * MIB
# A cache that is known only to be too small is taken to be this far below the bound.
_BELOW_BOUND_BYTES = 400 * MIB
_MOST_KEPT = 24


@dataclass(frozen=True)
class _Size:
    """A cache size that one launch showed."""

    calibrated: CalibratedEstimate  # with the card as it was then
    settings: VllmSettings
    use: GpuMemoryUse
    cache_bytes: float
    is_ceiling: bool = False  # it was logged before an extensible cache's graphs and margin came off
    is_bound: bool = False  # the cache was smaller than this
    shows_compiling: bool = False  # its log says whether it compiled
    outside_bytes: float | None = None  # beyond the estimate, where the log gives the memory outside PyTorch too

    def shortfall(self, overhead: OverheadHypothesis) -> float:
        aside = set_aside([overhead], self.use.batch_bytes, self.use.counted_compile_bytes, self.use.units)
        seen = predict(self.calibrated, self.settings, replace(self.use, set_aside=aside))
        return (seen.ceiling_bytes if self.is_ceiling else seen.cache_bytes) - self.cache_bytes


def implied_cache_bytes(calibrated: CalibratedEstimate, attempt: Attempt) -> float | None:
    """From a log that gives the cache only in tokens, as those of older releases do."""
    figures = attempt.diagnosis.figures
    if not (length := figures.get("estimated_max_model_len") or figures.get("final_len")):
        return None
    return figures.get("max_concurrency", 1) * request_bytes(
        calibrated, memory_use(calibrated, attempt.settings), int(length)
    )


def _sizes(calibrated: CalibratedEstimate, attempt: Attempt) -> Iterator[_Size]:
    figures, stage, use = attempt.diagnosis.figures, attempt.diagnosis.stage, memory_use(calibrated, attempt.settings)
    size = _Size(calibrated, attempt.settings, use, 0, shows_compiling=has_compiled(attempt) or was_warm(attempt))
    if "consumed_bytes" in figures:  # the weights, and what is outside PyTorch
        size = replace(size, outside_bytes=figures["consumed_bytes"] - use.weight_bytes - use.outside_bytes)
    available = figures.get("available_kv_bytes")
    if LogFact.AFTER_CAPTURE in attempt.diagnosis.signs and stage is Stage.KV_TOO_SMALL and available is not None:
        yield replace(size, cache_bytes=available)
        return
    if available is not None:
        yield replace(size, cache_bytes=available, is_ceiling=True)
    if figures.get("kv_cache_bytes"):
        yield replace(size, cache_bytes=figures["kv_cache_bytes"])
    elif stage is Stage.KV_NONE and (available is None or available > 0):
        yield replace(size, is_bound=True)
    elif available is None and (implied := implied_cache_bytes(calibrated, attempt)):
        yield replace(size, cache_bytes=implied)
    elif available is None and stage in SHORTAGES and use.limits.length:
        yield replace(size, cache_bytes=request_bytes(calibrated, use, use.limits.length), is_bound=True)


def _explanations(sizes: Sequence[_Size]) -> Iterator[OverheadHypothesis]:
    worst = max(sizes, key=lambda size: size.shortfall(OverheadHypothesis(1)))
    shortfall = worst.shortfall(OverheadHypothesis(1, compile_scale=0))
    # Only an extensible cache is sized after the warm-up.
    sized_late = worst.calibrated.setup.sizing(worst.settings) is Sizing.EXTENSIBLE and not worst.is_ceiling
    steps = [Step.PROFILE, Step.WARMUP] if sized_late else [Step.PROFILE]
    compile_scales = _COLD_COMPILE_SCALES if any(size.shows_compiling for size in sizes) else _COMPILE_SCALES
    for compile_scale, odds in compile_scales.items():
        yield from (OverheadHypothesis(odds * more, compile_scale, scale) for scale, more in _BATCH_SCALES.items())
        for step, scales_with, multiple in product(steps, _SUSPECTS, _SIZES if shortfall > _MORE_OUTSIDE_BYTES else ()):
            each = multiple * shortfall / worst.use.units[scales_with]
            yield OverheadHypothesis(
                odds * _SUSPECTS[scales_with] / len(_SIZES), compile_scale, 1, step, scales_with, each
            )


def _likelihood(error_bytes: float, usual_bytes: float) -> float:
    """With long tails, since a neighbour or a cold start can put any one figure far off."""
    return 1 / (1 + (error_bytes / usual_bytes) ** 2) ** 2


def _fitted(overhead: OverheadHypothesis, sizes: Sequence[_Size]) -> OverheadHypothesis:
    shortfalls = [(size, size.shortfall(overhead._replace(share=1))) for size in sizes]
    exact = [short for size, short in shortfalls if not size.is_bound]
    bounds = [short + _BELOW_BOUND_BYTES for size, short in shortfalls if size.is_bound]
    outside = max([exact[-1] if exact else 0, *bounds])
    odds = overhead.share * _likelihood(outside, _MORE_OUTSIDE_BYTES if outside > 0 else _LESS_OUTSIDE_BYTES)
    odds *= math.prod(_likelihood(short - outside, 3 * _MEASURED_SPREAD_BYTES) for short in exact)
    logged = {size.outside_bytes for size in sizes if size.outside_bytes is not None}
    odds *= math.prod(_likelihood(one - outside, 3 * _MEASURED_SPREAD_BYTES) for one in logged)
    return overhead._replace(share=odds, outside_bytes=outside)


def _likeliest(sizes: Sequence[_Size]) -> tuple[OverheadHypothesis, ...]:
    fitted = sorted((_fitted(overhead, sizes) for overhead in _explanations(sizes)), key=lambda one: -one.share)
    total = sum(one.share for one in fitted[:_MOST_KEPT])
    return tuple(one._replace(share=one.share / total) for one in fitted[:_MOST_KEPT])


def explain_overhead(calibrated: CalibratedEstimate, history: Sequence[Attempt]) -> CalibratedEstimate:
    sizes = [
        size
        for number, attempt in enumerate(history)
        if not (attempt.predicted or attempt.settings.kv_cache_bytes or calibrated.setup.fixed_flags.fixed_blocks)
        for size in _sizes(replace(calibrated.during(number), is_measured=True), attempt)
    ]
    if not calibrated.setup.shape.caches:
        return calibrated
    if not sizes:  # Until then each explanation is fitted to the estimate.
        first = replace(history[0].settings, kv_cache_bytes=None)
        usual = replace(calibrated.during(0), overheads=CalibratedEstimate.overheads, is_measured=True)
        use, peak = memory_use(usual, first), estimated_overhead(usual.setup, first).activation
        as_estimated = replace(use, set_aside=SetAside(0, peak, 0, 0))
        estimate = _Size(usual, first, use, predict(usual, first, as_estimated).cache_bytes)
        return replace(calibrated, overheads=_likeliest([estimate]))
    newest = sizes[-1]
    seen = predict(newest.calibrated, newest.settings, newest.use)
    return replace(
        calibrated,
        overheads=_likeliest(sizes),
        is_measured=True,
        measured_graph_bytes=0 if newest.is_ceiling and seen.ceiling_bytes != seen.cache_bytes else seen.graph_bytes,
        spread_bytes=_BELOW_BOUND_BYTES if newest.is_bound else _MEASURED_SPREAD_BYTES,
    )
