"""Explaining the cache sizes that vLLM has logged, so as to foresee the cache under other settings.

The estimate is 6 GiB, say, and vLLM logs 3. If the batched tokens took the other 3, a quarter of them brings most of it
back; if NCCL did, nothing does. Both explanations are kept, with equal weight, until another size tells them apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from safeserve.budget.estimate import overhead
from safeserve.diagnosis.stages import SHORTAGES, LogFact, Stage
from safeserve.engine.release import Sizing
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies.evidence import IN_A_BATCH
from safeserve.remedies.prediction import (
    CalibratedEstimate,
    GpuMemoryUse,
    Overhead,
    SetAside,
    Step,
    memory_use,
    predict,
    set_aside,
)
from safeserve.remedies.types import Attempt
from safeserve.units import GIB, MIB

# Real starts often take this much more outside PyTorch than estimated. A larger shortfall may be a peak of unknown size
# that grows with a limit. It is tried as these multiples of the shortfall, since "no memory" may hide far more.
_USUAL_OUTSIDE_BYTES, _MULTIPLES = GIB, (0.45, 0.9, 2)
_COMPILE_SCALES = (1, 1.3)  # The estimate knows only part of what compiling takes.
# Starts of one command usually differ by less than this, though by up to 0.9 GiB at times.
_MEASURED_SPREAD_BYTES = 150 * MIB
# A cache that is known only to be too small is taken to be this far below the bound.
_BELOW_BOUND_BYTES = 400 * MIB


@dataclass(frozen=True)
class _Size:
    """A cache size that one launch showed."""

    calibrated: CalibratedEstimate  # with the GPU as it was then
    settings: VllmSettings
    use: GpuMemoryUse
    cache_bytes: float = 0
    is_ceiling: bool = False  # it was logged before an extensible cache's graphs and margin came off
    is_bound: bool = False  # the cache was smaller than this
    outside_bytes: float | None = None  # beyond the estimate, where the log gives the memory outside PyTorch too

    def shortfall(self, overhead: Overhead) -> float:
        aside = set_aside([overhead], self.use.batch_bytes, self.use.counted_compile_bytes, self.use.units)
        seen = predict(self.calibrated, self.settings, replace(self.use, set_aside=aside))
        return (seen.ceiling_bytes if self.is_ceiling else seen.cache_bytes) - self.cache_bytes


def implied_cache_bytes(calibrated: CalibratedEstimate, attempt: Attempt) -> float | None:
    """From a log that gives the cache only in tokens, as those of older releases do."""
    figures = attempt.diagnosis.figures
    if not (length := figures.get("estimated_max_model_len") or figures.get("final_len")):
        return None
    return figures.get("max_concurrency", 1) * memory_use(calibrated, attempt.settings).request_bytes(int(length))


def _sizes(calibrated: CalibratedEstimate, attempt: Attempt) -> Iterator[_Size]:
    figures, stage, use = attempt.diagnosis.figures, attempt.diagnosis.stage, memory_use(calibrated, attempt.settings)
    size = _Size(calibrated, attempt.settings, use)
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
        yield replace(size, cache_bytes=use.request_bytes(use.limits.length), is_bound=True)


def _explanations(sizes: Sequence[_Size]) -> Iterator[Overhead]:
    yield from (Overhead(compile_scale=scale) for scale in _COMPILE_SCALES)
    worst = max(sizes, key=lambda size: size.shortfall(Overhead()))
    if (shortfall := worst.shortfall(Overhead())) > _USUAL_OUTSIDE_BYTES:
        # Only an extensible cache is sized after the warm-up.
        sized_late = worst.calibrated.setup.sizing(worst.settings) is Sizing.EXTENSIBLE and not worst.is_ceiling
        steps = [Step.PROFILE, Step.WARMUP] if sized_late else [Step.PROFILE]
        for step, cause, multiple in product(steps, IN_A_BATCH, _MULTIPLES):
            yield Overhead(0, step, cause, multiple * shortfall / worst.use.units[cause])


def _fitted(overhead: Overhead, sizes: Sequence[_Size]) -> tuple[Overhead, float]:
    """With the memory outside PyTorch that gives the newest size, and by how much it then misses the other figures."""
    exact = [size.shortfall(overhead) for size in sizes if not size.is_bound]
    bounds = [size.shortfall(overhead) + _BELOW_BOUND_BYTES for size in sizes if size.is_bound]
    outside = max([exact[-1] if exact else 0, *bounds])
    logged = [size.outside_bytes for size in sizes if size.outside_bytes is not None]
    # No start takes much less outside PyTorch than estimated.
    return overhead._replace(outside_bytes=outside), max([0, -outside, *(abs(one - outside) for one in exact + logged)])


def explain_cache_sizes(calibrated: CalibratedEstimate, history: Sequence[Attempt]) -> CalibratedEstimate:
    if not calibrated.setup.shape.caches:
        return calibrated
    sizes = [
        size
        for number, attempt in enumerate(history)
        if not (attempt.predicted or attempt.settings.kv_cache_bytes or calibrated.setup.fixed_flags.fixed_blocks)
        for size in _sizes(replace(calibrated.during(number), is_measured=True), attempt)
    ]
    if not sizes:  # Until then the estimate stands in for one.
        first = replace(history[0].settings, kv_cache_bytes=None)
        usual = replace(calibrated.during(0), overheads=(Overhead(),), is_measured=True)
        use, peak = memory_use(usual, first), overhead(usual.setup, first).activation
        cache = predict(usual, first, replace(use, set_aside=SetAside(0, peak, 0, 0))).cache_bytes
        return replace(calibrated, overheads=(_fitted(Overhead(), [_Size(usual, first, use, cache)])[0],))
    misses, newest = dict(_fitted(one, sizes) for one in _explanations(sizes)), sizes[-1]
    seen = predict(newest.calibrated, newest.settings, newest.use)
    return replace(
        calibrated,
        overheads=tuple(one for one in misses if misses[one] <= min(misses.values()) + 3 * _MEASURED_SPREAD_BYTES),
        is_measured=True,
        measured_graph_bytes=0 if newest.is_ceiling and seen.ceiling_bytes != seen.cache_bytes else seen.graph_bytes,
        measured_batch_bytes=newest.use.batch_bytes,
        spread_bytes=_BELOW_BOUND_BYTES if newest.is_bound else _MEASURED_SPREAD_BYTES,
    )
