"""What the budget settles before any launch. Only a certain failure changes or refuses the user's command."""

from dataclasses import dataclass, replace

from safeserve.budget.cache import layout
from safeserve.budget.estimate import estimate, least_weight_bytes, most_cache_bytes, unmodelled
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.remedies.changes import describe
from safeserve.remedies.choose import choose
from safeserve.remedies.learn import learn
from safeserve.remedies.problem import Problem
from safeserve.remedies.search import Search
from safeserve.remedies.types import Attempt, DeadEnd, Policy, Remedy


@dataclass(frozen=True)
class Forecast:
    failure: Attempt | None = None  # what is certain to happen to the command as given
    outcome: Remedy | DeadEnd | None = None


def certain_failure(setup: Setup, knobs: Knobs, policy: Policy, length: int | None = None) -> Diagnosis | None:
    """How these settings fail even with the least possible overhead."""
    card, limits = setup.card, setup.limits(knobs)
    if not card:
        return None
    weights, requested = least_weight_bytes(setup, knobs), limits.utilization * card.total_bytes
    if weights > card.free_bytes:
        return Diagnosis(Stage.WEIGHTS, {"tried_bytes": weights, "free_bytes": card.free_bytes})
    if setup.checks_free_memory(knobs) and requested > card.free_bytes:
        return Diagnosis(Stage.FREE_MEMORY)
    if not weights or unmodelled(setup, knobs):
        return None
    cache = most_cache_bytes(setup, knobs, card)
    if knobs.kv_cache_bytes and weights + cache > card.free_bytes:
        return Diagnosis(Stage.KV_ALLOC, {"tried_bytes": cache, "free_bytes": card.free_bytes - weights})
    length = length or (1 if knobs.max_model_len == AUTO else limits.length)
    if cache <= 0:
        return Diagnosis(Stage.KV_NONE)
    if length and layout(setup, knobs).request_bytes(length) * (policy.concurrency or 1) > cache:
        return Diagnosis(Stage.KV_TOO_SMALL)
    return None


def forecast(setup: Setup, asked: Knobs, policy: Policy) -> Forecast:
    diagnosis = certain_failure(setup, asked, policy)
    failure = Attempt(asked, diagnosis or Diagnosis(Stage.NONE), setup.card, predicted=True)
    if not diagnosis:
        return Forecast(None, _auto_if_doubtful(Problem(learn(setup, []), asked, policy, [failure])))
    outcome = choose(setup, asked, policy, [failure])
    if isinstance(outcome, Remedy):
        return Forecast(failure, outcome)
    # The estimates see no remedy, but only a hard bound may refuse.
    problem = Problem.of(setup, asked, policy, [failure])
    leanest = Search(problem).leanest()
    if certain_failure(setup, leanest, policy, problem.least_length):
        return Forecast(failure, outcome)
    return Forecast()


def _auto_if_doubtful(problem: Problem) -> Remedy | None:
    """`auto` serves the model's whole context whenever that fits, so it cannot make a working command worse."""
    setup, asked = problem.setup, problem.asked
    budget, length = estimate(setup, asked), setup.default_length
    if not (budget and length and problem.may_use_auto) or asked.max_model_len or unmodelled(setup, asked):
        return None
    if layout(setup, asked).request_bytes(length) <= budget.kv_cache_bytes_low:
        return None
    knobs = replace(asked, max_model_len=AUTO)
    return Remedy(knobs, f"the full context of {length:,} tokens may not fit", describe(problem.costs, asked, knobs))
