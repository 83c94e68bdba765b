"""Everything that safeserve says while it runs a server: marked lines, JSON events and the termination log."""

import json
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from safeserve.engine.secrets import Scrubber
from safeserve.files import reason
from safeserve.report.output import Outlet
from safeserve.report.style import Tone, columns, marked, obeys_escapes, room_in, wants_colour
from safeserve.units import counted

_KUBERNETES_LOG = "/dev/termination-log"
_TERMINATION_BYTES = 4096  # what Kubernetes keeps
_DROP_REPORT_SECONDS = 30
# How long a reader may keep a stop waiting. Docker sends SIGKILL after 10 s.
_STOP_PATIENCE_SECONDS = 5


def _is_background_job() -> bool:
    with suppress(OSError):
        return os.tcgetpgrp(2) != os.getpgrp()
    return False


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
        self.vllm_log: Path | None = None  # With --safe-quiet, the next launch's output goes here, and not to us.
        self._is_terminal, self._can_redraw, self._in_colour = os.isatty(2), obeys_escapes(2), wants_colour(2)
        self._events: Outlet | None = None
        self._next_drop_report = 0.0

    def open_events(self, target: str) -> None:
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
            self._events = self.stderr if target == "-" else Outlet(os.open(target, flags, 0o644))
        except OSError as error:
            self.warn(f"cannot write events to {target}: {reason(error)}")

    @property
    def shows_progress(self) -> bool:
        """A collected log that has vLLM's own lines needs none of ours about phases."""
        return self._is_terminal or bool(self.vllm_log)

    @property
    def has_live_line(self) -> bool:
        return self._can_redraw and bool(self.vllm_log)

    def show_live(self, text: str) -> None:
        """A line that wrapped could not be erased, and one from a background job would overwrite the prompt."""
        text = "" if _is_background_job() else text[: room_in(columns(2) or 0)]
        self.stderr.show_live("".join(marked(text, Tone.NEWS, self._in_colour)))

    def say(self, text: str, tone: Tone = Tone.NEWS) -> None:
        for line in marked(self.scrub(text), tone, self._in_colour, columns(2)):
            self.stderr.say(line)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", Tone.WARNING)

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
        self.say(message, Tone.BAD)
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
