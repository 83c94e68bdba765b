"""The history of one run: a line that says what was started, and then a line for each event.

safeserve locks the file for as long as it lives. The kernel drops the lock however it ends, so the lock shows which
servers are running, also from another container, where a process id means nothing.
"""

import fcntl
import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from io import FileIO
from typing import Any

from safeserve import __version__
from safeserve.report.archive import Archive, as_incident
from safeserve.report.events import Event, Listener


class History(Listener):
    def __init__(self, archive: Archive, about: Mapping[str, Any]) -> None:
        """`about` must hold no secret."""
        self._archive, self._name = archive, archive.new_name("events.jsonl")
        self._file: FileIO | None = None
        process = {"pid": os.getpid(), "host": socket.gethostname(), "safeserve_version": __version__}
        partial = archive.folder / f".{self._name}.partial"
        with archive.writing():
            file = FileIO(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600), "a")
            try:
                with suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.write(_line(Event("started", {**about, **process})))
                partial.replace(archive.folder / self._name)  # Nobody sees it before it is locked.
            finally:
                partial.unlink(missing_ok=True)
            self._file = file
            archive.prune()

    def hear(self, event: Event) -> None:
        if not (self._file and event.name):
            return
        with self._archive.writing():
            self._file.write(_line(event))
            if event.fields.get("served_seconds") is not None:
                earlier, self._name = self._name, as_incident(self._name)
                (self._archive.folder / earlier).replace(self._archive.folder / self._name)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _line(event: Event) -> bytes:
    return json.dumps(event.as_json()).encode() + b"\n"
