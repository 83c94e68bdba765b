"""What `diagnose` recommends for one failure: the loop's own remedy first, then others that are independent of it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from safeserve.budget.estimate import graphs_are_budgeted
from safeserve.diagnosis import fixes
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, OVERRUNS, SHORTAGES, Stage
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Sizing
from safeserve.remedies.changes import ROWS
from safeserve.remedies.choose import remedy, searched, transient
from safeserve.remedies.cures import cured, fix_in_words
from safeserve.remedies.dead_ends import LIKELY, dead_end, with_permission
from safeserve.remedies.knob_table import KNOBS, MORE_MEMORY, PERMISSIONS, is_unified
from safeserve.remedies.learn import USUAL_CARD_BYTES, is_about_gpu_bytes
from safeserve.remedies.memory_share import HIGHEST_UTILIZATION
from safeserve.remedies.problem import Problem
from safeserve.remedies.types import Remedy, WayOut
from safeserve.units import GIB

_DEAREST_FIRST = [knob.name for knob in KNOBS]
# A utilization up to this was chosen to share the card, so the advice is to take a little more, not all of it.
_SMALL_UTILIZATION = 0.75
# The cache to aim for where vLLM did not say what it needs, and what is added for the variation between starts.
_SMALL_CACHE_BYTES, _RISE_MARGIN_BYTES = GIB, GIB / 2
_HIGHEST_UNIFIED_UTILIZATION = 0.85  # as in the recipes for such machines
_UTILIZATION_CUT = 0.05
# People who report an OOM have often lowered these already. Where the log does not show their values, a cut goes at
# least this far, which is below most.
_BELOW_MOST_SETTINGS = {"utilization": 0.8, "max_num_seqs": 32, "max_num_batched_tokens": 2048}
# The knobs that a traceback accuses, by its part or else its stage. They are advised whatever the estimates say.
_ACCUSED_KNOBS = {
    "sampler": ("max_num_seqs",),
    "encoder": ("max_pixels", "media_limit"),
    "lora": ("max_loras",),
    "draft": ("speculation",),
    Stage.WEIGHTS: ("speculation", "max_loras"),
}
_GRAPHS = {"max_capture_size", "graph_mode"}
_AROUND_THE_WEIGHTS = (
    "Load less: a quantized checkpoint (FP8, AWQ or GPTQ). If the command has --speculative-config or --max-loras, "
    "leave out the first and lower the second, since draft models and LoRA slots load with the weights."
)


def _alternatives(problem: Problem) -> Iterator[Knobs]:
    """Each is the best that leaves alone the dearest knob of each one before it."""
    first = True
    while (found := searched(problem)) and (first or found.chance >= LIKELY):
        yield found.knobs
        changed = sorted(problem.last.knobs.differences(found.knobs), key=_DEAREST_FIRST.index)
        # The context is refitted along with most remedies, so it is ruled out only when it was the whole remedy.
        main = [knob for knob in changed if knob != "max_model_len"] or changed
        if problem.withdrawn.issuperset(main):
            return
        problem, first = problem.without(*main), False


def _rise(problem: Problem) -> float | None:
    """How much more utilization would make up for a short cache."""
    knobs, found = problem.last.knobs, problem.last.diagnosis
    available = found.figures.get("available_kv_bytes")
    if found.stage not in SHORTAGES or available is None or knobs.kv_cache_bytes or problem.setup.cpu:
        return None
    short = found.figures.get("needed_kv_bytes", _SMALL_CACHE_BYTES) - available + _RISE_MARGIN_BYTES
    # Where the log does not give the card's size, what it shows to be in the budget gives the least.
    least_total = (found.figures.get("weights_bytes", 0) + available) / problem.first_limits.utilization
    total = found.figures.get("total_bytes") or max(USUAL_CARD_BYTES, least_total)
    return math.ceil(100 * short / total) / 100 if short > 0 else None


def _modest_rise(problem: Problem) -> Iterator[Remedy | WayOut]:
    """For a short cache, where the utilization is small or the log does not show it."""
    knobs, rise = problem.last.knobs, _rise(problem)
    highest = _HIGHEST_UNIFIED_UTILIZATION if is_unified(problem) else HIGHEST_UTILIZATION
    if knobs.utilization and rise and knobs.utilization + rise <= highest:
        why = "takes about as much more of the card as the cache lacks"
        yield remedy(problem, replace(knobs, utilization=round(knobs.utilization + rise, 3)), why)
    elif not knobs.kv_cache_bytes:
        amount = f" by about {rise}" if rise and rise < 1 - _SMALL_UTILIZATION else ""
        yield WayOut(f"If the card has room, raise --gpu-memory-utilization{amount}.")


def _unseen(problem: Problem) -> set[str]:
    """In a log without its arguments: the settings for which the search has taken vLLM's defaults."""
    last = problem.last
    return {name for name in _BELOW_MOST_SETTINGS if not (getattr(last.knobs, name) or name in last.diagnosis.figures)}


def _below_most_settings(problem: Problem, knobs: Knobs) -> Knobs:
    for name in _unseen(problem).intersection(problem.last.knobs.differences(knobs)):
        floor = int(problem.logged("least_batched_tokens")) if name == "max_num_batched_tokens" else 0
        knobs = replace(knobs, **{name: min(getattr(knobs, name), max(_BELOW_MOST_SETTINGS[name], floor))})
    return knobs


def _accused(problem: Problem, candidates: list[Remedy]) -> Iterator[Remedy]:
    """For each knob that the traceback accuses: the first candidate that changes it, or else its leanest value."""
    knobs, found = problem.last.knobs, problem.last.diagnosis
    for name in _ACCUSED_KNOBS.get(found.part or found.stage, ()):
        if using := [one for one in candidates if name in knobs.differences(one.knobs)]:
            yield using[0]
        elif values := list(ROWS[name].values(problem)):
            yield remedy(problem, replace(knobs, **{name: values[-1]}))


def _less_cache(problem: Problem, candidates: list[Remedy]) -> Iterator[Remedy]:
    """Where the cache is allocated before the step that failed, a lower utilization is always worth naming."""
    knobs, found = problem.last.knobs, problem.last.diagnosis
    follows_cache = found.stage in OVERRUNS and found.part != "trial" and problem.setup.sizing(knobs) is Sizing.ESTIMATE
    lower = round(problem.first_limits.utilization - _UTILIZATION_CUT, 3)
    if follows_cache and lower > 0 and all(one.knobs.utilization == knobs.utilization for one in candidates):
        yield remedy(problem, replace(knobs, utilization=lower))


def _for_gpu_bytes(problem: Problem, knows_settings: bool) -> Iterator[Remedy | WayOut]:
    last, found = problem.last, problem.last.diagnosis
    is_short = found.stage in NEEDS_MORE_CACHE
    is_small = (last.knobs.utilization or 1) <= _SMALL_UTILIZATION
    is_unseen = not (knows_settings or last.knobs.utilization)
    may_take_all = is_short and not (is_small or is_unseen or is_unified(problem))
    blind_weights = found.stage is Stage.WEIGHTS and not (knows_settings or found.part)
    # A cut that the user has made already frees nothing, so neither the context nor a way out may count on one.
    uncut = problem if knows_settings else problem.without(*_unseen(problem), *_GRAPHS)
    stated_length = "estimated_max_model_len" in found.figures
    alternatives = [remedy(problem, knobs) for knobs in _alternatives(uncut if stated_length else problem)]
    # What changes outputs or hardware is worth naming only where it keeps the context that was asked for.
    whole = uncut.without("eager", "max_model_len") if alternatives else uncut
    permitted = [
        remedy(problem, candidate.knobs, PERMISSIONS[permission])
        for permission, candidate in with_permission(whole)
        if permission != MORE_MEMORY or may_take_all
    ]
    if is_short and is_small:
        yield from _modest_rise(problem)
    yield from alternatives[:1]
    yield from _accused(problem, alternatives + permitted)
    yield from _less_cache(problem, alternatives)
    if found.fix or blind_weights:
        yield WayOut(found.fix or _AROUND_THE_WEIGHTS)
    if is_short and is_unseen:
        yield from _modest_rise(problem)
    yield from alternatives[1:] + permitted
    if not (alternatives or blind_weights):
        yield from (way for way in dead_end(problem).ways_out if not way.flags)
    if (restoring := found.figures.get("restoring_utilization")) and found.stage in SHORTAGES and restoring < 1:
        why = "restores the cache of releases that did not budget for CUDA graphs"
        yield remedy(problem, replace(last.knobs, utilization=restoring), why)


def _everything(problem: Problem, knows_settings: bool) -> Iterator[Remedy | WayOut]:
    last, found = problem.last, problem.last.diagnosis
    if why := transient(problem):
        yield Remedy(last.knobs, why)
    if found.part == "ray":  # The cures are guesses at what took the memory; what ended the worker is certain.
        yield WayOut(found.fix)
    allowed = replace(problem, policy=replace(problem.policy, allowed=frozenset(PERMISSIONS)))
    yield from (remedy(problem, knobs, why) for knobs, why in cured(allowed))
    if is_about_gpu_bytes(last):
        yield from _for_gpu_bytes(problem, knows_settings)
    elif found.fix:
        yield WayOut(fix_in_words(problem))
    elif found.stage.is_memory:
        yield from (way for way in dead_end(problem).ways_out if not way.flags)
    elif "building" in found.figures:
        yield WayOut(f"If the build's output says Killed or code=137, host RAM ran out. {fixes.BY_PART['build']}")


def advise(problem: Problem, knows_settings: bool = True) -> Iterator[Remedy | WayOut]:
    """`knows_settings` is false for a piece of a log that lacks the line with vLLM's arguments."""
    last, found = problem.last, problem.last.diagnosis
    if found.stage is Stage.NONE:
        return
    if found.stage in SHORTAGES and not graphs_are_budgeted(problem.setup, last.knobs):
        # The graphs took nothing from this cache. The loop may still hope that compiling did; advice must be surer.
        problem = problem.without("eager")
    given: set[Knobs | WayOut] = set()
    for item in _everything(problem, knows_settings):
        if isinstance(item, Remedy) and not knows_settings:
            item = remedy(problem, _below_most_settings(problem, item.knobs), item.why)
        if (key := item.knobs if isinstance(item, Remedy) else item) not in given:
            given.add(key)
            yield item
