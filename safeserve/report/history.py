"""The history of one run: a line for each event, of which the first says what was started.

safeserve holds the file's lock for as long as it lives, which shows which servers are running.
"""

import json
from io import FileIO

from safeserve.locks import write_and_hold
from safeserve.report.archive import Archive, as_incident
from safeserve.report.events import DiagnosisEvent, Event, StartedEvent
from safeserve.report.listening import Listener

ENDING = "events.jsonl"


class History(Listener):
    def __init__(self, archive: Archive) -> None:
        self._archive, self._name = archive, archive.new_name(ENDING)
        self._file: FileIO | None = None

    def _begin(self, started: Event) -> None:
        with self._archive.writing():
            self._file = write_and_hold(self._archive.folder / self._name, _line(started), 0o600)
            self._archive.prune()

    def hear(self, event: Event) -> None:
        if isinstance(event, StartedEvent):
            self._begin(event)
        elif self._file and event.event:
            self._append(self._file, event)

    def _append(self, file: FileIO, event: Event) -> None:
        with self._archive.writing():
            file.write(_line(event).encode())
            if isinstance(event, DiagnosisEvent) and event.served_seconds is not None:
                earlier, self._name = self._name, as_incident(self._name)
                (self._archive.folder / earlier).replace(self._archive.folder / self._name)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _line(event: Event) -> str:
    return json.dumps(event.as_json()) + "\n"
