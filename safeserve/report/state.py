"""What one run's events add up to. The metrics, systemd and `safeserve status` all show this."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal

from safeserve.report.events import Event

LAST_EVENTS = ("stopped", "gave_up", "finished")  # All but `serve` finish by themselves.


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
    ready: Mapping[str, Any] = field(default_factory=dict)  # the fields of the last `ready` event
    _past_downtime_seconds: float = 0
    _has_relaunched: bool = False

    def apply(self, event: Event) -> None:
        if event.name == "started" and (earlier := event.fields.get("down_seconds")) is not None:
            self._enter("restarting", event.time - timedelta(seconds=earlier))
        elif event.name == "attempt":
            self.launches += 1
            # A restart may take several launches, and a failure that is not retried is no restart.
            self.restarts += self.state == "restarting" and not self._has_relaunched
            self._has_relaunched = True
        elif event.name == "diagnosis":
            self.failures[event.fields["stage"]] += 1
            if self.state == "serving":
                self._has_relaunched, self.outages = False, self.outages + 1
                self._enter("restarting", event.time)
        elif event.name == "killed":
            self.failures[event.fields.get("stage", "host_memory")] += 1
            if event.fields.get("was_serving") and self.state == "starting":
                self._enter("restarting", event.time)
        elif event.name == "unresponsive" and self.state == "serving":
            self.unresponsive_since = self.unresponsive_since or event.time
        elif event.name == "responsive":
            self._past_downtime_seconds, self.unresponsive_since = self.downtime_seconds(event.time), None
        elif event.name == "ready":
            self.ready = event.fields
            self._enter("serving", event.time)
        elif event.name in LAST_EVENTS:
            self.was_stopped = event.name == "stopped"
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
        return bool(self.ready.get("degraded"))
