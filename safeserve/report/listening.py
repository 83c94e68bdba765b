"""What hears of events, and the two listeners that only pass them on to a file."""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from safeserve.report.events import (
    AttemptEvent,
    DiagnosisEvent,
    Event,
    GaveUpEvent,
    PreemptionEvent,
    ReadyEvent,
    RemedyEvent,
    StoppedEvent,
    TunedEvent,
)
from safeserve.report.output import STOP_PATIENCE_SECONDS, Outlet

# The programs that read `--safe-events` know these kinds, so it gets no others.
_IN_THE_EVENTS_FILE = (
    AttemptEvent, DiagnosisEvent, RemedyEvent, ReadyEvent, PreemptionEvent, TunedEvent, GaveUpEvent, StoppedEvent,
)  # fmt: skip
_KUBERNETES_LOG = "/dev/termination-log"
_TERMINATION_BYTES = 4096  # what Kubernetes keeps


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
        if isinstance(event, _IN_THE_EVENTS_FILE):
            self._outlet.say(json.dumps(event.as_json()))

    def close(self) -> None:
        if self._is_own:
            self._outlet.flush(lambda: STOP_PATIENCE_SECONDS)


class TerminationLog(Listener):
    """The final diagnosis, which `kubectl describe pod` shows."""

    def __init__(self) -> None:
        self.path = _KUBERNETES_LOG if os.path.exists(_KUBERNETES_LOG) else None

    def hear(self, event: Event) -> None:
        if isinstance(event, GaveUpEvent) and self.path:
            text = event.message.encode(errors="replace")[: _TERMINATION_BYTES - 1].decode(errors="ignore")
            # It is a bind mount, so it is written in place.
            with suppress(OSError), open(self.path, "w", encoding="utf-8") as file:
                file.write(text + "\n")


class Heartbeat:
    """For a listener that must also act between events, whatever the main thread is waiting for."""

    def __init__(self, seconds: float, action: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        threading.Thread(target=self._repeat, args=(seconds, action), daemon=True).start()

    def _repeat(self, seconds: float, action: Callable[[], None]) -> None:
        while not self._stopped.wait(seconds):
            action()

    def stop(self) -> None:
        self._stopped.set()
