"""When a launch is worth repeating with the very same settings."""

from safeserve.budget.estimate import CUDA_CONTEXT_BYTES
from safeserve.budget.policy import ALL_FLAGS
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, Stage
from safeserve.remedies.compiling import compile_key, has_compiled
from safeserve.remedies.neighbours import NEIGHBOUR_BYTES
from safeserve.remedies.problem import Problem
from safeserve.remedies.types import Attempt

_SAME = "the same settings again"


def what_has_changed(problem: Problem, attempt: Attempt) -> str | None:
    """Why its settings would now get another cache. The search weighs them once more, like any others."""
    then, now = attempt.card, problem.setup.card
    if attempt.predicted or attempt.settings.kv_cache_bytes:
        return None
    is_warm_now = has_compiled(attempt) and compile_key(problem.setup, attempt.settings) in problem.calibrated.warm
    if (
        is_warm_now
        and problem.setup.compile_takes_from_cache
        and attempt.diagnosis.stage in (*NEEDS_MORE_CACHE, Stage.NONE)
    ):
        return f"{_SAME}: compiling took memory from the KV cache, and a second start need not compile"
    if then and now and now.measured and abs(now.free_bytes - then.free_bytes) > NEIGHBOUR_BYTES:
        did = "released" if now.free_bytes > then.free_bytes else "taken"
        return f"{_SAME}: another process has {did} memory since, and vLLM sizes its cache to what is free"
    return None


def transient(problem: Problem) -> str | None:
    """Why the last launch gets one more try, whatever the estimates say."""
    last, now = problem.last, problem.setup.card
    if sum(attempt.settings == last.settings for attempt in problem.history) > 1:
        return None
    if last.diagnosis.stage is Stage.PROFILING_RACE:
        return f"{_SAME}, now that memory is steady"
    if last.card and now and now.measured and last.diagnosis.stage in (Stage.FREE_MEMORY, Stage.WEIGHTS):
        enough = now.free_bytes - CUDA_CONTEXT_BYTES >= last.diagnosis.figures.get("requested_bytes", 0)
        if enough and now.free_bytes > last.card.free_bytes + NEIGHBOUR_BYTES:
            return f"{_SAME}, since another process has released its memory"
    return None


def restart_as_before(problem: Problem, *, has_remedy: bool = True) -> str | None:
    """Why a server that went down comes back unchanged. The limit on restarts bounds how often."""
    last, site = problem.last, problem.suspect
    if not (last.served_length and last.diagnosis.stage.is_memory):
        return None
    if ALL_FLAGS in problem.policy.locked:
        return f"{_SAME}, since --safe-lock all holds them"
    if site.is_unbounded or (site.refused_by and not has_remedy):
        too_much = f"a request needed more for {site.what} than any permitted setting leaves"
        return f"{_SAME}: {too_much}. A lower {site.refused_by} would refuse such requests"
    return None
