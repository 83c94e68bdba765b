"""The budget of a command, from starts of the same model on the same card and release."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from safeserve.budget.estimate import VARIATION_BYTES, Budget, fixed_cache_bytes
from safeserve.engine.knobs import Knobs
from safeserve.remedies.costs import Costs, load_of
from safeserve.remedies.predict import predict
from safeserve.remedies.types import Attempt
from safeserve.units import MIB

# How much more cache the emulator has given than a real card, at the most. docs/benchmarks.md has the starts.
EMULATOR_ERROR_BYTES = 300 * MIB
_RANGE_TAIL = 0.1  # The range leaves out this share of the explanations at either end.


def _caches(costs: Costs, knobs: Knobs) -> list[tuple[float, float]]:
    """The cache under each explanation of what was logged, and that explanation's share. Smallest first."""
    each = ((replace(costs, overheads=(one._replace(share=1),)), one.share) for one in costs.overheads)
    return sorted((predict(alone, knobs).cache_bytes, share) for alone, share in each)


def _quantile(caches: Sequence[tuple[float, float]], share: float) -> float:
    totals = accumulate(own for _, own in caches)
    return next((cache for (cache, _), total in zip(caches, totals, strict=True) if total >= share), caches[-1][0])


def measured_budget(costs: Costs, knobs: Knobs, earlier: Sequence[Attempt]) -> Budget:
    """The figures that a launch with these very settings logged, completed from what the launches taught."""
    load, caches = load_of(costs, knobs), _caches(costs, knobs)
    logged = next((one.diagnosis.figures for one in reversed(earlier) if one.knobs == knobs), {})
    variation = EMULATOR_ERROR_BYTES if costs.setup.is_emulated else VARIATION_BYTES / 2
    variation = 0 if fixed_cache_bytes(costs.setup, knobs) else variation
    parts = (
        load.weight_bytes,
        logged.get("activation_bytes", load.set_aside.profile_bytes),
        logged.get("non_torch_bytes", max(0, load.outside_bytes + load.set_aside.outside_bytes)),
        logged.get("graph_bytes", costs.graph_scale * load.graph_bytes),
        _quantile(caches, 1 / 2),
        _quantile(caches, _RANGE_TAIL) - variation,
        _quantile(caches, 1 - _RANGE_TAIL) + variation,
    )
    return Budget(costs.card.total_bytes, *map(int, parts))
