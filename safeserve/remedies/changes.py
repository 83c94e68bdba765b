"""A remedy in words: why it was chosen, and each change's flag, old value, new value and cost."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from safeserve.budget.setup import Setup
from safeserve.diagnosis.sites import UNKNOWN_SITE
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, Stage
from safeserve.engine.knobs import AUTO, Knobs, label_of
from safeserve.engine.release import Sizing
from safeserve.remedies.costs import Costs, load_of
from safeserve.remedies.guesses import failed_step
from safeserve.remedies.knob_table import ROWS
from safeserve.remedies.predict import predict
from safeserve.remedies.prices import DENSE, EXPERTS, SpeedClass, graph_slowdown, prompt_slowdown, speed_class_of
from safeserve.remedies.problem import Problem
from safeserve.remedies.repeats import what_has_changed
from safeserve.remedies.types import Change
from safeserve.units import MIB, size

# Words for a loss of speed, and the most halvings that each stands for.
_SLOWER = {
    "hardly slower": 0.06,
    "a little slower": 0.3,
    "markedly slower": 0.8,
    "much slower": 1.5,
    "several times slower": math.inf,
}
_LEAST_MENTIONED_BYTES = 10 * MIB  # Less is within the error of any estimate.
_BY_STAGE = {
    Stage.FREE_MEMORY: "vLLM starts only if its whole share of the card is free",
    Stage.KV_NONE: "the weights and vLLM's largest step leave nothing for the KV cache",
    Stage.KV_TOO_SMALL: "the KV cache must hold one request of the whole context",
    Stage.STATE_BLOCKS: "each sequence needs a block of the KV cache for its state",
    Stage.KV_ALLOC: "the KV cache is larger than what was free for it",
    Stage.NONE: "now that the KV cache has been measured, less has to be given up",
}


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
    def words(kind: SpeedClass) -> str:
        old, new = (
            prompt_slowdown(kind, limits) if knob.endswith("tokens") else graph_slowdown(setup, kind, knobs, limits)
            for knobs, limits in ((before, setup.limits(before)), (after, setup.limits(after)))
        )
        return next(words for words, most in _SLOWER.items() if new - old <= most)

    if setup.model or words(DENSE) == words(EXPERTS):
        return words(speed_class_of(setup))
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


def cause(problem: Problem) -> str:
    found, site = problem.last.diagnosis, problem.suspect
    if found.stage is Stage.KV_TOO_SMALL and problem.workload.requests > 1:
        return f"the KV cache must hold the {problem.policy.concurrency} requests of --safe-concurrency"
    if found.stage in _BY_STAGE:
        return _BY_STAGE[found.stage]
    if site.what == UNKNOWN_SITE.what:
        return "the log does not show what the memory was for"
    follows = next((follows for follows in site.follows if follows in problem.accused), None)
    return f"the memory was for {site.what}, " + (
        f"which follows {follows.value}" if follows else "which no limit shrinks"
    )


def _freed_bytes(problem: Problem, before: Knobs, after: Knobs) -> float:
    """For the step that failed, or for a cache that was short."""
    costs, step = replace(problem.costs, warm=frozenset()), failed_step(problem.last)
    old_load, new_load = load_of(costs, before), load_of(costs, after)
    old, new = predict(costs, before, old_load), predict(costs, after, new_load)
    if problem.last.diagnosis.stage in NEEDS_MORE_CACHE:
        return new.cache_bytes - old.cache_bytes
    if not step:
        return 0
    old_units, new_units = old_load.units_in(step), new_load.units_in(step)
    # The estimate may know nothing of the allocation that failed, but that shrinks with what it follows.
    kept = min((new_units[one] / old_units[one] for one in problem.suspect.follows if old_units[one]), default=1)
    smaller_by = problem.last.diagnosis.figures.get("tried_bytes", 0) * (1 - kept)
    return max(smaller_by, new.spare_bytes.get(step, 0) - old.spare_bytes.get(step, 0))


def _effects(problem: Problem, knobs: Knobs) -> Iterator[str]:
    before = problem.last.knobs
    for knob in before.differences(knobs):
        after = replace(before, **{knob: getattr(knobs, knob)})
        freed, value = _freed_bytes(problem, before, after), getattr(knobs, knob)
        if freed >= _LEAST_MENTIONED_BYTES and value != getattr(problem.first, knob):
            is_raised = knob in ("utilization", "kv_cache_bytes") and problem.last.diagnosis.stage in NEEDS_MORE_CACHE
            effect = "adds" if is_raised else "off frees" if value is False else "frees"
            yield f"{label_of(knob)} {effect} about {size(freed)}"
        before = after


def reason_for(problem: Problem, knobs: Knobs) -> str:
    last = problem.last
    if knobs == last.knobs and (changed := what_has_changed(problem, last)):
        return changed
    # Where the size of the card is only assumed, so is what a change frees.
    effects = list(_effects(problem, knobs)) if problem.setup.card else []
    cut = [ROWS[knob] for knob in problem.first.differences(knobs) if knob in last.knobs.differences(knobs)]
    others = [knob for knob in cut if knob.shrinks and knob.name != "max_model_len" and not knob.permission]
    widens = failed_step(last) and not problem.withdrawn and any(problem.accused.isdisjoint(k.shrinks) for k in others)
    wider = ["other limits are lowered too, since one cut is unlikely to be enough"] if widens else []
    return "; ".join([cause(problem), *wider, *effects])
