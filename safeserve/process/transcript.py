"""One attempt's output: passed through, read for a diagnosis, and kept in part."""

import os
import threading
import time
from collections import deque
from typing import IO

from safeserve.diagnosis.lines import LineBuffer, shorten
from safeserve.diagnosis.reader import LogReader
from safeserve.diagnosis.stages import Diagnosis, Phase
from safeserve.report.console import Console
from safeserve.report.output import Outlet

# Of each end of the log. The start holds the budget, and the end the failure.
KEPT_CHARACTERS = 512 * 1024


class Transcript:
    def __init__(self, stdout: IO[bytes], stderr: IO[bytes] | None, console: Console) -> None:
        """There is no `stderr` when both streams share one pipe."""
        self.reader = LogReader(live=True)
        self.last_output = time.monotonic()
        self._last_line = ""
        self._console = console
        self._lock = threading.Lock()
        self._head: list[str] = []
        self._tail: deque[str] = deque()
        self._head_size = self._tail_size = 0
        self._threads = [
            threading.Thread(target=self._pump, args=(name, pipe, outlet), daemon=True)
            for name, pipe, outlet in (("stdout", stdout, console.stdout), ("stderr", stderr, console.stderr))
            if pipe
        ]
        for thread in self._threads:
            thread.start()

    def _pump(self, name: str, pipe: IO[bytes], outlet: Outlet) -> None:
        lines = LineBuffer()
        with pipe:
            while data := os.read(pipe.fileno(), 65536):
                self.last_output = time.monotonic()
                outlet.relay(data)
                is_starting = not self.reader.is_serving and self.reader.phase < Phase.SERVING
                self._read(lines.feed(data, has_progress_bars=is_starting), name)
        self._read(lines.close(), name)

    def _read(self, text: str, stream: str) -> None:
        if not text.strip():
            return
        with self._lock:
            self._keep(text)
            self._last_line = text.rstrip().rpartition("\n")[2]
            try:
                self.reader.feed(text, stream)
            except Exception as error:  # If this thread died, vLLM would block on a full pipe.
                self._console.warn(f"could not read part of vLLM's log ({error!r})")

    def _keep(self, text: str) -> None:
        if self._head_size < KEPT_CHARACTERS:
            self._head.append(text)
            self._head_size += len(text)
            return
        self._tail.append(text)
        self._tail_size += len(text)
        while self._tail_size > KEPT_CHARACTERS:
            self._tail_size -= len(self._tail.popleft())

    @property
    def last_line(self) -> str:
        return shorten(self._console.scrub(self._last_line))

    def diagnosis(self) -> Diagnosis:
        with self._lock:
            return self.reader.diagnosis()

    def forgive(self, errors_seen: int) -> None:
        """Forget the errors so far, unless another has come since the server was seen to be well."""
        with self._lock:
            if self.reader.errors_seen == errors_seen:
                self.reader.forgive()

    def begin_serving(self, errors_seen: int) -> None:
        self.forgive(errors_seen)
        self.reader.is_serving = True

    def finish(self) -> None:
        """Wait for the last of the output. A process outside the tree could hold the pipes open for ever."""
        deadline = time.monotonic() + 5
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def text(self) -> str:
        with self._lock:
            gap = ["[safeserve] ... the middle of the log may be missing here ...\n"] if self._tail else []
            return self._console.scrub("".join([*self._head, *gap, *self._tail]))
