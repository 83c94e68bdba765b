"""Everything that safeserve says while it runs a server: marked lines, JSON events and the termination log."""

import json
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from safeserve.engine.secrets import Scrubber
from safeserve.files import reason
from safeserve.report.output import Outlet
from safeserve.units import counted

_KUBERNETES_LOG = "/dev/termination-log"
_TERMINATION_BYTES = 4096  # what Kubernetes keeps
_DROP_REPORT_SECONDS = 30
# How long a reader may keep a stop waiting. Docker sends SIGKILL after 10 s.
_STOP_PATIENCE_SECONDS = 5


class Console:
    def __init__(self) -> None:
        for descriptor in (0, 1, 2):  # Or the next file opened would take the place of one that was closed.
            try:
                os.fstat(descriptor)
            except OSError:
                os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
        self.stderr = Outlet(2)
        # When both streams go to one place, one pipe and one queue keep their lines in order.
        self.is_merged = os.path.sameopenfile(1, 2)
        self.stdout = self.stderr if self.is_merged else Outlet(1)
        self.scrub = Scrubber()
        self.termination_log: str | None = None
        self._events: Outlet | None = None
        self._next_drop_report = 0.0

    def open_events(self, target: str) -> None:
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
            self._events = self.stderr if target == "-" else Outlet(os.open(target, flags, 0o644))
        except OSError as error:
            self.warn(f"cannot write events to {target}: {reason(error)}")

    def say(self, text: str) -> None:
        for line in self.scrub(text).splitlines():
            self.stderr.say(f"[safeserve] {line}")

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def event(self, name: str, **fields: Any) -> None:
        if self._events:
            now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
            self._events.say(json.dumps({"schema": 1, "event": name, "time": now, **self._scrubbed(fields)}))

    def _scrubbed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._scrubbed(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._scrubbed(item) for item in value]
        return self.scrub(value) if isinstance(value, str) else value

    def give_up(self, message: str, code: int) -> None:
        self.say(message)
        self.event("gave_up", exit_code=int(code), message=message)
        path = self.termination_log or (_KUBERNETES_LOG if os.path.exists(_KUBERNETES_LOG) else None)
        if path:
            # It is a bind mount, so it is written in place.
            text = self.scrub(message).encode(errors="replace")[: _TERMINATION_BYTES - 1].decode(errors="ignore")
            with suppress(OSError), open(path, "w", encoding="utf-8") as file:
                file.write(text + "\n")

    def report_drops(self, now: bool = False) -> None:
        if now or time.monotonic() >= self._next_drop_report:
            for name, outlet in (("stderr", self.stderr), ("stdout", self.stdout)):
                if dropped := outlet.take_dropped():
                    self.warn(f"dropped {counted(dropped, 'line')} of vLLM's {name}, which nothing was reading")
                    self._next_drop_report = time.monotonic() + _DROP_REPORT_SECONDS

    def close(self, is_stopping: Callable[[], bool]) -> None:
        """Like vLLM itself, wait for a reader that has paused, unless a signal asks for a stop."""

        def patience() -> float:
            return _STOP_PATIENCE_SECONDS if is_stopping() else math.inf

        if not self.is_merged:
            self.stdout.flush(patience)
        self.report_drops(now=True)
        self.stderr.flush(patience)
        if self._events and self._events is not self.stderr:
            self._events.flush(lambda: _STOP_PATIENCE_SECONDS)
