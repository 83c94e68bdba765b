"""The next launch after a failure, or why there is none."""

import re
from collections.abc import Sequence
from dataclasses import replace

from safeserve.budget.estimate import CUDA_CONTEXT_BYTES
from safeserve.budget.policy import ALL_FLAGS, Policy
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import FailureDetail, LogFact, Stage
from safeserve.engine.command import Command
from safeserve.engine.vllm_settings import AUTO, FLAGS, VllmSettings, changed_words
from safeserve.errors import Suggestion
from safeserve.remedies.changes import cause, describe, reasoning, remedy
from safeserve.remedies.cures import cured, fix_in_words
from safeserve.remedies.dead_ends import dead_end
from safeserve.remedies.evidence import is_about_gpu_bytes
from safeserve.remedies.learn import learn
from safeserve.remedies.neighbours import NEIGHBOUR_BYTES
from safeserve.remedies.problem import AUTO_LENGTH, SAME, Problem
from safeserve.remedies.search import Search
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
    is_curable = found.part is FailureDetail.BATCH and "least_batched_tokens" in found.figures
    if found.stage is not Stage.NOT_MEMORY or is_curable:
        return None
    for setting in changed:
        names = [*(flag.replace("-", "[-_]") for flag in FLAGS[setting]), ROWS[setting].mention or setting]
        if named := re.search("|".join(names), found.cause, re.IGNORECASE):
            mentions.append((named.start(), setting))
    if mentions:
        setting = min(mentions)[1]
        return AUTO_LENGTH if setting == "max_model_len" and attempt.settings.max_model_len == AUTO else setting
    may_guess = may_guess and not found.fix and found.part is not FailureDetail.SIGNAL
    return next((name for name, row in ROWS.items() if name in changed and row.risky and may_guess), None)


def transient(problem: Problem) -> str | None:
    """Why the last launch gets one more try, whatever the estimates say."""
    last, now = problem.last, problem.setup.card
    if sum(attempt.settings == last.settings for attempt in problem.history) > 1:
        return None
    if last.diagnosis.stage is Stage.PROFILING_RACE:
        return f"{SAME}, now that memory is steady"
    if last.card and now and now.measured and last.diagnosis.stage in (Stage.FREE_MEMORY, Stage.WEIGHTS):
        enough = now.free_bytes - CUDA_CONTEXT_BYTES >= last.diagnosis.figures.get("requested_bytes", 0)
        if enough and now.free_bytes > last.card.free_bytes + NEIGHBOUR_BYTES:
            return f"{SAME}, since another process has released its memory"
    return None


def _restart_as_before(problem: Problem, *, has_remedy: bool = True) -> str | None:
    """Why a server that went down comes back unchanged. The limit on restarts bounds how often."""
    last, site = problem.last, problem.suspect
    if not (last.served_length and last.diagnosis.stage.is_memory):
        return None
    if ALL_FLAGS in problem.policy.locked:
        return f"{SAME}, since --safe-lock all holds them"
    if site.is_unbounded or (site.refused_by and not has_remedy):
        too_much = f"a request needed more for {site.what} than any permitted setting leaves"
        return f"{SAME}: {too_much}. A lower {site.refused_by} would refuse such requests"
    return None


def searched(problem: Problem) -> Remedy | None:
    """Where no likely cause can be moved far enough, the unlikely ones get their turn."""
    repeats = sum(attempt.diagnosis.stage is problem.last.diagnosis.stage for attempt in problem.history)
    if repeats >= _MOST_FAILURES_OF_A_STAGE or not is_about_gpu_bytes(problem.last):
        return None
    likely, possible = problem.calibrated.excesses, problem.calibrated.all_excesses
    for excesses in [likely] if likely == possible else [likely, possible]:
        search = Search(posed := problem.supposing(excesses=excesses))
        if best := search.best():
            return replace(remedy(posed, best.settings), reasoning=reasoning(posed, best, search.runners_up(best)))
    return None


def _last_resort(problem: Problem) -> Remedy | None:
    """The estimates may be wrong, so only a launch or a proof shows that nothing can work."""
    last = problem.last
    if last.predicted or last.diagnosis.stage is Stage.WEIGHTS or not is_about_gpu_bytes(last):
        return None
    why = f"{cause(problem)}; no settings are likely to fit, so these are the leanest that are permitted"
    settings = Search(problem).last_resort()
    return remedy(problem, settings, why) if settings else None


def _instead_of_restarting(problem: Problem) -> tuple[Suggestion, ...]:
    policy = problem.policy
    if ALL_FLAGS not in policy.locked:
        return (Suggestion(f"lower {problem.suspect.refused_by}, to refuse such requests"),)
    unlocked = _next(problem.with_policy(locked=policy.locked - {ALL_FLAGS}))
    if isinstance(unlocked, Remedy) and unlocked.changes:
        flags = changed_words(Command.parse([], problem.setup.release), problem.last.settings, unlocked.settings)
        changes = ", ".join(f"{change.flag} {change.old} -> {change.new}" for change in unlocked.changes)
        return (Suggestion(f"{changes}, which --safe-lock all leaves to you", tuple(flags)),)
    return unlocked.ways_out or (Suggestion("leave out --safe-lock all, so that a restart may change settings"),)


def _next(problem: Problem) -> Remedy | NoRemedy:
    last, found = problem.last, problem.last.diagnosis
    if why := transient(problem):
        return Remedy(last.settings, why)
    if why := _restart_as_before(problem):
        return Remedy(last.settings, why, ways_out=_instead_of_restarting(problem))
    if found.stage is Stage.NONE:  # It was ended for a second start, which need not compile.
        return remedy(problem, last.settings)
    for settings, why in cured(problem, first=True):
        return remedy(problem, settings, why)
    if cheapest := searched(problem):
        return cheapest
    for settings, why in cured(problem, first=False):
        return remedy(problem, settings, why)
    if why := _restart_as_before(problem, has_remedy=False):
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
    """`setup.card` is the GPU as it is now; `history` ends with the attempt that has just failed.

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
    return Remedy(outcome.settings, "vLLM did not accept a change, so it is withdrawn", changes)
