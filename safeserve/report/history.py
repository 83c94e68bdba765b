"""The history of one run: a line for each event, of which the first says what was started.

safeserve locks the file for as long as it lives. The kernel drops the lock however it ends, so the lock shows which
servers are running, also from another container, where a process id means nothing.
"""

import fcntl
import json
import os
from contextlib import suppress
from io import FileIO

from safeserve.report.archive import Archive, as_incident
from safeserve.report.events import Event, Listener

ENDING = "events.jsonl"


class History(Listener):
    def __init__(self, archive: Archive) -> None:
        self._archive, self._name = archive, archive.new_name(ENDING)
        self._file: FileIO | None = None

    def _begin(self, started: Event) -> None:
        archive = self._archive
        partial = archive.folder / f".{self._name}.partial"
        with archive.writing():
            file = FileIO(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600), "a")
            try:
                with suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.write(_line(started))
                partial.replace(archive.folder / self._name)  # Nobody sees it before it is locked.
            finally:
                partial.unlink(missing_ok=True)
            self._file = file
            archive.prune()

    def hear(self, event: Event) -> None:
        if event.name == "started":
            self._begin(event)
        elif self._file and event.name:
            self._append(self._file, event)

    def _append(self, file: FileIO, event: Event) -> None:
        with self._archive.writing():
            file.write(_line(event))
            if event.fields.get("served_seconds") is not None:
                earlier, self._name = self._name, as_incident(self._name)
                (self._archive.folder / earlier).replace(self._archive.folder / self._name)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _line(event: Event) -> bytes:
    return json.dumps(event.as_json()).encode() + b"\n"
