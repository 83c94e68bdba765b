"""Writing to a stream whose reader may be slow, stuck or gone."""

import errno
import os
import select
import threading
import time
from collections import deque

from safeserve.units import MIB

BUFFER_BYTES = 8 * MIB
# Messages of our own may go this far beyond the buffer, so that they outlast a flood.
_RESERVE_BYTES = MIB
# A reader that has taken something this recently is only slow, and is waited for as vLLM itself would.
_PATIENCE_SECONDS = 0.25
_WRITE_BYTES = 64 * 1024


class Outlet:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._queue: deque[bytes] = deque()
        self._queued = 0
        self._changed = threading.Condition()
        self._last_progress = time.monotonic()
        self._at_line_start = True
        self._in_dropped_line = False
        self._closed = False
        self._dropped_lines = 0
        threading.Thread(target=self._drain, daemon=True).start()

    def relay(self, data: bytes) -> None:
        """Pass vLLM's bytes on, or drop whole lines if the buffer is full and nobody is reading."""
        with self._changed:
            while self._queued + len(data) > BUFFER_BYTES and self._is_moving(_PATIENCE_SECONDS):
                self._changed.wait(_PATIENCE_SECONDS)
            if self._closed or self._queued + len(data) > BUFFER_BYTES:
                self._dropped_lines += data.count(b"\n")
                self._in_dropped_line = not data.endswith(b"\n")
                if not (self._at_line_start or self._closed):
                    self._put(b"\n")
                return
            if self._in_dropped_line:
                _, newline, data = data.partition(b"\n")
                self._dropped_lines += len(newline)
                self._in_dropped_line = not newline
            if data:
                self._put(data)

    def say(self, line: str) -> None:
        with self._changed:
            if not self._closed and self._queued < BUFFER_BYTES + _RESERVE_BYTES:
                self._put((b"" if self._at_line_start else b"\n") + line.encode(errors="backslashreplace") + b"\n")

    def take_dropped(self) -> int:
        with self._changed:
            dropped, self._dropped_lines = self._dropped_lines, 0
        return dropped

    def flush(self, patience: float = 2) -> None:
        """Wait for the buffer to empty, for as long as the reader keeps reading. What is left counts as dropped."""
        with self._changed:
            while self._queued and self._is_moving(patience):
                self._changed.wait(0.1)
            self._dropped_lines += sum(data.count(b"\n") for data in self._queue)

    def _is_moving(self, seconds: float) -> bool:
        return not self._closed and time.monotonic() - self._last_progress < seconds

    def _put(self, data: bytes) -> None:
        if not self._queued:
            self._last_progress = time.monotonic()
        if self._queue and len(self._queue[-1]) < 4096:  # Or 8 MiB of tiny writes would take many times that.
            self._queue[-1] += data
        else:
            self._queue.append(data)
        self._queued += len(data)
        self._at_line_start = data.endswith(b"\n")
        self._changed.notify_all()

    def _drain(self) -> None:
        while not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                data = memoryview(self._queue.popleft())
            while data and not self._closed:
                written = self._write(data[:_WRITE_BYTES])
                data = data[written:]
                with self._changed:
                    self._queued -= written
                    self._last_progress = time.monotonic()
                    self._changed.notify_all()

    def _write(self, data: memoryview) -> int:
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:
            select.select([], [self._descriptor], [])
            return 0
        except OSError as error:
            # A full disk may clear; a closed pipe or terminal never does.
            self._closed = error.errno != errno.ENOSPC
            with self._changed:
                self._dropped_lines += bytes(data).count(b"\n")
            return len(data)
