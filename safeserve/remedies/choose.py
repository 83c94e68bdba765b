"""The next launch after a failure, or why there is none."""

import re
from collections.abc import Sequence
from dataclasses import replace

from safeserve.budget.policy import ALL_FLAGS, Policy
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import FailureDetail, LogFact, Stage
from safeserve.engine.command import Command
from safeserve.engine.vllm_settings import AUTO, FLAGS, VllmSettings, changed_words
from safeserve.errors import Suggestion
from safeserve.planning.acceptance import second_start_gains, setback_price
from safeserve.remedies.changes import cause, describe, reason_for
from safeserve.remedies.cures import cured, fix_in_words
from safeserve.remedies.dead_ends import dead_end
from safeserve.remedies.guesses import is_about_gpu_bytes
from safeserve.remedies.learn import learn
from safeserve.remedies.prices import WASTED_LAUNCH
from safeserve.remedies.problem import AUTO_LENGTH, Problem
from safeserve.remedies.repeats import restart_as_before, transient
from safeserve.remedies.search import Candidate, Search
from safeserve.remedies.setting_table import ROWS
from safeserve.remedies.types import Attempt, NoRemedy, Remedy

# By then the figures do not explain the failure, and further launches would only creep.
_MOST_FAILURES_OF_A_STAGE = 8


def _blamed_change(attempt: Attempt, accepted: VllmSettings, may_guess: bool) -> str | None:
    """The setting that safeserve changed and vLLM then died of: the one that its error names, or else a risky one."""
    found = attempt.diagnosis
    changed, mentions = accepted.differences(attempt.settings), []
    if attempt.came_up or attempt.served_length:
        return None
    if LogFact.SEGMENTS_FAILED in found.signs and attempt.settings.expandable_segments:
        return "expandable_segments" if "expandable_segments" in changed else None
    if found.stage is not Stage.NOT_MEMORY or (
        found.part is FailureDetail.BATCH and "least_batched_tokens" in found.figures
    ):
        return None  # For a batch limit that is too low, a cure knows how far to raise it.
    for setting in changed:
        names = [*(flag.replace("-", "[-_]") for flag in FLAGS[setting]), ROWS[setting].mention or setting]
        if named := re.search("|".join(names), found.cause, re.IGNORECASE):
            mentions.append((named.start(), setting))
    if mentions:
        setting = min(mentions)[1]
        return AUTO_LENGTH if setting == "max_model_len" and attempt.settings.max_model_len == AUTO else setting
    unrecognised = not found.fix and found.part is not FailureDetail.SIGNAL
    return next(
        (setting for setting in ROWS if setting in changed and ROWS[setting].risky and unrecognised and may_guess), None
    )


def searched(problem: Problem) -> Candidate | None:
    stage = problem.last.diagnosis.stage
    repeats = sum(attempt.diagnosis.stage is stage for attempt in problem.history)
    if repeats >= _MOST_FAILURES_OF_A_STAGE or not is_about_gpu_bytes(problem.last):
        return None
    # A start that worked was ended for the settings that this price finds.
    return Search(problem, setback_price(WASTED_LAUNCH) if stage is Stage.NONE else None).best()


def remedy(problem: Problem, settings: VllmSettings, why: str = "") -> Remedy:
    return Remedy(
        settings, why or reason_for(problem, settings), describe(problem.calibrated, problem.last.settings, settings)
    )


def _last_resort(problem: Problem) -> Remedy | None:
    """The estimates may be wrong, so only a launch or a proof shows that nothing can work."""
    last = problem.last
    if last.predicted or last.diagnosis.stage is Stage.WEIGHTS or not is_about_gpu_bytes(last):
        return None
    why = f"{cause(problem)}; no settings are likely to fit, so these are the leanest that are permitted"
    settings = Search(problem).last_resort()
    return replace(remedy(problem, settings, why), chance=0) if settings else None


def _instead_of_restarting(problem: Problem) -> tuple[Suggestion, ...]:
    policy = problem.policy
    if ALL_FLAGS not in policy.locked:
        return (Suggestion(f"lower {problem.suspect.refused_by}, to refuse such requests"),)
    unlocked = _next(replace(problem, policy=replace(policy, locked=policy.locked - {ALL_FLAGS})))
    if isinstance(unlocked, Remedy) and unlocked.changes:
        flags = changed_words(Command.parse([], problem.setup.release), problem.last.settings, unlocked.settings)
        changes = ", ".join(f"{change.flag} {change.old} -> {change.new}" for change in unlocked.changes)
        return (Suggestion(f"{changes}, which --safe-lock all leaves to you", tuple(flags)),)
    return unlocked.ways_out or (Suggestion("leave out --safe-lock all, so that a restart may change settings"),)


def _next(problem: Problem) -> Remedy | NoRemedy:
    last, found = problem.last, problem.last.diagnosis
    if why := transient(problem):
        return Remedy(last.settings, why)
    if why := restart_as_before(problem):
        return Remedy(last.settings, why, ways_out=_instead_of_restarting(problem))
    if found.stage is Stage.NONE and second_start_gains(problem):
        return remedy(problem, last.settings)
    for settings, why in cured(problem):
        return remedy(problem, settings, why)
    if candidate := searched(problem):
        return replace(remedy(problem, candidate.settings), chance=candidate.chance)
    if why := restart_as_before(problem, has_remedy=False):
        return Remedy(last.settings, why, ways_out=_instead_of_restarting(problem))
    if leanest := _last_resort(problem):
        return leanest
    if found.stage is Stage.PROFILING_RACE:
        way_out = Suggestion("start when the other processes on the GPU are steady, or pin --kv-cache-memory-bytes")
        return NoRemedy("another process keeps changing how much GPU memory is free", (way_out,))
    if is_about_gpu_bytes(last) or found.stage is Stage.FREE_MEMORY:
        return dead_end(problem)
    return NoRemedy(found.cause, (Suggestion(fix_in_words(problem)),) if found.fix else ())


def choose(
    setup: Setup, permitted: VllmSettings, policy: Policy, history: Sequence[Attempt], earlier: Sequence[Attempt] = ()
) -> Remedy | NoRemedy:
    """`setup.card` is the card as it is now; `history` ends with the attempt that has just failed.

    `earlier` holds starts of other runs, which teach costs but limit nothing.
    """
    if history[-1].stalled:
        return NoRemedy("it stalled")
    accepted: list[Attempt] = []
    withdrawn: set[str] = set()
    for attempt in history:
        if blamed := _blamed_change(attempt, accepted[-1].settings if accepted else permitted, may_guess=not withdrawn):
            withdrawn.add(blamed)
        else:
            accepted.append(attempt)
    outcome: Remedy | NoRemedy = Remedy(permitted, "")
    if accepted:
        outcome = _next(Problem.of(setup, permitted, policy, accepted, earlier).without(*withdrawn))
    if isinstance(outcome, NoRemedy) or not blamed:  # for the last attempt
        return outcome
    changes = describe(learn(setup, [*earlier, *accepted]), history[-1].settings, outcome.settings)
    return Remedy(outcome.settings, "vLLM did not accept a change, so it is withdrawn", changes, withdraws=True)
