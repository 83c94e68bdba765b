"""The next launch after a failure, or why there is none."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from safeserve.budget.estimate import CONTEXT_BYTES
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import SHORTAGES, Stage
from safeserve.engine.knobs import AUTO, FLAGS, Knobs
from safeserve.remedies.card_evidence import NEIGHBOUR_BYTES
from safeserve.remedies.changes import ROWS, describe
from safeserve.remedies.cures import cured
from safeserve.remedies.dead_ends import dead_end
from safeserve.remedies.knob_table import KNOBS
from safeserve.remedies.learn import failed_step, learn
from safeserve.remedies.problem import AUTO_LENGTH, Problem
from safeserve.remedies.search import Candidate, Search
from safeserve.remedies.types import Attempt, DeadEnd, Policy, Remedy, WayOut

# By then the figures do not explain the failure, and further launches would only creep.
MOST_FAILURES_OF_A_STAGE = 8
# One OOM while serving may have been one unusual request, so it keeps this share of the sequences where that can work.
KEPT_SEQS_SHARE = 0.25
# Advice that is less likely to work than this is not given.
_LEAST_CHANCE_OF_ADVICE = 0.4


def _blamed_change(attempt: Attempt, accepted: Knobs, may_guess: bool) -> str | None:
    """The knob that safeserve changed and vLLM then died of: the one that its error names, or else a risky one."""
    found = attempt.diagnosis
    if found.stage is not Stage.NOT_MEMORY or attempt.came_up or attempt.served_length:
        return None
    changed, mentions = accepted.differences(attempt.knobs), []
    for knob in changed:
        names = [*(flag.replace("-", "[-_]") for flag in FLAGS[knob]), ROWS[knob].mention or knob]
        if named := re.search("|".join(names), found.cause, re.IGNORECASE):
            mentions.append((named.start(), knob))
    if mentions:
        knob = min(mentions)[1]
        return AUTO_LENGTH if knob == "max_model_len" and attempt.knobs.max_model_len == AUTO else knob
    unrecognised = not found.fix and found.part != "signal"
    return next((knob for knob in ROWS if knob in changed and ROWS[knob].risky and unrecognised and may_guess), None)


def _transient(problem: Problem) -> str | None:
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


def _is_about_gpu_bytes(attempt: Attempt) -> bool:
    found = attempt.diagnosis
    if found.stage is Stage.FREE_MEMORY:
        return found.part != "context"  # No flag makes the CUDA context smaller.
    return bool(failed_step(attempt)) or found.stage in (*SHORTAGES, Stage.STATE_BLOCKS, Stage.NONE)


def _search(problem: Problem) -> Candidate | None:
    stage = problem.last.diagnosis.stage
    repeats = sum(attempt.diagnosis.stage is stage for attempt in problem.history)
    if repeats >= MOST_FAILURES_OF_A_STAGE or not _is_about_gpu_bytes(problem.last):
        return None
    if stage is Stage.SERVING and repeats == 1:
        kept = int(KEPT_SEQS_SHARE * problem.setup.limits(problem.last.knobs).seqs)
        policy = replace(problem.policy, min_seqs=max(kept, problem.policy.min_seqs))
        if found := Search(replace(problem, policy=policy)).best():
            return found
    return Search(problem).best()


def _remedy(problem: Problem, knobs: Knobs, why: str) -> Remedy:
    return Remedy(knobs, why, describe(problem.costs, problem.last.knobs, knobs))


def _why(problem: Problem, knobs: Knobs) -> str:
    short = problem.last.diagnosis.stage in (*SHORTAGES, Stage.STATE_BLOCKS, Stage.NONE)
    return "makes the KV cache and the limits agree" if short else "makes room for the step that failed"


def _next(problem: Problem) -> Remedy | DeadEnd:
    found = problem.last.diagnosis
    for knobs, why in cured(problem):
        return _remedy(problem, knobs, why)
    if candidate := _search(problem):
        return _remedy(problem, candidate.knobs, _why(problem, candidate.knobs))
    if found.stage is Stage.PROFILING_RACE:
        way_out = WayOut("start when the other processes on the GPU are steady, or pin --kv-cache-memory-bytes")
        return DeadEnd("another process keeps changing how much GPU memory is free", (way_out,))
    if _is_about_gpu_bytes(problem.last) or found.stage is Stage.FREE_MEMORY:
        return dead_end(problem)
    return DeadEnd(found.cause, (WayOut(found.fix),) if found.fix else ())


def choose(setup: Setup, asked: Knobs, policy: Policy, history: Sequence[Attempt]) -> Remedy | DeadEnd:
    """`setup.card` is the card as it is now; `history` ends with the attempt that has just failed."""
    accepted: list[Attempt] = []
    withdrawn: set[str] = set()
    for attempt in history:
        if blamed := _blamed_change(attempt, accepted[-1].knobs if accepted else asked, may_guess=not withdrawn):
            withdrawn.add(blamed)
        else:
            accepted.append(attempt)
    costs = learn(setup, accepted)
    problem = Problem(costs, asked, policy, accepted, frozenset(withdrawn))
    if not blamed:
        why = _transient(problem)
        return Remedy(problem.last.knobs, why) if why else _next(problem)
    outcome = _next(problem) if accepted else Remedy(asked, "")
    if isinstance(outcome, DeadEnd):
        return outcome
    changes = describe(costs, history[-1].knobs, outcome.knobs)
    return Remedy(outcome.knobs, "vLLM did not accept a change, so it is withdrawn", changes, withdraws=True)


def alternatives(problem: Problem) -> Iterator[Remedy]:
    """Independent remedies for one failure: the loop's own first, then each the best without the one before."""
    yield from (_remedy(problem, knobs, why) for knobs, why in cured(problem))
    order, least_chance = [knob.name for knob in KNOBS], 0.0
    while (candidate := _search(problem)) and candidate.chance >= least_chance:
        yield _remedy(problem, candidate.knobs, _why(problem, candidate.knobs))
        # The context is refitted along with most remedies, so it is ruled out only when it was the whole remedy.
        changed = sorted(problem.last.knobs.differences(candidate.knobs), key=order.index)
        main = [knob for knob in changed if knob != "max_model_len"] or changed
        if problem.withdrawn.issuperset(main):
            return
        problem, least_chance = replace(problem, withdrawn=problem.withdrawn.union(main)), _LEAST_CHANCE_OF_ADVICE
