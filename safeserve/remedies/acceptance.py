"""Whether a start that vLLM is content with should be kept."""

from collections.abc import Sequence
from dataclasses import replace

from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.remedies.moves import Moves
from safeserve.remedies.types import Attempt, Policy

# A launch takes minutes, but the context that it settles on is saved for every later start.
_WORTH_A_LAUNCH = 1.5
# One for the longer context, and one to fall back if that fails.
_SPARE_ATTEMPTS = 2
# A context that was fitted fills the cache to the last block, and the next start's cache may be a little smaller.
_CONTEXT_SLACK = 0.03


def with_slack(length: float) -> int:
    return int(length * (1 - _CONTEXT_SLACK)) // 64 * 64


def shortfall_in_log(policy: Policy, asked: Knobs, knobs: Knobs, seen: Diagnosis) -> Diagnosis | None:
    """A start that vLLM is content with, but whose context or concurrency is not what was required."""
    figures = seen.figures
    # An extensible cache's first fit is a ceiling, which is enough to tell that it is too short.
    length = figures.get("final_len") or figures.get("fitted_len")
    if not length:
        return None
    typed = asked.max_model_len if asked.max_model_len not in (None, AUTO) else None
    floor = min(policy.min_len, typed or figures.get("model_max_len", policy.min_len))
    # The user's own `auto` has no floor unless they set one: plain vLLM would serve whatever fits.
    guarded = knobs.max_model_len == AUTO and (asked.max_model_len != AUTO or policy.min_len != Policy.min_len)
    if guarded and length < floor:
        cause = f"a context of {length:,.0f}, below the {floor:,.0f} of --safe-min-len"
    elif guarded and typed and figures.get("final_len", 0) > typed:
        cause = f"a context of {length:,.0f}, above the {typed:,} that was asked for"
    elif policy.concurrency and figures.get("max_concurrency", policy.concurrency) < policy.concurrency:
        cause = f"{figures['max_concurrency']:.2f} full requests, below the {policy.concurrency} of --safe-concurrency"
    else:
        return None
    stated = {**figures, "estimated_max_model_len": length} if "max_concurrency" not in figures else figures
    return replace(seen, stage=Stage.KV_TOO_SMALL, figures=stated, part="policy", cause=cause)


def _longer_context(moves: Moves, length: int, concurrency: float) -> int | None:
    # After these a short context was itself the cure, or has been reconsidered already.
    settled = any(attempt.diagnosis.stage in (Stage.UNKNOWN_OOM, Stage.NONE) for attempt in moves.history[:-1])
    if settled or moves.setup.options.chunked_prefill is False or not (moves.wanted_length and moves.may_shorten):
        return None
    # A request's need grows no faster than its length, whatever the attention, so this much is certain to fit.
    held = with_slack(length * concurrency / moves.requests)
    longest = min(held, moves.wanted_length)
    as_typed = moves.length_is_typed and length < longest == moves.wanted_length
    worthwhile = as_typed or longest >= _WORTH_A_LAUNCH * length
    return longest if worthwhile and moves.is_new(replace(moves.last.knobs, max_model_len=longest)) else None


def surplus_in_log(
    setup: Setup, asked: Knobs, policy: Policy, history: Sequence[Attempt], attempts_left: int
) -> Diagnosis | None:
    """A start whose context a remedy cut on a guess, and by much more than it had to.

    `history` ends with that start, once its engine is ready.
    """
    length, seen = history[-1].knobs.max_model_len, history[-1].diagnosis
    concurrency = seen.figures.get("max_concurrency")
    if not (length and concurrency) or length == AUTO or len(history) < 2 or attempts_left < _SPARE_ATTEMPTS:
        return None
    if not (longest := _longer_context(Moves(setup, asked, policy, history), length, concurrency)):
        return None
    cause = f"a context of {length:,}, with room for {longest:,}"
    return Diagnosis(Stage.NONE, {**seen.figures, "room_for_len": longest}, part="policy", cause=cause)
