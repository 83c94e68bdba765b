"""The first launch: the user's own settings, unless they are certain to fail."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from safeserve.budget.cache import layout
from safeserve.budget.estimate import estimate, unmodelled
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.remedies.changes import describe
from safeserve.remedies.choose import choose
from safeserve.remedies.learn import learn
from safeserve.remedies.measured import measured_failure
from safeserve.remedies.problem import Problem
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.search import Search
from safeserve.remedies.types import Attempt, DeadEnd, Policy, Remedy


@dataclass(frozen=True)
class Forecast:
    failure: Attempt | None = None  # what is certain to happen to the command as given
    outcome: Remedy | DeadEnd | None = None


def forecast(setup: Setup, asked: Knobs, policy: Policy, earlier: Sequence[Attempt] = ()) -> Forecast:
    """`earlier` holds measured starts of this model on this card and release."""
    costs, proved = learn(setup, earlier), certain_failure(setup, asked, policy)
    diagnosis = proved or (measured_failure(costs, asked, policy) if earlier and not unmodelled(setup, asked) else None)
    failure = Attempt(asked, diagnosis or Diagnosis(Stage.NONE), setup.card, predicted=True)
    if not diagnosis:
        return Forecast(None, _auto_if_doubtful(Problem(costs, asked, policy, [failure])))
    outcome = choose(setup, asked, policy, [failure], earlier)
    if isinstance(outcome, Remedy):
        return Forecast(failure, outcome)
    # The estimates see no remedy, but only a hard bound may refuse.
    problem = Problem.of(setup, asked, policy, [failure])
    leanest = Search(problem).leanest()
    if proved and certain_failure(setup, leanest, policy, problem.least_length):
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
