"""What `plan` concludes from the budget."""

from dataclasses import dataclass, replace
from typing import Literal

from safeserve.budget.cache import layout
from safeserve.budget.estimate import Budget, estimate, unmodelled
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import SHORTAGES, Diagnosis, Stage
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.remedies.choose import choose
from safeserve.remedies.dead_ends import more_room
from safeserve.remedies.first_launch import forecast
from safeserve.remedies.problem import Problem
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.types import Attempt, DeadEnd, Policy, Remedy, WayOut
from safeserve.units import size

Verdict = Literal["fits", "fits_with_changes", "uncertain", "does_not_fit"]
_EVEN_CHANCE = 0.5


@dataclass(frozen=True)
class Plan:
    verdict: Verdict
    reason: str
    budget: Budget | None = None
    length: int | None = None
    max_concurrency: float | None = None
    longest: int | None = None
    shortfall_bytes: int | None = None
    short_of: Literal["weights", "cache"] | None = None
    remedy: Remedy | None = None
    ways_out: tuple[WayOut, ...] = ()


def make_plan(setup: Setup, asked: Knobs, policy: Policy) -> Plan:
    budget, limit = estimate(setup, asked), setup.length_limit
    length = setup.limits(asked).length
    if not (budget and setup.card and length):
        return Plan("uncertain", "too little is known of the GPU or the model to estimate", budget)
    blocks, requests = layout(setup, asked), policy.concurrency or 1
    longest = blocks.longest(budget.kv_cache_bytes, limit or length, requests)
    if asked.max_model_len == AUTO:
        length = max(min(longest, length), min(policy.min_len, length))
    need = requests * blocks.request_bytes(length)
    weights_short = budget.weights_bytes - setup.card.free_bytes
    shortfall = weights_short if weights_short > 0 else need - budget.kv_cache_bytes
    verdict, reason, outcome = _judge(setup, asked, policy, budget, need)
    ways_out = outcome.ways_out if isinstance(outcome, DeadEnd) else ()
    if shortfall > 0 and not ways_out:
        attempt = Attempt(asked, Diagnosis(Stage.KV_TOO_SMALL), setup.card, predicted=True)
        whole = replace(policy, locked=policy.locked | {"max-model-len"})
        ways_out = tuple(more_room(Problem.of(setup, asked, whole, [attempt])))
    return Plan(
        verdict=verdict,
        reason=reason,
        budget=budget,
        length=length,
        max_concurrency=round(blocks.concurrency(budget.kv_cache_bytes, length), 3),
        longest=longest,
        shortfall_bytes=shortfall if shortfall > 0 else None,
        short_of=None if shortfall <= 0 else "weights" if weights_short > 0 else "cache",
        remedy=outcome if isinstance(outcome, Remedy) else None,
        ways_out=ways_out,
    )


def _judge(
    setup: Setup, asked: Knobs, policy: Policy, budget: Budget, need: int
) -> tuple[Verdict, str, Remedy | DeadEnd | None]:
    expected = forecast(setup, asked, policy)
    outcome, failure = expected.outcome, certain_failure(setup, asked, policy)
    if isinstance(outcome, DeadEnd):
        return "does_not_fit", outcome.reason, outcome
    if guesses := unmodelled(setup, asked):
        return "uncertain", f"the estimate does not model {', '.join(guesses)}", outcome
    sizes = f"the context needs {size(need)} of cache, and about {size(max(0, budget.kv_cache_bytes))} is left for it"
    if not failure and need <= budget.kv_cache_bytes_low:
        return "fits", sizes, None
    if not failure and need <= budget.kv_cache_bytes_high:
        return "uncertain", f"{sizes}, which is closer than starts of one command agree", outcome
    if not expected.failure:
        attempt = Attempt(asked, failure or Diagnosis(Stage.KV_TOO_SMALL), setup.card, predicted=True)
        outcome = choose(setup, asked, policy, [attempt])
    if isinstance(outcome, DeadEnd):
        return "does_not_fit", outcome.reason, outcome
    assert outcome
    if failure and failure.stage not in SHORTAGES:
        sizes = "as given, the command asks for more memory than is free"
    # A remedy that needs less overhead than the estimate expects is a hope, not a fit.
    return "fits_with_changes" if outcome.chance >= _EVEN_CHANCE else "uncertain", sizes, outcome
