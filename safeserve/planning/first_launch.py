"""The first launch: the user's own settings, unless they are certain to fail."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from safeserve.budget.estimate import unmodelled
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.vllm_settings import AUTO, VllmSettings
from safeserve.planning.judge import judge
from safeserve.remedies.changes import describe
from safeserve.remedies.choose import choose
from safeserve.remedies.learn import learn
from safeserve.remedies.problem import Problem
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.search import Search
from safeserve.remedies.types import Attempt, NoRemedy, Remedy


@dataclass(frozen=True)
class Forecast:
    failure: Attempt | None = None  # what is certain to happen to the command as given
    outcome: Remedy | NoRemedy | None = None


def forecast(setup: Setup, permitted: VllmSettings, policy: Policy, earlier: Sequence[Attempt] = ()) -> Forecast:
    """`earlier` holds measured starts of this model on this GPU and release.

    One of them may have been disturbed, so they prove nothing. They only shape a remedy.
    """
    if not (proved := certain_failure(setup, permitted, policy)):
        return Forecast(None, auto_if_doubtful(setup, permitted, policy, earlier))
    failure = Attempt.foreseen(setup, permitted, proved)
    outcome = choose(setup, permitted, policy, [failure], earlier)
    if isinstance(outcome, Remedy):
        return Forecast(failure, outcome)
    # The estimates see no remedy, but only a hard bound may refuse.
    problem = Problem.of(setup, permitted, policy, [failure])
    leanest = Search(problem).leanest()
    if certain_failure(setup, leanest, policy, problem.least_length):
        return Forecast(failure, outcome)
    return Forecast()


def auto_if_doubtful(
    setup: Setup, permitted: VllmSettings, policy: Policy, earlier: Sequence[Attempt]
) -> Remedy | None:
    """`auto` serves the model's whole context whenever that fits, so it cannot make a working command worse."""
    length, untried = setup.default_length, Attempt.foreseen(setup, permitted, Diagnosis(Stage.NONE))
    if permitted.max_model_len or not (length and setup.card and setup.model) or unmodelled(setup, permitted):
        return None
    problem = Problem(learn(setup, earlier), permitted, policy, [untried])
    judgements = (judge(setup, permitted, policy, starts) for starts in ([(), earlier] if earlier else [()]))
    if not problem.may_use_auto or all(one.surely_longest >= length for one in judgements):
        return None
    settings = replace(permitted, max_model_len=AUTO)
    return Remedy(
        settings,
        f"the full context of {length:,} tokens may not fit",
        describe(problem.calibrated, permitted, settings),
    )
