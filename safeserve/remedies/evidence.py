"""What an OOM shows: the allocation that failed, what it grows with, and how much more its step took than estimated.

An error gives the size that was asked for and what was left, so the step lacked at least the difference. It had not
finished, so a margin is added. Each setting that the allocation grows with is one explanation, and all weigh the same.
Once lowering those has failed, so is every other limit on the step. A launch that passes lowers the margin.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, takewhile
from typing import NamedTuple

from safeserve.budget.estimate import estimate, graphs_are_budgeted, overhead
from safeserve.budget.setup import Setup
from safeserve.budget.weights import activation_dtype_bytes
from safeserve.diagnosis.sites import SITES, UNKNOWN_SITE, ScalesWith, Site, site_of
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, SHORTAGES, Diagnosis, FailureDetail, Stage
from safeserve.remedies.prediction import CalibratedEstimate, Excess, Step, Units, memory_use, predict
from safeserve.remedies.types import Attempt
from safeserve.units import GIB, MIB, round_up

# The margin is this, or two more allocations like the one that failed, or this share of the room that the step has
# filled, whichever is most. Most cures that people confirmed left half a GiB.
MARGIN_BYTES, _ROOM_SHARE = 512 * MIB, 0.5
# No remedy sets a limit below these, so a step that was no larger says nothing against its limit.
FEWEST_TOKENS, FEWEST_REQUESTS = 256, 8
# Bytes for each logit: in 16 bits, in float32, the indices of a sort, and those with their values.
_LOGIT_BYTES = (2, 4, 8, 12)
# PyTorch rounds a large request up to this, and prints sizes to a hundredth of their unit.
_ALLOCATOR_STEP_BYTES, _PRINTED_ERROR_BYTES = 2 * MIB, GIB / 200
# Smaller sizes are the product of too many things to tell any from another.
_LEAST_TELLING_BYTES = 64 * MIB
# A peak is a likely cause of a short cache if it takes more than this share of the cache, and of the largest peak.
_CROWDING_SHARE = 0.5
_STATES = Site("a block of state for each sequence", (ScalesWith.SEQUENCES,))
_NO_SITE = Site("")
_STEPS = {
    Stage.WEIGHTS: Step.WEIGHTS,
    Stage.PROFILE: Step.PROFILE,
    Stage.GRAPH_CAPTURE: Step.CAPTURE,
    Stage.WARMUP: Step.WARMUP,
    Stage.KV_ALLOC: Step.CACHE,
    Stage.SERVING: Step.SERVING,
    Stage.UNKNOWN_OOM: Step.UNKNOWN,
}
_BEFORE_SIZING = (Step.WEIGHTS, Step.PROFILE)
# What else a step's excess may grow with, since the allocation that fails can be a bystander.
IN_A_BATCH = (ScalesWith.TOKENS, ScalesWith.SEQUENCES, ScalesWith.CONTEXT)
_IN_GRAPHS = (ScalesWith.LARGEST_GRAPH, ScalesWith.GRAPHS)
_POSSIBLE = {
    Step.WEIGHTS: (ScalesWith.WEIGHTS,),
    Step.PROFILE: (*IN_A_BATCH, ScalesWith.COMPILING),
    Step.CUDAGRAPH_PROFILING: _IN_GRAPHS,
    Step.CAPTURE: _IN_GRAPHS,
    Step.WARMUP: IN_A_BATCH,
    Step.CACHE: (),
    Step.SERVING: IN_A_BATCH,
    Step.UNKNOWN: (*IN_A_BATCH, ScalesWith.LARGEST_GRAPH, ScalesWith.COMPILING),
}


def _known_sizes(setup: Setup, attempt: Attempt) -> Iterator[tuple[float, Site]]:
    """The buffers of a full step, as vLLM runs them while it starts."""
    shape, limits, element = setup.shape, setup.limits(attempt.settings), activation_dtype_bytes(setup.fixed_flags)
    for rows in (limits.seqs, limits.seqs * (1 + setup.fixed_flags.speculative_tokens)):
        yield from ((rows * shape.vocab * each, SITES["sampler"]) for each in _LOGIT_BYTES)
    ranks = attempt.settings.tensor_parallel
    for width in (shape.hidden, shape.mlp / ranks, 2 * shape.mlp / ranks):
        yield limits.batched_tokens * width * element, SITES["forward"]
    if not attempt.settings.eager:
        copy = Site("the compiler's copy of the embedding", (ScalesWith.COMPILING,))
        yield shape.vocab / ranks * shape.hidden * element, copy


def _by_size(setup: Setup, attempt: Attempt) -> Site | None:
    """The one buffer that has the size which was asked for."""
    tried = attempt.diagnosis.figures.get("tried_bytes", 0)
    if not setup.model or tried < _LEAST_TELLING_BYTES or attempt.diagnosis.stage is Stage.SERVING:
        return None
    error = _PRINTED_ERROR_BYTES if tried >= GIB else MIB
    sizes = ((round_up(int(size), _ALLOCATOR_STEP_BYTES), site) for size, site in _known_sizes(setup, attempt))
    matches = {site for size, site in sizes if abs(size - tried) <= error}
    return matches.pop() if len(matches) == 1 else None


def _short_cache(setup: Setup, attempt: Attempt) -> Site:
    costs, budget = overhead(setup, attempt.settings), estimate(setup, attempt.settings) if attempt.predicted else None
    cache = budget.kv_cache_bytes if budget else attempt.diagnosis.figures.get("available_kv_bytes", 0)
    graphs = costs.graphs if graphs_are_budgeted(setup, attempt.settings) else 0
    peaks = {ScalesWith.TOKENS: costs.forward, ScalesWith.SEQUENCES: costs.sampler, ScalesWith.GRAPHS: graphs}
    least = _CROWDING_SHARE * max(cache, *peaks.values())
    crowding = [cause for cause in sorted(peaks, key=lambda cause: -peaks[cause]) if peaks[cause] > least]
    if attempt.diagnosis.stage is Stage.KV_NONE:
        return Site("vLLM's largest step", tuple(crowding))
    return Site("the KV cache of one request", (ScalesWith.CONTEXT, *crowding))


def suspect_of(setup: Setup, attempt: Attempt) -> Site:
    """The allocation that failed, and what it grows with. Some failures, such as a busy GPU, have none."""
    found = attempt.diagnosis
    if found.stage in SHORTAGES:
        return _short_cache(setup, attempt)
    if found.stage is Stage.STATE_BLOCKS:
        return _STATES
    if found.stage in (Stage.FREE_MEMORY, Stage.PROFILING_RACE, Stage.HOST_MEMORY, Stage.SHM):
        return _NO_SITE
    site = site_of(found) if found.stage.is_memory else _NO_SITE
    if site in (UNKNOWN_SITE, SITES["forward"], SITES["compile"]):
        site = _by_size(setup, attempt) or site
    was_small = {
        ScalesWith.TOKENS: 0 < found.figures.get("step_tokens", 0) <= FEWEST_TOKENS,
        ScalesWith.SEQUENCES: 0 < found.figures.get("step_requests", 0) <= FEWEST_REQUESTS,
    }
    return replace(site, scales_with=tuple(cause for cause in site.scales_with if not was_small.get(cause)))


def suspect_flag(setup: Setup, attempt: Attempt) -> str | None:
    return next((cause.flag for cause in suspect_of(setup, attempt).scales_with), None)


def failed_step(attempt: Attempt) -> Step | None:
    found = attempt.diagnosis
    if found.part is FailureDetail.WORKSPACE:  # It has a fixed size, so the GPU may well have had room.
        return None
    return Step.CUDAGRAPH_PROFILING if found.part is FailureDetail.CUDAGRAPH_PROFILING else _STEPS.get(found.stage)


def is_about_gpu_bytes(attempt: Attempt) -> bool:
    found = attempt.diagnosis
    if attempt.stalled:
        return False
    if found.stage is Stage.FREE_MEMORY:
        return found.part is not FailureDetail.CONTEXT  # No flag makes the CUDA context smaller.
    if found.part is FailureDetail.TRAINER:
        return False
    return bool(failed_step(attempt)) or found.stage in (*NEEDS_MORE_CACHE, Stage.NONE)


def _passed(attempt: Attempt, steps: Sequence[Step]) -> Sequence[Step]:
    failed, stage = failed_step(attempt), attempt.diagnosis.stage
    if attempt.predicted or attempt.stalled:
        return ()
    if failed in steps and failed is not Step.UNKNOWN:
        return steps[: steps.index(failed)]
    if stage is Stage.NONE:
        return [step for step in steps if attempt.held_load or step not in (Step.SERVING, Step.UNKNOWN)]
    return _BEFORE_SIZING if stage in NEEDS_MORE_CACHE else ()


def margin_bytes_after(found: Diagnosis, room_bytes: float = 0) -> float:
    """None like the cache follows the cache, and where the estimate foresaw the OOM it has counted what follows."""
    is_unforeseen = found.stage is not Stage.KV_ALLOC and room_bytes + found.refused_bytes > 0
    return max(MARGIN_BYTES, 2 * found.figures.get("tried_bytes", 0) if is_unforeseen else 0, _ROOM_SHARE * room_bytes)


class _StepRun(NamedTuple):
    """One attempt's run of a step."""

    attempt: Attempt
    units: Units
    spare_bytes: float  # beyond the estimate
    has_failed: bool

    @property
    def least_bytes(self) -> float:
        """By how much a step that failed exceeded its estimate."""
        return max(0, self.spare_bytes + (0 if self.attempt.predicted else self.attempt.diagnosis.refused_bytes))

    @property
    def allocation(self) -> tuple[Site, float] | None:
        site, tried = site_of(self.attempt.diagnosis), self.attempt.diagnosis.figures.get("tried_bytes")
        return (site, tried) if tried and site is not UNKNOWN_SITE else None


def _runs(calibrated: CalibratedEstimate, history: Sequence[Attempt], step: Step) -> Iterator[_StepRun]:
    # Some steps are played only once they have an explanation.
    calibrated = replace(calibrated, excesses={**calibrated.excesses, step: [Excess(ScalesWith.NOTHING, 0, 0)]})
    for number, attempt in enumerate(history):
        use = memory_use(then := calibrated.during(number), attempt.settings)
        spares, units = predict(then, attempt.settings, use).spare_bytes, dict(use.units_in(step))
        units[ScalesWith.CONTEXT] = attempt.served_length or units[ScalesWith.CONTEXT]
        # While serving, a step is seldom full. The engine's dump says how large the last one was.
        if FEWEST_TOKENS < (tokens := attempt.diagnosis.figures.get("step_tokens", 0)) < units[ScalesWith.TOKENS]:
            units[ScalesWith.TOKENS] = tokens
        if step in spares and (failed_step(attempt) is step or step in _passed(attempt, list(spares))):
            yield _StepRun(attempt, units, spares[step], failed_step(attempt) is step)


def _excess(cause: ScalesWith, runs: Sequence[_StepRun]) -> Excess | None:
    """The range under which the step fails where it failed and passes where it passed. None if there is none."""
    least, most = 0.0, 0.0
    for run in runs:
        if run.has_failed and not run.units[cause]:
            return None
        if run.has_failed and run.least_bytes / run.units[cause] >= least:
            margin = margin_bytes_after(run.attempt.diagnosis, run.spare_bytes)
            least, most = run.least_bytes / run.units[cause], (run.least_bytes + margin) / run.units[cause]
    rooms = [(run.has_failed, run.spare_bytes / run.units[cause]) for run in runs if run.units[cause]]
    if any(room <= least for _, room in takewhile(lambda run: not run[0], reversed(rooms))):
        return None  # It has passed since with no more room, so the failure had a passing cause.
    return Excess(cause, least, min([most, *(room for has_failed, room in rooms if room > least and not has_failed)]))


def with_excesses(calibrated: CalibratedEstimate, history: Sequence[Attempt], step: Step) -> CalibratedEstimate:
    runs = list(_runs(calibrated, history, step))
    if passed := [run.spare_bytes for run in runs if not run.has_failed]:
        calibrated = replace(calibrated, passed_with={**calibrated.passed_with, step: min(passed)})
    # The estimate explains a failure that it foresaw itself.
    if not (failures := [run for run in runs if run.has_failed and (run.least_bytes or not run.attempt.predicted)]):
        return calibrated
    # An allocation that stayed as large when a limit fell does not grow with that limit.
    repeats = [
        (one, later)
        for one, later in combinations(failures, 2)
        if one.allocation and one.allocation == later.allocation
    ]
    ruled_out = {cause for one, later in repeats for cause in IN_A_BATCH if later.units[cause] < one.units[cause]}
    sites = [suspect_of(calibrated.setup, run.attempt) for run in failures]
    named = [cause for site in sites for cause in site.scales_with or [ScalesWith.NOTHING]]
    causes = dict.fromkeys((*named, *_POSSIBLE[step], ScalesWith.NOTHING))
    possible = [one for cause in causes if cause not in ruled_out and (one := _excess(cause, runs))]
    # The allocation may be a bystander, if lowering what it grows with did not help. The context is still spared.
    if UNKNOWN_SITE in sites or any(failures[-1].units[cause] < failures[0].units[cause] for cause in named):
        named += [cause for cause in causes if cause is not ScalesWith.CONTEXT]
    calibrated = replace(calibrated, ruled_out=calibrated.ruled_out | {(step, cause) for cause in ruled_out})
    if not possible:
        return calibrated
    likely = {**calibrated.excesses, step: [one for one in possible if one.scales_with in named] or possible}
    return replace(calibrated, excesses=likely, all_excesses={**calibrated.all_excesses, step: possible})
