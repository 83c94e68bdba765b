"""What an OOM teaches. It shows where memory ran out, but not how much more the step wanted.

So each step that has failed has a list of guesses: that it takes so much more than estimated, and that this follows
such a setting. Most of their weight is on what the traceback accuses. Each later launch strikes out those that it
contradicts, and the chance of new settings is the weight of the guesses under which the step would pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from safeserve.diagnosis.sites import ScalesWith
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, FailureDetail, Stage
from safeserve.remedies.costs import CalibratedEstimate, Guess, Step, Units, memory_use
from safeserve.remedies.predict import predict
from safeserve.remedies.suspects import FEWEST_TOKENS, is_same_allocation, suspect_of
from safeserve.remedies.types import Attempt
from safeserve.units import MIB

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
# What else a step's excess may follow, since the allocation that fails can be a bystander.
_IN_A_BATCH, _IN_GRAPHS = (
    (ScalesWith.TOKENS, ScalesWith.SEQUENCES, ScalesWith.CONTEXT),
    (ScalesWith.LARGEST_GRAPH, ScalesWith.GRAPHS),
)
_POSSIBLE = {
    Step.WEIGHTS: (ScalesWith.WEIGHTS,),
    Step.PROFILE: (*_IN_A_BATCH, ScalesWith.COMPILING),
    Step.CUDAGRAPH_PROFILING: _IN_GRAPHS,
    Step.CAPTURE: _IN_GRAPHS,
    Step.WARMUP: _IN_A_BATCH,
    Step.CACHE: (),
    Step.SERVING: _IN_A_BATCH,
    Step.UNKNOWN: (*_IN_A_BATCH, ScalesWith.LARGEST_GRAPH, ScalesWith.COMPILING),
}
# The odds of the likeliest suspect, of a further one, of an excess that follows nothing, and of anything else.
_FIRST_ODDS, _FURTHER_ODDS, _CONSTANT_ODDS, _OTHER_ODDS = 20, 8, 2, 0.3
# How much more a step wanted, and the odds of each. What is still to come is mostly a few buffers like the one that
# failed, so that is the unit, and at least this much: most cures that people confirmed were 0.01 to 0.03 of a card.
_LEAST_SHORTFALL_UNIT_BYTES = 300 * MIB
# A step that has filled a large room in small pieces may have far to go, so the unit is at least this share of it.
_ROOM_SHARE = 0.5
_SHORTFALLS = {
    0.05: 2, 0.1: 2, 0.2: 3, 0.3: 3, 0.45: 4, 0.7: 4, 1: 3, 1.5: 2.5, 2.2: 2, 3.3: 1.2, 5: 0.8, 7.5: 0.5, 11: 0.3,
    17: 0.15, 30: 0.1,
}  # fmt: skip
# Where the estimate alone did not fit, it is the whole explanation in this share of the cases.
_AS_ESTIMATED_SHARE = 0.7


class _StepRun(NamedTuple):
    """One attempt's run of a step."""

    attempt: Attempt
    units: Units
    spare_bytes: float  # beyond the estimate

    def excess_bytes(self, guess: Guess) -> float:
        return guess.bytes_each * self.units[guess.scales_with]

    @property
    def least_excess_bytes(self) -> float:
        """If the step failed."""
        return max(0, self.spare_bytes + (0 if self.attempt.predicted else self.attempt.diagnosis.refused_bytes))


def failed_step(attempt: Attempt) -> Step | None:
    found = attempt.diagnosis
    if found.part is FailureDetail.WORKSPACE:  # It has a fixed size, so the card may well have had room.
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


def _as_it_ran(attempt: Attempt, units: Units) -> Units:
    """While serving, a step is seldom full. The engine's dump says how large the last one was."""
    tokens = attempt.diagnosis.figures.get("step_tokens", 0)
    units = {**units, ScalesWith.CONTEXT: attempt.served_length} if attempt.served_length else units
    return {**units, ScalesWith.TOKENS: tokens} if FEWEST_TOKENS < tokens < units[ScalesWith.TOKENS] else units


def _first_guesses(calibrated: CalibratedEstimate, step: Step, failure: _StepRun) -> list[Guess]:
    likely_causes = suspect_of(calibrated.setup, failure.attempt).scales_with
    odds = dict.fromkeys(_POSSIBLE[step], _OTHER_ODDS) | {ScalesWith.NOTHING: _CONSTANT_ODDS}
    odds |= dict.fromkeys(likely_causes, _FURTHER_ODDS) | dict.fromkeys(likely_causes[:1], _FIRST_ODDS)
    least, tried = failure.least_excess_bytes, failure.attempt.diagnosis.figures.get("tried_bytes", 0)
    unit = max(_LEAST_SHORTFALL_UNIT_BYTES, _ROOM_SHARE * failure.spare_bytes, tried)
    guesses = [
        Guess(odds[scales_with] * size_odds, scales_with, (least + multiple * unit) / failure.units[scales_with])
        for scales_with in odds
        if failure.units[scales_with] and (step, scales_with) not in calibrated.ruled_out
        for multiple, size_odds in _SHORTFALLS.items()
    ]
    as_estimated = sum(guess.share for guess in guesses) * _AS_ESTIMATED_SHARE / (1 - _AS_ESTIMATED_SHARE)
    return guesses if least else [*guesses, Guess(as_estimated, ScalesWith.NOTHING, 0)]


def _cut_in_vain(earlier: Sequence[_StepRun], failure: _StepRun) -> set[ScalesWith]:
    """What has been cut since the very same allocation failed before. That allocation cannot follow it."""
    same = [run for run in earlier if is_same_allocation(run.attempt, failure.attempt)]
    return {
        scales_with
        for run in same
        for scales_with in _IN_A_BATCH
        if failure.units[scales_with] < run.units[scales_with]
    }


def with_guesses(calibrated: CalibratedEstimate, history: Sequence[Attempt], step: Step) -> CalibratedEstimate:
    """Keeps the guesses under which the step fails where it failed, and passes where it has passed since."""
    guesses: list[Guess] = []
    failures: list[_StepRun] = []
    passed_with = dict(calibrated.passed_with)
    for number, attempt in enumerate(history):
        then = replace(calibrated.during(number), guesses={**calibrated.guesses, step: ()})
        use = memory_use(then, attempt.settings)
        spares = predict(then, attempt.settings, use).spare_bytes
        if step not in spares:
            continue
        run = _StepRun(attempt, _as_it_ran(attempt, use.units_in(step)), spares[step])
        if failed_step(attempt) is step:
            calibrated = replace(
                calibrated, ruled_out=calibrated.ruled_out | {(step, one) for one in _cut_in_vain(failures, run)}
            )
            failures.append(run)
            left = [one for one in guesses if run.excess_bytes(one) >= run.least_excess_bytes]
            # If none is left, the excess is larger than any guess was, which is no reason to give up.
            guesses = [one for one in left if (step, one.scales_with) not in calibrated.ruled_out] or _first_guesses(
                calibrated, step, run
            )
        elif step in _passed(attempt, list(spares)):
            passed_with[step] = min(run.spare_bytes, passed_with.get(step, run.spare_bytes))
            # If none is left, the failure had a passing cause and is forgotten.
            guesses = [one for one in guesses if run.excess_bytes(one) <= run.spare_bytes]
    if not guesses:
        return replace(calibrated, passed_with=passed_with)
    total = sum(guess.share for guess in guesses)
    kept = tuple(guess._replace(share=guess.share / total) for guess in guesses)
    return replace(calibrated, guesses={**calibrated.guesses, step: kept})
