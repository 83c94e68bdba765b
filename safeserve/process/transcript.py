"""One attempt's output: passed through or written to its log, read for a diagnosis, and kept in part."""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import IO

from safeserve.diagnosis.lines import LineBuffer, parse
from safeserve.diagnosis.patterns import KERNEL_BUILD
from safeserve.diagnosis.reader import LogReader
from safeserve.diagnosis.stages import Diagnosis, Phase
from safeserve.files import reason
from safeserve.report.console import Console
from safeserve.report.events import now
from safeserve.report.output import Outlet
from safeserve.report.progress import Position
from safeserve.report.style import without_colour
from safeserve.units import shorten

# Of each end of the log. The start holds the budget, and the end the failure.
KEPT_CHARACTERS = 512 * 1024
# The start of tqdm's bar, in its own format and in the one that vLLM uses for checkpoint shards.
_PROGRESS_BAR = re.compile(rb"\b(\d\d?|100)%(?:\|| Completed)")


class Transcript:
    def __init__(
        self,
        stdout: IO[bytes],
        stderr: IO[bytes] | None,
        console: Console,
        live_file: Path | None,
        on_sizes: Callable[[], None],
    ) -> None:
        """There is no `stderr` when both streams share one pipe. With a `live_file`, nothing is passed through.

        `on_sizes` is called as soon as the log has shown a new figure, or that the engine is ready.
        """
        self.declared_at: datetime | None = None  # when a process said that it has failed, until that is forgiven
        self._on_sizes = on_sizes
        self.reader = LogReader(live=True)
        self.last_output = time.monotonic()
        self.position = Position()
        self.live_file = live_file  # It is kept up to date, for `tail -f`.
        self._appended_size = 0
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
                if not self.live_file:
                    outlet.relay(data)
                is_starting = not self.reader.is_serving and self.reader.phase < Phase.SERVING
                text = lines.feed(data, has_progress_bars=is_starting)
                self._store(text, outlet)
                if is_starting and text.strip():
                    self._note_build(text)
                if is_starting and self._console.shows_progress:
                    for line in text.split("\n"):  # One at a time, so that a short phase is not missed.
                        self._read(f"{line}\n", name)
                    self._read_bar(data)
                else:
                    self._read(text, name)
        self._store(text := lines.close(), outlet)
        self._read(text, name)

    def _note_build(self, text: str) -> None:
        """FlashInfer says when it begins to build, and nothing more until it has ended."""
        is_building = KERNEL_BUILD in text.rstrip().rpartition("\n")[2]
        with self._lock:
            self.position = replace(self.position, building_since=time.monotonic() if is_building else None)

    def _read_bar(self, data: bytes) -> None:
        """From the raw bytes, because a bar's newest drawing has no line end yet."""
        if bar := _PROGRESS_BAR.search(b"".join(data.rstrip().splitlines()[-1:])):
            with self._lock:
                percent = int(bar[1])
                self.position = replace(self.position, percent=percent if percent < 100 else None)

    def _read(self, text: str, stream: str) -> None:
        if not text.strip():
            return
        try:
            with self._lock:
                before = self._news()
                self.reader.feed(text, stream)
                self.position = self.position.at(self.reader.phase)
                self.declared_at = self.declared_at or (now() if self.reader.declaration else None)
            if before != self._news():
                self._on_sizes()
        except Exception as error:  # If this thread died, vLLM would block on a full pipe.
            self._console.warn(f"could not read part of vLLM's log ({type(error).__name__})")

    def _news(self) -> tuple[Phase, int]:
        return self.reader.phase, len(self.reader.figures) + len(self.reader.signs)

    def _store(self, text: str, outlet: Outlet) -> None:
        if not text.strip():
            return
        try:
            with self._lock:
                self._keep(text)
                self._last_line = text.rstrip().rpartition("\n")[2]
                self._write_live_file(text)
        except OSError as error:
            path, self.live_file, self._console.is_quiet = self.live_file, None, False
            self._console.warn(f"cannot write {path}: {reason(error)}. vLLM's output is shown despite --safe-quiet")
            outlet.relay(text.encode(errors="replace"))

    def _write_live_file(self, text: str) -> None:
        """Append. Now and then write the file anew from what is kept, so that it cannot fill the disk."""
        if not self.live_file:
            return
        self._appended_size += len(text)
        mode = os.O_APPEND
        if self._appended_size > 2 * KEPT_CHARACTERS:
            self._appended_size, mode, text = 0, os.O_TRUNC, self._kept()
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | mode
        with open(os.open(self.live_file, flags, 0o600), "wb") as file:
            file.write(self._clean(text).encode(errors="replace"))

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
        return shorten(self._console.scrub(without_colour(self._last_line)))

    def diagnosis(self) -> Diagnosis:
        with self._lock:
            return self._console.despite_faults(self.reader.diagnosis, self.reader.so_far(), "the log is not diagnosed")

    def forgive(self, errors_seen: int) -> None:
        """Forget the errors so far, unless another has come since the server was seen to be well."""
        with self._lock:
            if self.reader.errors_seen == errors_seen:
                self.reader.forgive()
                self.declared_at = None

    def begin_serving(self, errors_seen: int) -> None:
        self.forgive(errors_seen)
        self.reader.is_serving = True

    def finish(self) -> None:
        """Wait for the last of the output. A process outside the tree could hold the pipes open for ever."""
        deadline = time.monotonic() + 5
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _kept(self) -> str:
        gap = ["[safeserve] ... the middle of the log may be missing here ...\n"] if self._tail else []
        return "".join([*self._head, *gap, *self._tail])

    def _clean(self, text: str) -> str:
        return self._console.scrub(without_colour(text))

    def text(self) -> str:
        with self._lock:
            return self._clean(self._kept())

    def quote(self, evidence: Sequence[str], last_count: int) -> list[str]:
        """These lines and that many of the last ones, without their prefixes."""
        last = list(map(shorten, deque(filter(str.strip, self.text().split("\n")), last_count)))
        lines = [*(line for line in evidence if line not in last), *last]
        return list(filter(None, (line.message.strip() for text in lines for line in parse(text, live=True))))
