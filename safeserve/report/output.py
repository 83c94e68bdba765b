"""Writing to a stream whose reader may be slow, stuck or gone."""

import errno
import os
import re
import select
import threading
import time
from collections.abc import Callable

from safeserve.units import MIB

BUFFER_BYTES = 8 * MIB
# How long a reader may keep a stop waiting. Docker sends SIGKILL after 10 s.
STOP_PATIENCE_SECONDS = 5
# A reader that has taken something this recently is only slow, and is waited for as vLLM itself would.
_PATIENCE_SECONDS = 0.25
_WRITE_BYTES = 64 * 1024
_BACKLOG_BYTES = 4 * _WRITE_BYTES  # From here a slow reader is waited for, so that only a stuck one fills the buffer.
# safeserve's messages and events outlast a flood, as long as they are a small part of it.
_OWN_LINE = re.compile(rb'\n((?:\x1b\[[\d;]*m)?\[safeserve\][^\n]*|\{"schema": [^\n]*)')
_MOST_OWN_BYTES = _WRITE_BYTES // 2
_ERASE_LINE = b"\r\x1b[K"


class Outlet:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._buffer = bytearray()
        self._writing = b""  # taken from the buffer, and not yet accepted by the reader
        self._changed = threading.Condition()
        self._last_progress = time.monotonic()
        self._at_line_start = True
        self._live_line = ""
        self._closed = False
        self._dropped_lines = 0
        threading.Thread(target=self._drain, daemon=True).start()

    def relay(self, data: bytes) -> None:
        """Pass vLLM's bytes on."""
        with self._changed:
            while len(self._buffer) > _BACKLOG_BYTES and self._is_moving(_PATIENCE_SECONDS):
                self._changed.wait(_PATIENCE_SECONDS)
            self._put(data)

    def say(self, line: str) -> None:
        with self._changed:
            self._start_line(f"{line}\n")
            self._live_line = ""

    def show_live(self, line: str) -> None:
        """Draw a line that the next one replaces; an empty one erases it. A terminal that is behind skips a redraw."""
        with self._changed:
            if line != self._live_line and not (line and self._buffer):
                self._start_line(line)
                self._live_line, self._at_line_start = line, not line

    def _start_line(self, text: str) -> None:
        start = _ERASE_LINE if self._live_line else b"" if self._at_line_start else b"\n"
        self._put(start + text.encode(errors="backslashreplace"))

    def take_dropped(self) -> int:
        with self._changed:
            dropped, self._dropped_lines = self._dropped_lines, 0
        return dropped

    def flush(self, patience: Callable[[], float]) -> None:
        """Wait for the buffer to empty, until the reader has taken nothing for `patience()` seconds."""
        with self._changed:
            while (self._buffer or self._writing) and self._is_moving(patience()):
                self._changed.wait(0.1)
            self._dropped_lines += self._buffer.count(b"\n") + self._writing.count(b"\n")

    def _is_moving(self, seconds: float) -> bool:
        return not self._closed and time.monotonic() - self._last_progress < seconds

    def _put(self, data: bytes) -> None:
        if self._closed:
            self._dropped_lines += data.count(b"\n")
            return
        if not (self._buffer or self._writing):
            self._last_progress = time.monotonic()
        self._buffer += data
        self._at_line_start = data.endswith(b"\n")
        if len(self._buffer) > BUFFER_BYTES:
            self._drop_oldest_lines()
        self._changed.notify_all()

    def _drop_oldest_lines(self) -> None:
        """The newest lines matter most, since a failure is at the end."""
        buffer = self._buffer
        # The reader may already have the start of the first line.
        start = max(0, buffer.find(b"\n", 0, _WRITE_BYTES))
        least = start + len(buffer) - BUFFER_BYTES + _WRITE_BYTES
        end = max(least, buffer.find(b"\n", least, least + _WRITE_BYTES))
        own = b"".join(b"\n" + line for line in _OWN_LINE.findall(buffer, start, end))
        kept = own if len(own) <= _MOST_OWN_BYTES else b""
        self._dropped_lines += buffer.count(b"\n", start, end) - kept.count(b"\n")
        buffer[:end] = buffer[:start] + kept

    def _drain(self) -> None:
        while not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self._buffer or self._writing)
                if not self._writing:
                    self._writing = bytes(self._buffer[:_WRITE_BYTES])
                    del self._buffer[:_WRITE_BYTES]
            written = self._write(self._writing)
            with self._changed:
                self._writing = self._writing[written:]
                self._last_progress = time.monotonic()
                self._changed.notify_all()

    def _write(self, data: bytes) -> int:
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:
            select.select([], [self._descriptor], [])
            return 0
        except OSError as error:
            # A full disk may clear; a closed pipe or terminal never does.
            self._closed = error.errno != errno.ENOSPC
            with self._changed:
                self._dropped_lines += data.count(b"\n")
            return len(data)
