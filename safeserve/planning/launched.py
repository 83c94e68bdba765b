"""The verdict once vLLM has been started for it: on this machine's GPU, or on an emulated one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from safeserve.budget.estimate import estimate, unmodelled
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, OVERRUNS
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.planning.judge import EMULATOR_ERROR_BYTES, Answer, judge
from safeserve.planning.verdict import Plan, with_figures, with_sure_context
from safeserve.remedies.changes import describe
from safeserve.remedies.learn import learn
from safeserve.remedies.prediction import predict
from safeserve.remedies.types import Attempt, NoRemedy, Remedy
from safeserve.units import size

_WITHIN_THE_ERROR = f"which is within the emulator's error of {size(EMULATOR_ERROR_BYTES)}"


@dataclass(frozen=True)
class Launched:
    attempts: Sequence[Attempt]
    outcome: Remedy | NoRemedy  # the settings that started or are next to try, or why there are none
    # Only of a rehearsal whose last launch held:
    least_free_bytes: int = 0  # on the fullest GPU, at any moment
    left_out_media: bool = False  # The model's media processor is missing, so only its language model ran.
    not_exercised: Sequence[str] = ()  # the parts of the load that did not reach the engine, each with the reason


def as_measured(setup: Setup, typed: VllmSettings, policy: Policy, launched: Launched) -> Plan:
    """The verdict is what became of the launches, and the budget is that of the last one."""
    starts, end = launched.attempts, launched.outcome
    last, first = starts[-1], f"as given, vLLM {starts[0].diagnosis.summary()}"
    plan = with_figures(Plan("uncertain", first, typed), setup, last.settings, policy, starts)
    if isinstance(end, NoRemedy):
        return plan.refused(f"{first}; {end.reason}")
    shown = judge(setup, end.settings, policy, starts)
    changes = describe(learn(setup, starts), typed, end.settings)
    plan = replace(plan, settings=end.settings, changes=changes, served_length=shown.length or None)
    if not last.came_up or last.diagnosis.stage.is_memory:
        return replace(plan, reason=f"{first}; the attempts ran out before these changes could be tried")
    worked = "started and held the load" if last.held_load else "started"
    return replace(
        plan,
        verdict="fits" if len(starts) == 1 else "fits_with_changes",
        reason=f"vLLM {worked}" if len(starts) == 1 else f"{first}; with these changes it {worked}",
        max_concurrency=last.diagnosis.figures.get("max_concurrency", plan.max_concurrency),
        shortfall_bytes=None,
        short_of=None,
    )


def close_call(setup: Setup, settings: VllmSettings, policy: Policy, launched: Launched) -> str | None:
    """Why settings that held on the emulated GPU may not on the real one."""
    starts = launched.attempts
    if launched.left_out_media:  # The estimate stands in for what did not run.
        whole, text = (
            estimate(setup, replace(settings, text_only=only, kv_cache_bytes=None)) for only in (False, True)
        )
        found = judge(setup, settings, policy, starts)
        assert whole and text and found.budget
        room = (
            launched.least_free_bytes if settings.kv_cache_bytes else found.budget.kv_cache_bytes_low - found.need_bytes
        )
        if unmodelled(setup, settings) or room < text.kv_cache_bytes - whole.kv_cache_bytes_low:
            return "only the language model ran, and the vision encoder may not fit beside it"
    if launched.least_free_bytes < EMULATOR_ERROR_BYTES:
        return f"only {size(launched.least_free_bytes)} of the GPU stayed free, {_WITHIN_THE_ERROR}"
    found = judge(setup, settings, policy, starts)
    return found.reason if found.budget and found.answer is not Answer.YES else None


def failed_narrowly(setup: Setup, policy: Policy, launched: Launched) -> bool:
    """Whether the command as given may work on the real GPU, although it failed on the emulated one."""
    first, last = launched.attempts[0], launched.attempts[-1]
    if first.diagnosis.stage in NEEDS_MORE_CACHE:
        found = judge(setup, first.settings, policy, [first])
        return found.answer is Answer.MAYBE and found.failure is not None and found.failure.stage in NEEDS_MORE_CACHE
    if first.diagnosis.stage not in OVERRUNS or first.diagnosis.refused_bytes > EMULATOR_ERROR_BYTES:
        return False
    if not last.held_load:  # An OOM shows only the least that was missing.
        return True
    calibrated = learn(setup, launched.attempts)
    freed = predict(calibrated, first.settings).cache_bytes - predict(calibrated, last.settings).cache_bytes
    is_headroom_alone = {"utilization", "kv_cache_bytes"}.issuperset(first.settings.differences(last.settings))
    return is_headroom_alone and freed - launched.least_free_bytes < EMULATOR_ERROR_BYTES


def as_rehearsed(setup: Setup, typed: VllmSettings, policy: Policy, launched: Launched) -> Plan:
    starts, end = launched.attempts, launched.outcome
    if isinstance(end, Remedy) and len(starts) > 1:
        settings = with_sure_context(
            end.settings, starts[0].settings, policy, judge(setup, end.settings, policy, starts)
        )
        launched = replace(launched, outcome=replace(end, settings=settings))
    plan = replace(as_measured(setup, typed, policy, launched), rehearsed=True)
    if plan.verdict in ("fits", "fits_with_changes") and (doubt := close_call(setup, plan.settings, policy, launched)):
        return replace(plan, verdict="uncertain", reason=f"{plan.reason}, but {doubt}")
    if plan.verdict != "fits" and failed_narrowly(setup, policy, launched):
        reason = f"{plan.reason}. As given, it may have lacked less memory than the emulator's error"
        return replace(plan, verdict="uncertain", reason=reason)
    return plan
