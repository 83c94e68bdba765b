"""One thing that happened, and the listeners that only pass it on to a file."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from safeserve.report.output import STOP_PATIENCE_SECONDS, Outlet

# The programs that read `--safe-events` know these kinds, so it gets no others.
_IN_THE_EVENTS_FILE = ("attempt", "diagnosis", "remedy", "ready", "preemption", "tuned", "gave_up", "stopped")
_KUBERNETES_LOG = "/dev/termination-log"
_TERMINATION_BYTES = 4096  # what Kubernetes keeps


def now() -> datetime:
    return datetime.now(timezone.utc)


@dataclass(frozen=True)
class Event:
    name: str  # empty for a message that is only for people
    fields: Mapping[str, Any] = field(default_factory=dict)
    text: str = ""  # the console's words for it, if it has any
    time: datetime = field(default_factory=now)

    def as_json(self) -> dict[str, Any]:
        return {"schema": 1, "event": self.name, "time": self.time.isoformat(timespec="milliseconds"), **self.fields}


class Listener:
    """Is told of each event, with its secrets already masked."""

    def hear(self, event: Event) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """safeserve is about to exit."""


class EventsFile(Listener):
    def __init__(self, target: str, stderr: Outlet) -> None:
        """Raises OSError."""
        self._is_own, flags = target != "-", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
        self._outlet = Outlet(os.open(target, flags, 0o644)) if self._is_own else stderr

    def hear(self, event: Event) -> None:
        if event.name in _IN_THE_EVENTS_FILE:
            self._outlet.say(json.dumps(event.as_json()))

    def close(self) -> None:
        if self._is_own:
            self._outlet.flush(lambda: STOP_PATIENCE_SECONDS)


class TerminationLog(Listener):
    """The final diagnosis, which `kubectl describe pod` shows."""

    def __init__(self) -> None:
        self.path = _KUBERNETES_LOG if os.path.exists(_KUBERNETES_LOG) else None

    def hear(self, event: Event) -> None:
        if event.name == "gave_up" and self.path:
            text = event.text.encode(errors="replace")[: _TERMINATION_BYTES - 1].decode(errors="ignore")
            # It is a bind mount, so it is written in place.
            with suppress(OSError), open(self.path, "w", encoding="utf-8") as file:
                file.write(text + "\n")
