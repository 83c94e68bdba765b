"""What `diagnose` recommends for one failure: the loop's own remedy first, then others that are independent of it.

A setting gets a number only where the log shows its present value. Otherwise the advice is a flag and a direction.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from safeserve.budget.estimate import graphs_are_budgeted
from safeserve.diagnosis import fixes
from safeserve.diagnosis.sites import UNKNOWN_SITE, ScalesWith
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, SHORTAGES, Diagnosis, FailureDetail, LogFact, Stage
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.errors import Suggestion
from safeserve.remedies.changes import cause, remedy
from safeserve.remedies.choose import transient
from safeserve.remedies.cures import cured, fix_in_words
from safeserve.remedies.dead_ends import dead_end, with_permission
from safeserve.remedies.evidence import MARGIN_BYTES, failed_step, is_about_gpu_bytes
from safeserve.remedies.neighbours import NEIGHBOUR_BYTES
from safeserve.remedies.problem import Problem
from safeserve.remedies.search import Search
from safeserve.remedies.setting_table import HEADROOM, LIMITS, MORE_MEMORY, PERMISSIONS, ROWS, SEARCHED
from safeserve.remedies.types import Remedy
from safeserve.units import size

# Whoever follows advice makes the launch by hand, and waits for it. In halvings of speed.
_LAUNCH_BY_HAND = 0.5
_LEAST_CHANCE = 0.6  # A remedy that may well be too small is not worth that launch.
_LARGE_NEIGHBOUR_SHARE = 0.25  # of the GPU. Such a process is named before any advice without a value.
_MOST_CHANGES = 2  # the suspect and the headroom. More would be guesswork without the model's files.
# The reader decides for themselves, so what the log points to is advised without its permission.
_EXTRAS = frozenset((ScalesWith.MEDIA, ScalesWith.ADAPTERS, ScalesWith.DRAFT_MODEL))
_DIRECTIONS = {
    ScalesWith.COMPILING: "Add --enforce-eager, which decodes more slowly",
    ScalesWith.DRAFT_MODEL: "Leave out --speculative-config",
    ScalesWith.MEDIA: "Lower --limit-mm-per-prompt, or send smaller images (--mm-processor-kwargs)",
    ScalesWith.WEIGHTS: "Raise --tensor-parallel-size if there are more GPUs, or load a checkpoint with fewer bits",
}
_BESIDE_THE_WEIGHTS = (
    "If the command has --speculative-config or --max-loras, leave out the first and lower the second: draft models "
    "and LoRA slots load with the weights."
)


def _shown_by_a_fragment(problem: Problem) -> Problem:
    """The problem in which only the settings may change whose values the log has shown."""
    settings, figures = problem.last.settings, problem.last.diagnosis.figures
    shown = {name for name in ("utilization", "max_num_seqs") if getattr(settings, name)}
    shown |= {"max_num_batched_tokens", "max_model_len"}.intersection(figures)
    if problem.last.diagnosis.stage is Stage.KV_TOO_SMALL:
        shown.add("max_model_len")
    if problem.last.diagnosis.stage is Stage.FREE_MEMORY and "total_bytes" in figures:
        shown.add("utilization")
    return problem.without(*(setting.name for setting in SEARCHED if setting.name not in shown))


def _alternatives(problem: Problem) -> Iterator[Remedy]:
    """Each is the best that leaves alone what those before it have changed."""
    extras = problem.likely_causes & _EXTRAS
    allowed = {row.permission[0] for row in SEARCHED if row.permission and extras.intersection(row.shrinks)}
    problem = problem.with_policy(allowed=frozenset((MORE_MEMORY, *allowed)))
    # They also know whether their neighbours can spare what is free.
    problem = problem.supposing(card=replace(problem.calibrated.card, dedicated=None))
    while found := Search(problem, _LAUNCH_BY_HAND, _LEAST_CHANCE).best():
        if len(changed := problem.last.settings.differences(found.settings)) > _MOST_CHANGES:
            return
        yield remedy(problem, found.settings)
        # The context and the headroom are refitted along with most remedies, so each is ruled out only when alone.
        main = [setting for setting in changed if setting not in ("max_model_len", "utilization")] or changed[-1:]
        if main and problem.withdrawn.issuperset(main):
            return
        # After the same launch again, the others are for whoever has no compile cache that lasts.
        problem = problem.without(*main) if main else problem.supposing(warm=frozenset())


def _shrinks(problem: Problem, one: Remedy | Suggestion, scales_with: ScalesWith) -> bool:
    changed = problem.last.settings.differences(one.settings) if isinstance(one, Remedy) else ()
    return any(scales_with in ROWS[setting].shrinks for setting in changed)


def _for_each_cause(problem: Problem, numbered: list[Remedy]) -> Iterator[Remedy | Suggestion]:
    """For each thing that the allocation grows with: the first remedy that lowers it, or else its flag in words."""
    for scales_with in problem.suspect.scales_with:
        direction = _DIRECTIONS.get(scales_with) or f"Lower {scales_with.flag}"
        in_words = Suggestion(f"{direction}: {cause(problem)}.")
        yield next((one for one in numbered if _shrinks(problem, one, scales_with)), in_words)


def _headroom_in_words(problem: Problem, knows_settings: bool) -> Iterator[Suggestion]:
    settings, found = problem.last.settings, problem.last.diagnosis
    figures, flag = found.figures, "--kv-cache-memory-bytes" if settings.kv_cache_bytes else "--gpu-memory-utilization"
    if found.stage in NEEDS_MORE_CACHE:
        short = figures.get("needed_kv_bytes", 0) - figures.get("available_kv_bytes", math.inf)
        lacks = f": the KV cache lacks at least {size(short)}" if short > 0 else ""
        yield Suggestion(f"If the GPU has room, raise {flag}{lacks}.")
    elif found.stage is Stage.FREE_MEMORY:
        yield Suggestion(f"Lower --gpu-memory-utilization, or stop what else is on the GPU: {cause(problem)}.")
    elif problem.cache_comes_first:
        room, total = found.refused_bytes + MARGIN_BYTES, figures.get("total_bytes")
        amount = f" by {math.ceil(100 * room / total) / 100} or more" if total and not settings.kv_cache_bytes else ""
        pinned = "" if knows_settings else f" (or --kv-cache-memory-bytes, if that is set, by {size(room)})"
        yield Suggestion(f"Lower {flag}{amount}{pinned}, to leave room beside the KV cache: {cause(problem)}.")


def _neighbour(found: Diagnosis, least_share: float) -> Iterator[Suggestion]:
    """In a container PyTorch may list vLLM itself under a foreign id. Then it says nothing of "this process"."""
    held, total = found.figures.get("other_process_bytes", 0), found.figures.get("total_bytes", math.inf)
    if "process_bytes" in found.figures and held > max(NEIGHBOUR_BYTES, found.refused_bytes, least_share * total):
        yield Suggestion(
            f"Stop process {found.figures['other_pid']:.0f}, if you can: it holds {size(held)} of the GPU."
        )


def _for_gpu_bytes(problem: Problem, knows_settings: bool) -> Iterator[Remedy | Suggestion]:
    last, found = problem.last, problem.last.diagnosis
    visible = problem if knows_settings else _shown_by_a_fragment(problem)
    numbered = list(_alternatives(visible))
    if knows_settings or not failed_step(last):
        yield from numbered[:1]
    yield from _neighbour(found, _LARGE_NEIGHBOUR_SHARE)
    moves_headroom = any(name in HEADROOM for one in numbered for name in last.settings.differences(one.settings))
    headroom = [] if moves_headroom else list(_headroom_in_words(problem, knows_settings))
    # No limit that might be lowered is known to free enough, and autotuning mostly fails on a GPU that is full.
    if found.stage is Stage.KV_NONE or found.part is FailureDetail.AUTOTUNE:
        yield from headroom
    if not (knows_settings and found.stage is Stage.WEIGHTS and not found.part):
        yield from _for_each_cause(problem, numbered)
    yield from [Suggestion(found.fix)] if found.fix else []
    yield from numbered
    yield from [*headroom, *_neighbour(found, 0)]
    if problem.suspect.what == UNKNOWN_SITE.what:
        yield Suggestion(
            f"Lower --max-num-batched-tokens, and if that does not help, --max-num-seqs: {cause(problem)}."
        )
    if found.stage is Stage.WEIGHTS and not (knows_settings or found.part):
        yield Suggestion(_BESIDE_THE_WEIGHTS)
    # What changes outputs or hardware is worth naming only where it keeps the context that was asked for.
    whole = problem.without("eager") if knows_settings else problem.without("max_model_len", *LIMITS)
    whole = whole.without("max_model_len") if numbered else whole
    for permission, candidate in with_permission(whole) if knows_settings or found.stage in SHORTAGES else ():
        if permission != MORE_MEMORY:
            yield remedy(problem, candidate.settings, PERMISSIONS[permission])
    if not numbered and knows_settings:
        yield from (way for way in dead_end(problem).ways_out if not way.flags)


def _advice_in_order(problem: Problem, knows_settings: bool) -> Iterator[Remedy | Suggestion]:
    last, found = problem.last, problem.last.diagnosis
    if why := transient(problem):
        yield Remedy(last.settings, why)
    if found.part is FailureDetail.RAY:  # The cures guess at what took the memory; what ended the worker is certain.
        yield Suggestion(found.fix)
    allowed = problem.with_policy(allowed=frozenset(PERMISSIONS))
    yield from (remedy(problem, settings, why) for settings, why in cured(allowed, first=True))
    if problem.suspect.is_unbounded and found.stage is Stage.SERVING:
        yield Suggestion(f"Lower {problem.suspect.refused_by}, to refuse such requests: {cause(problem)}.")
    elif is_about_gpu_bytes(last):
        yield from _for_gpu_bytes(problem, knows_settings)
        yield from (remedy(problem, settings, why) for settings, why in cured(allowed, first=False))
    elif found.fix:
        yield Suggestion(fix_in_words(problem))
    elif found.stage.is_memory:
        yield from (way for way in dead_end(problem).ways_out if not way.flags)
    elif LogFact.BUILDING in found.signs:
        yield Suggestion(
            f"If the build's output says Killed or code=137, host RAM ran out. {fixes.BY_PART[FailureDetail.BUILD]}"
        )


def advise(problem: Problem, knows_settings: bool = True) -> Iterator[Remedy | Suggestion]:
    """`knows_settings` is false for a piece of a log that lacks the line with vLLM's arguments."""
    last, found = problem.last, problem.last.diagnosis
    if found.stage is Stage.NONE:
        return
    if found.stage in SHORTAGES and not graphs_are_budgeted(problem.setup, last.settings):
        # The graphs took nothing from this cache. The loop may still hope that compiling did; advice must be surer.
        problem = problem.without("eager")
    given: set[VllmSettings | Suggestion] = set()
    for item in _advice_in_order(problem, knows_settings):
        if (key := item.settings if isinstance(item, Remedy) else item) not in given:
            given.add(key)
            yield item
