"""The log of each attempt: vLLM's output, and then safeserve's own lines with their times."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path

from safeserve.files import write_atomically
from safeserve.report.archive import Archive, as_incident
from safeserve.report.events import Event, Listener
from safeserve.report.style import MARK

_MOST_OWN_LINES = 200  # several restarts' worth


class AttemptLog(Listener):
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._own_lines: deque[str] = deque(maxlen=_MOST_OWN_LINES)
        self._name = ""
        self.path: Path | None = None  # of the current attempt's log, once it has been written
        self._incident: Path | None = None  # It goes on getting our lines until the server is back.

    def begin(self, attempt: int) -> None:
        self._name, self.path = self._archive.new_name(f"attempt-{attempt}.log"), None

    def save(self, vllms_output: str, *, is_incident: bool = False) -> Path | None:
        earlier, self._name = self.path, as_incident(self._name) if is_incident else self._name
        with self._archive.writing():
            write_atomically(path := self._archive.folder / self._name, vllms_output + "".join(self._own_lines), 0o600)
            self.path, self._incident = path, path if is_incident else self._incident
            if earlier and earlier != path:
                earlier.unlink(missing_ok=True)
            self._archive.prune()
        return self.path

    def hear(self, event: Event) -> None:
        time = event.time.isoformat(timespec="seconds")
        lines = [f"{MARK} {time} {line}\n" for line in event.text.splitlines()]
        self._own_lines += lines
        for path in filter(None, {self.path, self._incident} if lines else ()):
            with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "wb") as file:
                file.write("".join(lines).encode(errors="backslashreplace"))
        if event.name == "ready":
            self._incident = None
