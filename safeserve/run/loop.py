"""The retry loop: launch, diagnose, remedy, and launch again. A launcher does the launching and the reporting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, Protocol

from tenacity import retry, retry_if_exception_type

from safeserve.budget.policy import Policy
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Diagnosis, FailureDetail, Stage
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.errors import Intended
from safeserve.planning.acceptance import second_start_gains, shortfall_in_log
from safeserve.remedies.choose import choose
from safeserve.remedies.types import Attempt, NoRemedy, Remedy

# A server that has run for this long earns its restarts back.
HEALTHY_SECONDS = 3600
# A start that works is ended for a second start only with a launch left for that, and one more in case it fails.
_SPARE_LAUNCHES = 2

# Given a start that has not failed, and whether its engine is ready: why it should be ended all the same.
RejectionCheck = Callable[[Attempt, bool], Diagnosis | None]


@dataclass
class Failed(Intended):
    """A launch has ended, and its processes are gone."""

    attempt: Attempt
    exit_code: int = 1
    served_seconds: float | None = None  # None if it never served


@dataclass
class GaveUp(Intended):
    failure: Failed
    history: Sequence[Attempt]
    outcome: Remedy | NoRemedy
    because: str = ""  # why a remedy that exists is not applied


class Launcher(Protocol):
    @property
    def setup(self) -> Setup:
        """With the GPU as it is now."""

    @property
    def pause_seconds(self) -> float:
        """Between a failure and the next launch."""

    def launch(self, settings: VllmSettings, history: Sequence[Attempt], rejection_check: RejectionCheck) -> Attempt:
        """Returns once a server has been proved. Raises Failed."""

    def retrying(self, history: Sequence[Attempt], remedy: Remedy) -> None:
        """Told of each remedy before it is applied."""

    def without_a_choice(self, failure: Failed, error: Exception) -> Remedy:
        """After a fault in choosing, a server that was up comes back as it was. Otherwise it raises."""


@dataclass
class Loop:
    """Holds the history of one run, across restarts too, so that nothing learnt is lost."""

    launcher: Launcher
    permitted: VllmSettings
    policy: Policy
    settings: VllmSettings  # for the next launch
    history: list[Attempt] = field(default_factory=list)
    ranks_must_agree: bool = False

    def __post_init__(self) -> None:
        self._launches_left = self._restarts = 0
        self._has_weighed_a_restart = False

    def run(self, attempts: int, serve: Callable[[], NoReturn] | None = None, restarts: int = 0) -> Attempt:
        """Returns a start that works, or with `serve` goes on to serve it until that raises. Raises GaveUp."""

        @retry(retry=retry_if_exception_type(Failed), wait=lambda _: self.launcher.pause_seconds)
        def launch() -> Attempt:
            self._launches_left, self._has_weighed_a_restart = self._launches_left - 1, False
            try:
                started = self.launcher.launch(self.settings, self.history, self._rejection_check)
                return serve() if serve else started
            except Failed as failure:
                self.history.append(failure.attempt)
                remedy = self._remedy_for(failure, attempts, restarts)
                self.launcher.retrying(self.history, remedy)
                self.settings = remedy.settings
                raise

        self._launches_left = attempts
        return launch()

    def _remedy_for(self, failure: Failed, attempts: int, restarts: int) -> Remedy:
        """Raises GaveUp if there is none, or if it may not be tried."""
        if failure.served_seconds is not None:  # A restart gets as many launches as the first start.
            self._launches_left = attempts
            self._restarts = 1 if failure.served_seconds > HEALTHY_SECONDS else self._restarts + 1
        try:
            remedy = choose(self.launcher.setup, self.permitted, self.policy, self.history)
        except Exception as error:
            remedy = self.launcher.without_a_choice(failure, error)
        if isinstance(remedy, NoRemedy):
            raise GaveUp(failure, self.history, remedy)
        if self.ranks_must_agree:
            because = "every node must use the same settings, so none is changed on this one alone"
        elif self._restarts > restarts:
            because = f"no restarts are left (--safe-restarts {restarts})"
        elif self._launches_left <= 0:
            because = f"no attempts are left (--safe-attempts {attempts})"
        else:
            return remedy
        raise GaveUp(failure, self.history, remedy, because)

    def _rejection_check(self, start: Attempt, engine_is_ready: bool) -> Diagnosis | None:
        if self.ranks_must_agree:
            return None
        if short := shortfall_in_log(self.launcher.setup, self.policy, self.permitted, start.settings, start.diagnosis):
            return short
        measured = engine_is_ready and "max_concurrency" in start.diagnosis.figures
        if not measured or self._has_weighed_a_restart or self._launches_left < _SPARE_LAUNCHES:
            return None
        self._has_weighed_a_restart = True
        history = [*self.history, start]
        if not second_start_gains(self.launcher.setup, self.permitted, self.policy, history):
            return None
        return replace(start.diagnosis, stage=Stage.NONE, part=FailureDetail.REJECTED)
