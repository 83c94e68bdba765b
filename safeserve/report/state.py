"""What one run's events add up to. The metrics, systemd and `safeserve status` all show this."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from safeserve.report.events import (
    LAST_EVENTS,
    AttemptEvent,
    DiagnosisEvent,
    Event,
    KilledEvent,
    ReadyEvent,
    ResponsiveEvent,
    StartedEvent,
    StoppedEvent,
    UnresponsiveEvent,
)


@dataclass
class ServerState:
    state: Literal["starting", "serving", "restarting", "ended"] = "starting"
    since: datetime | None = None  # when it came into that state
    down_since: datetime | None = None  # the failure while serving from which it has not come back
    unresponsive_since: datetime | None = None  # while it counts as serving
    was_stopped: bool = False  # by a signal, as opposed to giving up
    launches: int = 0
    restarts: int = 0
    outages: int = 0  # the failures while serving, whether or not a restart followed
    failures: Counter[str] = field(default_factory=Counter)  # by stage
    ready: ReadyEvent | None = None  # the last one
    _past_downtime_seconds: float = 0
    _has_relaunched: bool = False

    def apply(self, event: Event) -> None:
        match event:
            case StartedEvent() if event.down_seconds is not None:
                self._enter("restarting", event.time - timedelta(seconds=event.down_seconds))
            case AttemptEvent():
                self.launches += 1
                # A restart may take several launches, and a failure that is not retried is no restart.
                self.restarts += self.state == "restarting" and not self._has_relaunched
                self._has_relaunched = True
            case DiagnosisEvent():
                self.failures[event.stage] += 1
                if self.state == "serving":
                    self._has_relaunched, self.outages = False, self.outages + 1
                    self._enter("restarting", event.time)
            case KilledEvent():
                self.failures[event.stage] += 1
                if event.was_serving and self.state == "starting":
                    self._enter("restarting", event.time)
            case UnresponsiveEvent() if self.state == "serving":
                self.unresponsive_since = self.unresponsive_since or event.time
            case ResponsiveEvent():
                self._past_downtime_seconds, self.unresponsive_since = self.downtime_seconds(event.time), None
            case ReadyEvent():
                self.ready = event
                self._enter("serving", event.time)
            case _ if isinstance(event, LAST_EVENTS):
                self.was_stopped = isinstance(event, StoppedEvent)
                self._enter("ended", event.time)

    def _enter(self, state: Literal["serving", "restarting", "ended"], time: datetime) -> None:
        self._past_downtime_seconds, self.unresponsive_since = self.downtime_seconds(time), None
        self.down_since = time if state == "restarting" else self.down_since if state == "ended" else None
        self.state, self.since = state, time

    def seconds_in_state(self, now: datetime) -> float:
        """Never negative, though the clock may be set back."""
        return max(0, (now - self.since).total_seconds()) if self.since else 0

    def downtime_seconds(self, now: datetime) -> float:
        """The first start does not count: only the time from a failure or a hang until the server is back."""
        since = self.since if self.state == "restarting" else self.unresponsive_since
        return self._past_downtime_seconds + (max(0, (now - since).total_seconds()) if since else 0)

    @property
    def is_unresponsive(self) -> bool:
        return self.unresponsive_since is not None

    @property
    def is_degraded(self) -> bool:
        return bool(self.ready and self.ready.degraded)
