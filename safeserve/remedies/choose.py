"""The next launch after a failure, or why there is none."""

import re
from collections.abc import Sequence
from dataclasses import replace

from safeserve.budget.estimate import CONTEXT_BYTES
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, Stage
from safeserve.engine.knobs import AUTO, FLAGS, Knobs
from safeserve.remedies.acceptance import setback_price
from safeserve.remedies.card_evidence import NEIGHBOUR_BYTES
from safeserve.remedies.changes import ROWS, describe
from safeserve.remedies.cures import cured, fix_in_words
from safeserve.remedies.dead_ends import dead_end
from safeserve.remedies.knob_table import FURTHER_LAUNCH
from safeserve.remedies.learn import is_about_gpu_bytes, learn
from safeserve.remedies.problem import AUTO_LENGTH, Problem
from safeserve.remedies.search import Candidate, Search
from safeserve.remedies.types import Attempt, DeadEnd, Policy, Remedy, WayOut

# By then the figures do not explain the failure, and further launches would only creep.
_MOST_FAILURES_OF_A_STAGE = 8
# One OOM while serving may have been one unusual request, so it keeps this share of the sequences where that can work.
_KEPT_SEQS_SHARE = 0.25


def _blamed_change(attempt: Attempt, accepted: Knobs, may_guess: bool) -> str | None:
    """The knob that safeserve changed and vLLM then died of: the one that its error names, or else a risky one."""
    found = attempt.diagnosis
    changed, mentions = accepted.differences(attempt.knobs), []
    if attempt.came_up or attempt.served_length:
        return None
    if "segments_failed" in found.figures and attempt.knobs.expandable_segments:
        return "expandable_segments" if "expandable_segments" in changed else None
    if found.stage is not Stage.NOT_MEMORY or (found.part == "batch" and "least_batched_tokens" in found.figures):
        return None  # For a batch limit that is too low, a cure knows how far to raise it.
    for knob in changed:
        names = [*(flag.replace("-", "[-_]") for flag in FLAGS[knob]), ROWS[knob].mention or knob]
        if named := re.search("|".join(names), found.cause, re.IGNORECASE):
            mentions.append((named.start(), knob))
    if mentions:
        knob = min(mentions)[1]
        return AUTO_LENGTH if knob == "max_model_len" and attempt.knobs.max_model_len == AUTO else knob
    unrecognised = not found.fix and found.part != "signal"
    return next((knob for knob in ROWS if knob in changed and ROWS[knob].risky and unrecognised and may_guess), None)


def transient(problem: Problem) -> str | None:
    """Why the very same launch is worth one more try."""
    last, now = problem.last, problem.setup.card
    if sum(attempt.knobs == last.knobs for attempt in problem.history) > 1:
        return None
    if last.diagnosis.stage is Stage.PROFILING_RACE:
        return "the same settings again, now that memory is steady"
    if last.card and now and now.measured and last.diagnosis.stage in (Stage.FREE_MEMORY, Stage.WEIGHTS):
        enough = now.free_bytes - CONTEXT_BYTES >= last.diagnosis.figures.get("requested_bytes", 0)
        if enough and now.free_bytes > last.card.free_bytes + NEIGHBOUR_BYTES:
            return "the same settings again, since another process has released its memory"
    return None


def searched(problem: Problem) -> Candidate | None:
    stage = problem.last.diagnosis.stage
    repeats = sum(attempt.diagnosis.stage is stage for attempt in problem.history)
    if repeats >= _MOST_FAILURES_OF_A_STAGE or not is_about_gpu_bytes(problem.last):
        return None
    if stage is Stage.SERVING and repeats == 1:
        kept = int(_KEPT_SEQS_SHARE * problem.setup.limits(problem.last.knobs).seqs)
        policy = replace(problem.policy, min_seqs=max(kept, problem.policy.min_seqs))
        if found := Search(replace(problem, policy=policy)).best():
            return found
    # A start that worked was ended for the settings that this price finds.
    return Search(problem, setback_price(FURTHER_LAUNCH.amount) if stage is Stage.NONE else None).best()


def remedy(problem: Problem, knobs: Knobs, why: str = "") -> Remedy:
    changes = describe(problem.costs, problem.last.knobs, knobs)
    short = problem.last.diagnosis.stage in (*NEEDS_MORE_CACHE, Stage.NONE)
    aim = "fits what is asked of the KV cache to its size" if short else "makes room for the step that failed"
    return Remedy(knobs, why or aim, changes)


def _next(problem: Problem) -> Remedy | DeadEnd:
    found = problem.last.diagnosis
    for knobs, why in cured(problem):
        return remedy(problem, knobs, why)
    if candidate := searched(problem):
        return replace(remedy(problem, candidate.knobs), chance=candidate.chance)
    if found.stage is Stage.PROFILING_RACE:
        way_out = WayOut("start when the other processes on the GPU are steady, or pin --kv-cache-memory-bytes")
        return DeadEnd("another process keeps changing how much GPU memory is free", (way_out,))
    if is_about_gpu_bytes(problem.last) or found.stage is Stage.FREE_MEMORY:
        return dead_end(problem)
    return DeadEnd(found.cause, (WayOut(fix_in_words(problem)),) if found.fix else ())


def choose(
    setup: Setup, asked: Knobs, policy: Policy, history: Sequence[Attempt], earlier: Sequence[Attempt] = ()
) -> Remedy | DeadEnd:
    """`setup.card` is the card as it is now; `history` ends with the attempt that has just failed.

    `earlier` holds starts of other runs, which teach costs but limit nothing.
    """
    accepted: list[Attempt] = []
    withdrawn: set[str] = set()
    for attempt in history:
        if blamed := _blamed_change(attempt, accepted[-1].knobs if accepted else asked, may_guess=not withdrawn):
            withdrawn.add(blamed)
        else:
            accepted.append(attempt)
    costs = learn(setup, [*earlier, *accepted])
    problem = Problem(costs, asked, policy, accepted, frozenset(withdrawn))
    if not blamed:  # for the last attempt
        why = transient(problem)
        return Remedy(problem.last.knobs, why) if why else _next(problem)
    outcome = _next(problem) if accepted else Remedy(asked, "")
    if isinstance(outcome, DeadEnd):
        return outcome
    changes = describe(costs, history[-1].knobs, outcome.knobs)
    return Remedy(outcome.knobs, "vLLM did not accept a change, so it is withdrawn", changes, withdraws=True)
