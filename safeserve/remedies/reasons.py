"""Why a remedy was chosen, in one line: what the failed allocation follows, and what each change frees."""

from collections.abc import Iterator
from dataclasses import replace

from safeserve.diagnosis.sites import UNKNOWN_SITE
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, Stage
from safeserve.engine.knobs import Knobs, label_of
from safeserve.remedies.costs import load_of
from safeserve.remedies.guesses import failed_step
from safeserve.remedies.knob_table import ROWS
from safeserve.remedies.predict import predict
from safeserve.remedies.problem import Problem
from safeserve.remedies.repeats import what_has_changed
from safeserve.units import MIB, size

_LEAST_MENTIONED_BYTES = 10 * MIB  # Less is within the error of any estimate.
_BY_STAGE = {
    Stage.FREE_MEMORY: "vLLM starts only if its whole share of the card is free",
    Stage.KV_NONE: "the weights and vLLM's largest step leave nothing for the KV cache",
    Stage.KV_TOO_SMALL: "the KV cache must hold one request of the whole context",
    Stage.STATE_BLOCKS: "each sequence needs a block of the KV cache for its state",
    Stage.KV_ALLOC: "the KV cache is larger than what was free for it",
    Stage.NONE: "now that the KV cache has been measured, less has to be given up",
}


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
    wider = ["other limits fall too, since less is unlikely to be enough"] if widens else []
    return "; ".join([cause(problem), *wider, *effects])
