"""The one place through which safeserve speaks while it runs a server."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from safeserve.engine.secrets import Scrubber
from safeserve.errors import Intended, fault_in_words
from safeserve.files import reason
from safeserve.report.attempt_log import AttemptLog
from safeserve.report.events import Event, WarningEvent
from safeserve.report.listening import Listener, TerminationLog
from safeserve.report.output import STOP_PATIENCE_SECONDS, Outlet
from safeserve.report.state import ServerState
from safeserve.report.style import Tone, columns, marked, obeys_escapes, room_in, wants_colour
from safeserve.units import counted

T = TypeVar("T")
_DROP_REPORT_SECONDS = 30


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
        self.state = ServerState()
        self.termination_log = TerminationLog()
        self.listeners: list[Listener] = [self.termination_log]
        self.is_rehearsal = False  # which every event then says
        self.is_quiet = False  # vLLM's output goes only to the attempt's log
        self._is_terminal, self._can_redraw, self._in_colour = os.isatty(2), obeys_escapes(2), wants_colour(2)
        self._lock = threading.RLock()  # Probes speak from threads of their own, and a listener may warn.
        self._next_drop_report = 0.0
        self._consequences: set[str] = set()  # of faults that have been warned of

    def tell(self, event: Event, tone: Tone = Tone.NEWS) -> None:
        """The text is printed last, so a script that waits for it finds the metrics and the history up to date."""
        facts = event.details | {"text": event.text} | ({"rehearsed": True} if self.is_rehearsal else {})
        event = type(event)(time=event.time, **self._scrubbed(facts))
        with self._lock:
            self.state.apply(event)
            for listener in list(self.listeners):
                try:
                    listener.hear(event)
                except Exception as error:  # A fault of ours must not take a server down.
                    self.listeners = [other for other in self.listeners if other is not listener]
                    self.warn(f"going on without {type(listener).__name__}, which failed: {reason(error)}")
            for line in marked(event.text, tone, self._in_colour, columns(2)):
                self.stderr.say(line)

    def say(self, text: str, tone: Tone = Tone.NEWS) -> None:
        self.tell(Event(text=text), tone)

    def log(self, text: str) -> None:
        """For the attempt's log alone."""
        with self._lock:
            for listener in self.listeners:
                if isinstance(listener, AttemptLog):
                    listener.hear(Event(text=self.scrub(text)))

    def warn(self, text: str) -> None:
        self.tell(WarningEvent(text=f"warning: {text}", message=text), Tone.WARNING)

    def despite_faults(self, call: Callable[[], T], fallback: T, consequence: str) -> T:
        """A fault of ours must neither stop a launch nor end a server. `consequence` says what it costs."""
        try:
            return call()
        except Intended:
            raise
        except Exception as error:
            if consequence not in self._consequences:
                self._consequences.add(consequence)
                self.warn(f"{consequence}, because of {fault_in_words(error)}")
            return fallback

    def _scrubbed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._scrubbed(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._scrubbed(item) for item in value]
        return self.scrub(value) if isinstance(value, str) else value

    @property
    def shows_progress(self) -> bool:
        """A collected log that has vLLM's own lines needs none of ours about phases."""
        return self._is_terminal or self.is_quiet

    @property
    def has_live_line(self) -> bool:
        return self._can_redraw and self.is_quiet

    def show_live(self, text: str) -> None:
        """A line that wrapped could not be erased, and one from a background job would overwrite the prompt."""
        text = "" if _is_background_job() else text[: room_in(columns(2) or 0)]
        self.stderr.show_live("".join(marked(text, Tone.NEWS, self._in_colour)))

    def report_drops(self, now: bool = False) -> None:
        if now or time.monotonic() >= self._next_drop_report:
            for name, outlet in (("stderr", self.stderr), ("stdout", self.stdout)):
                if dropped := outlet.take_dropped():
                    self.warn(f"dropped {counted(dropped, 'line')} of vLLM's {name}, which nothing was reading")
                    self._next_drop_report = time.monotonic() + _DROP_REPORT_SECONDS

    def close(self, is_stopping: Callable[[], bool]) -> None:
        """Like vLLM itself, wait for a reader that has paused, unless a signal asks for a stop."""

        def patience() -> float:
            return STOP_PATIENCE_SECONDS if is_stopping() else math.inf

        while self.listeners:
            self.listeners.pop().close()
        if not self.is_merged:
            self.stdout.flush(patience)
        self.report_drops(now=True)
        self.stderr.flush(patience)
