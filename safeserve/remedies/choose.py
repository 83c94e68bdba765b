"""The next launch after a failure, or why there is none."""

import re
from collections.abc import Sequence
from dataclasses import replace

from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Part, Sign, Stage
from safeserve.engine.command import Command
from safeserve.engine.knobs import AUTO, FLAGS, Knobs, changed_words
from safeserve.errors import WayOut
from safeserve.remedies.acceptance import second_start_gains, setback_price
from safeserve.remedies.changes import cause, describe, reason_for
from safeserve.remedies.cures import cured, fix_in_words
from safeserve.remedies.dead_ends import dead_end
from safeserve.remedies.guesses import is_about_gpu_bytes
from safeserve.remedies.knob_table import ROWS
from safeserve.remedies.learn import learn
from safeserve.remedies.prices import WASTED_LAUNCH
from safeserve.remedies.problem import AUTO_LENGTH, Problem
from safeserve.remedies.repeats import restart_as_before, transient
from safeserve.remedies.search import Candidate, Search
from safeserve.remedies.types import ALL_FLAGS, Attempt, DeadEnd, Policy, Remedy

# By then the figures do not explain the failure, and further launches would only creep.
_MOST_FAILURES_OF_A_STAGE = 8


def _blamed_change(attempt: Attempt, accepted: Knobs, may_guess: bool) -> str | None:
    """The knob that safeserve changed and vLLM then died of: the one that its error names, or else a risky one."""
    found = attempt.diagnosis
    changed, mentions = accepted.differences(attempt.knobs), []
    if attempt.came_up or attempt.served_length:
        return None
    if Sign.SEGMENTS_FAILED in found.signs and attempt.knobs.expandable_segments:
        return "expandable_segments" if "expandable_segments" in changed else None
    if found.stage is not Stage.NOT_MEMORY or (found.part is Part.BATCH and "least_batched_tokens" in found.figures):
        return None  # For a batch limit that is too low, a cure knows how far to raise it.
    for knob in changed:
        names = [*(flag.replace("-", "[-_]") for flag in FLAGS[knob]), ROWS[knob].mention or knob]
        if named := re.search("|".join(names), found.cause, re.IGNORECASE):
            mentions.append((named.start(), knob))
    if mentions:
        knob = min(mentions)[1]
        return AUTO_LENGTH if knob == "max_model_len" and attempt.knobs.max_model_len == AUTO else knob
    unrecognised = not found.fix and found.part is not Part.SIGNAL
    return next((knob for knob in ROWS if knob in changed and ROWS[knob].risky and unrecognised and may_guess), None)


def searched(problem: Problem) -> Candidate | None:
    stage = problem.last.diagnosis.stage
    repeats = sum(attempt.diagnosis.stage is stage for attempt in problem.history)
    if repeats >= _MOST_FAILURES_OF_A_STAGE or not is_about_gpu_bytes(problem.last):
        return None
    # A start that worked was ended for the settings that this price finds.
    return Search(problem, setback_price(WASTED_LAUNCH) if stage is Stage.NONE else None).best()


def remedy(problem: Problem, knobs: Knobs, why: str = "") -> Remedy:
    return Remedy(knobs, why or reason_for(problem, knobs), describe(problem.costs, problem.last.knobs, knobs))


def _last_resort(problem: Problem) -> Remedy | None:
    """The estimates may be wrong, so only a launch or a proof shows that nothing can work."""
    last = problem.last
    if last.predicted or last.diagnosis.stage is Stage.WEIGHTS or not is_about_gpu_bytes(last):
        return None
    why = f"{cause(problem)}; no settings are likely to fit, so these are the leanest that are permitted"
    knobs = Search(problem).last_resort()
    return replace(remedy(problem, knobs, why), chance=0) if knobs else None


def _instead_of_restarting(problem: Problem) -> tuple[WayOut, ...]:
    policy = problem.policy
    if ALL_FLAGS not in policy.locked:
        return (WayOut(f"lower {problem.suspect.refused_by}, to refuse such requests"),)
    unlocked = _next(replace(problem, policy=replace(policy, locked=policy.locked - {ALL_FLAGS})))
    if isinstance(unlocked, Remedy) and unlocked.changes:
        flags = changed_words(Command.parse([], problem.setup.release), problem.last.knobs, unlocked.knobs)
        changes = ", ".join(f"{change.flag} {change.old} -> {change.new}" for change in unlocked.changes)
        return (WayOut(f"{changes}, which --safe-lock all leaves to you", tuple(flags)),)
    return unlocked.ways_out or (WayOut("leave out --safe-lock all, so that a restart may change settings"),)


def _next(problem: Problem) -> Remedy | DeadEnd:
    last, found = problem.last, problem.last.diagnosis
    if why := transient(problem):
        return Remedy(last.knobs, why)
    if why := restart_as_before(problem):
        return Remedy(last.knobs, why, ways_out=_instead_of_restarting(problem))
    if found.stage is Stage.NONE and second_start_gains(problem):
        return remedy(problem, last.knobs)
    for knobs, why in cured(problem):
        return remedy(problem, knobs, why)
    if candidate := searched(problem):
        return replace(remedy(problem, candidate.knobs), chance=candidate.chance)
    if why := restart_as_before(problem, has_remedy=False):
        return Remedy(last.knobs, why, ways_out=_instead_of_restarting(problem))
    if leanest := _last_resort(problem):
        return leanest
    if found.stage is Stage.PROFILING_RACE:
        way_out = WayOut("start when the other processes on the GPU are steady, or pin --kv-cache-memory-bytes")
        return DeadEnd("another process keeps changing how much GPU memory is free", (way_out,))
    if is_about_gpu_bytes(last) or found.stage is Stage.FREE_MEMORY:
        return dead_end(problem)
    return DeadEnd(found.cause, (WayOut(fix_in_words(problem)),) if found.fix else ())


def choose(
    setup: Setup, permitted: Knobs, policy: Policy, history: Sequence[Attempt], earlier: Sequence[Attempt] = ()
) -> Remedy | DeadEnd:
    """`setup.card` is the card as it is now; `history` ends with the attempt that has just failed.

    `earlier` holds starts of other runs, which teach costs but limit nothing.
    """
    if history[-1].stalled:
        return DeadEnd("it stalled")
    accepted: list[Attempt] = []
    withdrawn: set[str] = set()
    for attempt in history:
        if blamed := _blamed_change(attempt, accepted[-1].knobs if accepted else permitted, may_guess=not withdrawn):
            withdrawn.add(blamed)
        else:
            accepted.append(attempt)
    outcome: Remedy | DeadEnd = Remedy(permitted, "")
    if accepted:
        outcome = _next(Problem.of(setup, permitted, policy, accepted, earlier).without(*withdrawn))
    if isinstance(outcome, DeadEnd) or not blamed:  # for the last attempt
        return outcome
    changes = describe(learn(setup, [*earlier, *accepted]), history[-1].knobs, outcome.knobs)
    return Remedy(outcome.knobs, "vLLM did not accept a change, so it is withdrawn", changes, withdraws=True)
