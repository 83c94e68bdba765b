"""Each change in words: flag, old value, new value, and what it costs."""

import math
from dataclasses import replace
from typing import Any

from safeserve.budget.setup import Setup
from safeserve.engine.knobs import AUTO, Knobs, label_of
from safeserve.engine.release import Sizing
from safeserve.remedies.costs import Costs
from safeserve.remedies.knob_table import ROWS
from safeserve.remedies.predict import predict
from safeserve.remedies.prices import DENSE, EXPERTS, Family, family_of, graph_slowdown, prompt_slowdown
from safeserve.remedies.types import Change
from safeserve.units import MIB, size

# Words for a loss of speed, and the most halvings that each stands for.
_SLOWER = {"hardly slower": 0.06, "a little slower": 0.3, "markedly slower": 0.8, "much slower": math.inf}


def in_effect(setup: Setup, knobs: Knobs) -> Knobs:
    """The knobs with vLLM's defaults written out."""
    limits = setup.limits(knobs)
    return replace(
        knobs,
        utilization=limits.utilization,
        max_model_len=knobs.max_model_len or limits.length,
        max_num_seqs=limits.seqs,
        max_num_batched_tokens=limits.batched_tokens,
        max_capture_size=limits.capture_size,
        scheduled_tokens=limits.step_tokens,
        active_seqs=limits.step_seqs,
        extensible_cache=setup.sizing(knobs) is Sizing.EXTENSIBLE,
        max_loras=knobs.max_loras or setup.options.lora_slots or None,
        draft_tokens=knobs.draft_tokens or setup.options.speculative_tokens or None,
        speculation=bool(setup.options.speculative_tokens) if knobs.speculation is None else knobs.speculation,
    )


def _shown(value: float | str | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else "auto" if value == AUTO else str(value)


def _plain(value: float | str | None) -> float | None:
    return None if isinstance(value, str) or value == AUTO else value


def _cache_cost(costs: Costs, before: Knobs, knob: str, after: Knobs) -> str:
    alone = replace(before, **{knob: getattr(after, knob)})
    if knob == "utilization" and after.kv_cache_bytes:
        return "costs nothing, since the cache's size is pinned"
    if bool(before.kv_cache_bytes) != bool(alone.kv_cache_bytes):
        return "fixes the size of the KV cache"
    old, new = (predict(costs, knobs).cache_bytes for knobs in (before, alone))
    # Where the size of the card is only assumed, so is what a share of it holds.
    if not (costs.setup.card or before.kv_cache_bytes or (costs.is_measured and old > 0)):
        return "more KV cache and less headroom" if new > old else "costs some of the KV cache"
    if abs(new - old) < MIB:
        return "leaves the KV cache as it is"
    if new > old:
        return f"{size(new - old)} more cache and less headroom"
    if new > 0 and (costs.setup.model or costs.is_measured or before.kv_cache_bytes):
        return f"costs about {1 - new / old:.0%} of the KV cache ({size(old - new)})"
    return f"costs {size(old - new)} of KV cache"


def _slower(setup: Setup, before: Knobs, knob: str, after: Knobs) -> str:
    def words(family: Family) -> str:
        old, new = (
            prompt_slowdown(family, limits) if knob.endswith("tokens") else graph_slowdown(setup, family, knobs, limits)
            for knobs, limits in ((before, setup.limits(before)), (after, setup.limits(after)))
        )
        return next(words for words, most in _SLOWER.items() if new - old <= most)

    if setup.model or words(DENSE) == words(EXPERTS):
        return words(family_of(setup))
    return f"{words(DENSE)}, or {words(EXPERTS)} for a mixture of experts"


def _gives_back(knob: str, old: Any, new: Any, after: Knobs) -> bool:
    if knob == "expandable_segments":  # Either value may be the cure.
        return False
    if getattr(after, knob) == getattr(Knobs, knob) or (knob, new) == ("speculation", True):
        return True
    return ROWS[knob].is_limit and bool(0 < (old or 0) < new)


def describe(costs: Costs, before: Knobs, after: Knobs) -> tuple[Change, ...]:
    changes, was, now = [], in_effect(costs.setup, before), in_effect(costs.setup, after)
    for knob in before.differences(after):
        old, new = getattr(was, knob), getattr(now, knob)
        if old == new:
            continue
        if knob in ("utilization", "kv_cache_bytes"):
            cost = _cache_cost(costs, before, knob, after)
        elif new == AUTO:
            cost = "vLLM keeps the longest context that fits, and rejects longer requests"
        elif ROWS[knob].cost_when_raised and (getattr(after, knob) or 0) > old:
            cost = ROWS[knob].cost_when_raised
        elif _gives_back(knob, old, new, after):
            cost = "undoes an earlier cut"
        else:
            slower = _slower(costs.setup, before, knob, after)
            cost = ROWS[knob].cost.format(new=f"{new:,}" if isinstance(new, int) else new, slower=slower)
        changes.append(Change(knob, label_of(knob), _shown(old), _shown(new), cost, _plain(old), _plain(new)))
    return tuple(changes)
