"""A remedy in words: why it was chosen, and each change's flag, old value, new value and cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from safeserve.budget.setup import Setup
from safeserve.budget.speed import DENSE, EXPERTS, SpeedClass, graph_slowdown, prompt_slowdown, speed_class_of
from safeserve.diagnosis.sites import LAST_STRAW, SITES, UNKNOWN_SITE
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, Stage
from safeserve.engine.release import Sizing
from safeserve.engine.vllm_settings import AUTO, VllmSettings, label_of
from safeserve.remedies.evidence import failed_step, margin_bytes_after
from safeserve.remedies.prediction import CalibratedEstimate, memory_use, predict
from safeserve.remedies.problem import SAME, Problem
from safeserve.remedies.search import Candidate
from safeserve.remedies.setting_table import HEADROOM, LIMITS, ROWS
from safeserve.remedies.types import Change, Remedy
from safeserve.units import MIB, size

# Words for a loss of speed, and the most halvings that each stands for.
_SLOWER = {
    "hardly slower": 0.06,
    "up to a fifth slower": 0.3,
    "about 1.5 times as slow": 0.8,
    "about twice as slow": 1.5,
    "3 to 10 times as slow": math.inf,
}
_LEAST_MENTIONED_BYTES = 10 * MIB  # Less is within the error of any estimate.
_BY_SITE = {
    UNKNOWN_SITE: "the log does not show what the memory was for",
    LAST_STRAW: "the GPU was already full when a small allocation failed",
    SITES["weights"]: "the weights do not fit on this GPU",
}
_BY_STAGE = {
    Stage.FREE_MEMORY: "vLLM starts only if its whole share of the GPU is free",
    Stage.KV_NONE: "the weights and vLLM's largest step leave nothing for the KV cache",
    Stage.KV_TOO_SMALL: "the KV cache must hold one request of the whole context",
    Stage.STATE_BLOCKS: "each sequence needs a block of the KV cache for its state",
    Stage.KV_ALLOC: "the KV cache is larger than the memory that was free for it",
}


def in_effect(setup: Setup, settings: VllmSettings) -> VllmSettings:
    """The settings with vLLM's defaults written out."""
    limits, drafts = setup.limits(settings), setup.fixed_flags.speculative_tokens
    return replace(
        settings,
        utilization=limits.utilization,
        max_model_len=settings.max_model_len or limits.length,
        max_num_seqs=limits.seqs,
        max_num_batched_tokens=limits.batched_tokens,
        max_capture_size=limits.capture_size,
        scheduled_tokens=limits.step_tokens,
        active_seqs=limits.step_seqs,
        extensible_cache=setup.sizing(settings) is Sizing.EXTENSIBLE,
        max_loras=settings.max_loras or setup.fixed_flags.lora_slots or None,
        draft_tokens=settings.draft_tokens or drafts or None,
        speculation=bool(drafts) if settings.speculation is None else settings.speculation,
    )


def _shown(value: float | str | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else "auto" if value == AUTO else str(value)


def _plain(value: float | str | None) -> float | None:
    return None if isinstance(value, str) or value == AUTO else value


def _cache_cost(calibrated: CalibratedEstimate, before: VllmSettings, setting: str, after: VllmSettings) -> str:
    alone = replace(before, **{setting: getattr(after, setting)})
    if setting == "utilization" and after.kv_cache_bytes:
        return "costs nothing, since the cache's size is pinned"
    if bool(before.kv_cache_bytes) != bool(alone.kv_cache_bytes):
        return "fixes the size of the KV cache"
    old, new = (predict(calibrated, settings).cache_bytes for settings in (before, alone))
    # Where the size of the GPU is only assumed, so is what a share of it holds.
    if not (calibrated.setup.card or before.kv_cache_bytes or (calibrated.is_measured and old > 0)):
        return "more KV cache and less headroom" if new > old else "costs some of the KV cache"
    if abs(new - old) < MIB:
        return "costs nothing by itself"
    if new > old:
        return f"{size(new - old)} more cache and less headroom"
    if new > 0 and (calibrated.setup.model or calibrated.is_measured or before.kv_cache_bytes):
        return f"costs about {1 - new / old:.0%} of the KV cache ({size(old - new)})"
    return f"costs {size(old - new)} of KV cache"


def _slower(setup: Setup, before: VllmSettings, setting: str, after: VllmSettings) -> str:
    def words(kind: SpeedClass) -> str:
        old, new = (
            prompt_slowdown(kind, limits)
            if setting.endswith("tokens")
            else graph_slowdown(setup, kind, settings, limits)
            for settings, limits in ((before, setup.limits(before)), (after, setup.limits(after)))
        )
        return next(words for words, most in _SLOWER.items() if new - old <= most)

    if setup.model or words(DENSE) == words(EXPERTS):
        return words(speed_class_of(setup))
    return f"{words(DENSE)}, or {words(EXPERTS)} for a mixture of experts"


def _gives_back(setting: str, old: Any, new: Any, after: VllmSettings) -> bool:
    if setting == "expandable_segments":  # Either value may be the cure.
        return False
    if getattr(after, setting) == getattr(VllmSettings, setting) or (setting, new) == ("speculation", True):
        return True
    return ROWS[setting].is_limit and bool(0 < (old or 0) < new)


def describe(calibrated: CalibratedEstimate, before: VllmSettings, after: VllmSettings) -> tuple[Change, ...]:
    changes, was, now = [], in_effect(calibrated.setup, before), in_effect(calibrated.setup, after)
    for setting in before.differences(after):
        old, new = getattr(was, setting), getattr(now, setting)
        if old == new:
            continue
        if setting in HEADROOM:
            cost = _cache_cost(calibrated, before, setting, after)
        elif new == AUTO:
            cost = "vLLM keeps the longest context that fits, and rejects longer requests"
        elif ROWS[setting].cost_when_raised and (getattr(after, setting) or 0) > old:
            cost = ROWS[setting].cost_when_raised
        elif _gives_back(setting, old, new, after):
            cost = "undoes an earlier change"
        else:
            slower = _slower(calibrated.setup, before, setting, after)
            cost = ROWS[setting].cost.format(new=f"{new:,}" if isinstance(new, int) else new, slower=slower)
        changes.append(Change(setting, label_of(setting), _shown(old), _shown(new), cost, _plain(old), _plain(new)))
    return tuple(changes)


def cause(problem: Problem) -> str:
    found, site = problem.last.diagnosis, problem.suspect
    if found.stage is Stage.KV_TOO_SMALL and problem.workload.requests > 1:
        return f"the KV cache must hold the {problem.policy.concurrency} requests of --safe-concurrency"
    if found.stage in _BY_STAGE:
        return _BY_STAGE[found.stage]
    grows_with = next((one for one in site.scales_with if one in problem.likely_causes), None)
    grows = f"that allocation grows with {grows_with.value}" if grows_with else "no limit makes that allocation smaller"
    return _BY_SITE.get(site, f"{site.what} did not fit; {grows}")


def _freed_bytes(problem: Problem, before: VllmSettings, after: VllmSettings) -> float:
    """For the step that failed, or for a cache that was short."""
    calibrated, step = replace(problem.calibrated, warm=frozenset()), failed_step(problem.last)
    old_use, new_use = memory_use(calibrated, before), memory_use(calibrated, after)
    old, new = predict(calibrated, before, old_use), predict(calibrated, after, new_use)
    if problem.last.diagnosis.stage in NEEDS_MORE_CACHE:
        return new.cache_bytes - old.cache_bytes
    if not step:
        return 0
    old_units, new_units = old_use.units_in(step), new_use.units_in(step)
    # The estimate may know nothing of the allocation that failed, but that shrinks with what it grows with.
    kept = min((new_units[one] / old_units[one] for one in problem.suspect.scales_with if old_units[one]), default=1)
    smaller_by = problem.last.diagnosis.figures.get("tried_bytes", 0) * (1 - kept)
    return max(smaller_by, new.spare_bytes.get(step, 0) - old.spare_bytes.get(step, 0))


def _effects(problem: Problem, settings: VllmSettings) -> Iterator[str]:
    before = problem.last.settings
    for setting in before.differences(settings):
        after = replace(before, **{setting: getattr(settings, setting)})
        freed, value = _freed_bytes(problem, before, after), getattr(settings, setting)
        if freed >= _LEAST_MENTIONED_BYTES and value != getattr(problem.first, setting):
            is_raised = setting in HEADROOM and problem.last.diagnosis.stage in NEEDS_MORE_CACHE
            effect = "adds" if is_raised else "off frees" if value is False else "frees"
            yield f"{label_of(setting)} {effect} about {size(freed)}"
        before = after


def reason_for(problem: Problem, settings: VllmSettings) -> str:
    last = problem.last
    if settings == last.settings and (changed := problem.what_has_changed(last)):
        return changed
    # Where the size of the GPU is only assumed, so is what a change frees.
    effects = list(_effects(problem, settings)) if problem.setup.card else []
    lowered = set(problem.first.differences(settings)).intersection(last.settings.differences(settings))
    unlikely = any(problem.likely_causes.isdisjoint(ROWS[name].shrinks) for name in lowered.intersection(LIMITS))
    why = cause(problem)
    if failed_step(last) and unlikely and not problem.withdrawn:
        why += "; other limits are lowered too, since that alone is unlikely to be enough"
    elif failed_step(last) and problem.suspect.scales_with and lowered and lowered.issubset(HEADROOM):
        why += ", but a smaller KV cache is the cheaper way to make room"
    return "; ".join([why, *effects])


def remedy(problem: Problem, settings: VllmSettings, why: str = "") -> Remedy:
    changes = describe(problem.calibrated, problem.last.settings, settings)
    return Remedy(settings, why or reason_for(problem, settings), changes)


def _shortfall(problem: Problem) -> str:
    found, step = problem.last.diagnosis, failed_step(problem.last)
    short = found.figures.get("needed_kv_bytes", 0) - found.figures.get("available_kv_bytes", math.inf)
    amount = size(max(short, found.refused_bytes)) if max(short, found.refused_bytes) else "not stated in the log"
    room = predict(problem.calibrated, problem.last.settings).spare_bytes.get(step, 0) if step else 0
    return f"{amount}, to which a margin of {size(margin_bytes_after(found, room))} is added" if step else amount


def reasoning(problem: Problem, best: Candidate, runners_up: Sequence[Candidate]) -> tuple[str, ...]:
    def line(one: Candidate) -> str:
        changes = describe(problem.calibrated, problem.last.settings, one.settings)
        flags = ", ".join(f"{change.flag} {change.new}" for change in changes) or SAME
        return f"{flags} (likely to work: {one.chance:.0%}; price in halvings of speed: {one.score:.2f})"

    return (
        f"shortfall: {_shortfall(problem)}",
        f"chosen: {line(best)}",
        *(f"runner-up: {line(one)}" for one in runners_up),
    )
