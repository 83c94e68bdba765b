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
from safeserve.remedies.measured import measured_budget
from safeserve.remedies.problem import Problem
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.search import Search
from safeserve.remedies.types import Attempt, DeadEnd, Policy, Remedy


@dataclass(frozen=True)
class Forecast:
    failure: Attempt | None = None  # what is certain to happen to the command as given
    outcome: Remedy | DeadEnd | None = None


def forecast(setup: Setup, asked: Knobs, policy: Policy, earlier: Sequence[Attempt] = ()) -> Forecast:
    """`earlier` holds measured starts of this model on this card and release.

    One of them may have been disturbed, so they prove nothing. They only shape a remedy.
    """
    proved = certain_failure(setup, asked, policy)
    failure = Attempt(asked, proved or Diagnosis(Stage.NONE), setup.card, predicted=True)
    if not proved:
        return Forecast(None, _auto_if_doubtful(Problem(learn(setup, earlier), asked, policy, [failure]), earlier))
    outcome = choose(setup, asked, policy, [failure], earlier)
    if isinstance(outcome, Remedy):
        return Forecast(failure, outcome)
    # The estimates see no remedy, but only a hard bound may refuse.
    problem = Problem.of(setup, asked, policy, [failure])
    leanest = Search(problem).leanest()
    if certain_failure(setup, leanest, policy, problem.least_length):
        return Forecast(failure, outcome)
    return Forecast()


def _auto_if_doubtful(problem: Problem, earlier: Sequence[Attempt]) -> Remedy | None:
    """`auto` serves the model's whole context whenever that fits, so it cannot make a working command worse."""
    setup, asked = problem.setup, problem.asked
    budget, length = estimate(setup, asked), setup.default_length
    if not (budget and length and problem.may_use_auto) or asked.max_model_len or unmodelled(setup, asked):
        return None
    budgets = [budget, *([measured_budget(problem.costs, asked, earlier)] if earlier else [])]
    if layout(setup, asked).request_bytes(length) <= min(one.kv_cache_bytes_low for one in budgets):
        return None
    knobs = replace(asked, max_model_len=AUTO)
    return Remedy(knobs, f"the full context of {length:,} tokens may not fit", describe(problem.costs, asked, knobs))
