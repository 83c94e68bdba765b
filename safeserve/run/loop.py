"""The retry loop: launch, diagnose, remedy, and launch again. A launcher does the launching and the reporting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, Protocol

from tenacity import RetryCallState, RetryError, Retrying, retry_if_exception_type, stop_any

from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Diagnosis, Part, Stage
from safeserve.engine.knobs import Knobs
from safeserve.remedies.acceptance import needless_cuts, shortfall_in_log
from safeserve.remedies.choose import choose
from safeserve.remedies.types import Attempt, DeadEnd, Policy, Remedy

# A server that has run for this long earns its restarts back.
HEALTHY_SECONDS = 3600
# A start that works is ended for better settings only with a launch left for those, and one more in case they fail.
_SPARE_LAUNCHES = 2

# Given a start that has not failed, and whether its engine is ready: why it should be ended all the same.
Objection = Callable[[Attempt, bool], Diagnosis | None]


@dataclass
class Failed(Exception):
    """A launch has ended, and its processes are gone."""

    attempt: Attempt
    exit_code: int = 1
    stalled: bool = False
    served_seconds: float | None = None  # None if it never served


@dataclass
class GaveUp(Exception):
    failure: Failed
    history: Sequence[Attempt]
    outcome: Remedy | DeadEnd
    because: str = ""  # why a remedy that exists is not applied


class Launcher(Protocol):
    @property
    def setup(self) -> Setup:
        """With the card as it is now."""

    @property
    def pause_seconds(self) -> float:
        """Between a failure and the next launch."""

    def launch(self, knobs: Knobs, history: Sequence[Attempt], objection: Objection) -> Attempt:
        """Returns once a server has been proved. Raises Failed."""

    def retrying(self, history: Sequence[Attempt], remedy: Remedy) -> None:
        """Told of each remedy before it is applied."""


@dataclass
class Loop:
    """Holds the history of one run, across restarts too, so that nothing learnt is lost."""

    launcher: Launcher
    asked: Knobs
    policy: Policy
    knobs: Knobs  # for the next launch
    history: list[Attempt] = field(default_factory=list)
    ranks_must_agree: bool = False

    def __post_init__(self) -> None:
        self._launches_left = self._restarts = 0
        self._outcome: Remedy | DeadEnd = DeadEnd("")
        self._has_weighed_cuts = False

    def run(self, attempts: int, serve: Callable[[], NoReturn] | None = None, restarts: int = 0) -> Attempt:
        """Returns a start that works, or with `serve` goes on to serve it until that raises. Raises GaveUp."""

        def launch_and_serve() -> Attempt:
            self._launches_left -= 1
            self._has_weighed_cuts = False
            started = self.launcher.launch(self.knobs, self.history, self._objection)
            return serve() if serve else started

        def learn_from_failure(state: RetryCallState) -> None:
            failure = _failure_of(state)
            self.history.append(failure.attempt)
            if failure.served_seconds is not None:
                self._launches_left = attempts
                self._restarts = 1 if failure.served_seconds > HEALTHY_SECONDS else self._restarts + 1
            self._outcome = (
                DeadEnd("it stalled")
                if failure.stalled
                else choose(self.launcher.setup, self.asked, self.policy, self.history)
            )

        def apply_remedy(_: RetryCallState) -> None:
            assert isinstance(self._outcome, Remedy)
            self.knobs = self._outcome.knobs
            self.launcher.retrying(self.history, self._outcome)

        stops: dict[str, Callable[[RetryCallState | None], bool]] = {
            "": lambda _: isinstance(self._outcome, DeadEnd),
            "every node must use the same settings, so none is changed on this one alone": (
                lambda _: self.ranks_must_agree
            ),
            f"no restarts are left (--safe-restarts {restarts})": lambda _: self._restarts > restarts,
            f"no attempts are left (--safe-attempts {attempts})": lambda _: self._launches_left <= 0,
        }
        retrying = Retrying(
            retry=retry_if_exception_type(Failed),
            after=learn_from_failure,
            stop=stop_any(*stops.values()),  # type: ignore[arg-type]
            wait=lambda _: self.launcher.pause_seconds,
            before_sleep=apply_remedy,
        )
        self._launches_left = attempts
        try:
            return retrying(launch_and_serve)
        except RetryError as error:
            because, failure = next(why for why, stop in stops.items() if stop(None)), error.last_attempt.exception()
            assert isinstance(failure, Failed)
            raise GaveUp(failure, self.history, self._outcome, because) from None

    def _objection(self, start: Attempt, engine_is_ready: bool) -> Diagnosis | None:
        if self.ranks_must_agree:
            return None
        if short := shortfall_in_log(self.launcher.setup, self.policy, self.asked, start.knobs, start.diagnosis):
            return short
        measured = engine_is_ready and "max_concurrency" in start.diagnosis.figures
        if not measured or self._has_weighed_cuts or self._launches_left < _SPARE_LAUNCHES:
            return None
        self._has_weighed_cuts = True
        history = [*self.history, start]
        if not needless_cuts(self.launcher.setup, self.asked, self.policy, history):
            return None
        return replace(start.diagnosis, stage=Stage.NONE, part=Part.REJECTED)


def _failure_of(state: RetryCallState) -> Failed:
    failure = state.outcome.exception() if state.outcome else None
    assert isinstance(failure, Failed)
    return failure
