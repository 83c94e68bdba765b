"""The history of one run: a line for each event, of which the first says what was started.

safeserve holds the file's lock for as long as it lives, which shows a reader which servers are running.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from safeserve.files import reason, require_plain_file
from safeserve.locks import is_held, write_and_hold
from safeserve.profiles.store import Store
from safeserve.report.archive import HISTORIES, Archive, as_incident, folders_of, is_incident
from safeserve.report.events import (
    LAST_EVENTS,
    LONGEST_OUTAGE_SECONDS,
    DiagnosisEvent,
    Event,
    StartedEvent,
    VanishedEvent,
    now,
    read_event,
)
from safeserve.report.listening import Listener
from safeserve.report.state import ServerState
from safeserve.units import MIB

ENDING = "events.jsonl"
# A restart adds about 10 KiB. Of a longer history, the first line and the end are read.
_MOST_BYTES = 16 * MIB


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


@dataclass(frozen=True)
class Run:
    path: Path
    started: StartedEvent
    events: list[Event]  # from that one on
    is_running: bool

    @property
    def had_incident(self) -> bool:
        return is_incident(self.path.name)

    @property
    def state(self) -> ServerState:
        state = ServerState(since=self.started.time)
        for event in self.events:
            state.apply(event)
        return state


def _event(line: bytes) -> Event | None:
    with suppress(ValueError, RecursionError, OverflowError):
        return read_event(json.loads(line))
    return None


def _read(path: Path, warn: Callable[[str], None]) -> Run:
    """Raises OSError or ValueError."""
    require_plain_file(path)
    held = is_held(path)  # Asked first: a run that ends meanwhile has then written its last event.
    with path.open("rb") as file:
        lines = [file.readline(_MOST_BYTES)]
        if (surplus := os.fstat(file.fileno()).st_size - _MOST_BYTES) > file.tell():
            file.seek(surplus)
            file.readline(_MOST_BYTES)
        # What follows the last line end is still being written, or was cut short by a kill.
        lines += filter(bytes.strip, file.read(_MOST_BYTES).split(b"\n")[:-1])
    events = [event for line in lines if (event := _event(line))]
    if not (events and isinstance(started := events[0], StartedEvent)):
        raise ValueError("it does not begin as a history does")
    if len(events) < len(lines):
        warn(f"{path} is damaged; going by the {len(events)} of its {len(lines)} lines that can be read")
    has_ended = any(isinstance(event, LAST_EVENTS) for event in events)
    if not has_ended and held is False:
        events.append(VanishedEvent(time=events[-1].time))
    return Run(path, started, events, not has_ended and held is not False)


def readable_files(store: Store, holds: str, pattern: str, warn: Callable[[str], None]) -> Iterator[Path]:
    for folder in folders_of(store, holds):
        if os.access(folder, os.R_OK | os.X_OK):
            yield from folder.glob(pattern)
        else:
            warn(f"{folder} belongs to another user, so its servers are left out; run this as that user or as root")


def read_runs(store: Store, warn: Callable[[str], None]) -> list[Run]:
    """Oldest first."""
    runs = []
    for path in readable_files(store, HISTORIES, "*.jsonl", warn):
        try:
            runs.append(_read(path, warn))
        except FileNotFoundError:  # It was pruned a moment ago.
            continue
        except (OSError, ValueError) as error:
            warn(f"ignoring {path}: {reason(error)}")
    return sorted(runs, key=lambda run: run.started.time)


def seconds_already_down(archive: Archive, host: str, address: str) -> float | None:
    """If this server's last run ended before it had recovered from a failure: the time since that failure.

    A liveness probe often ends a container during a restart, and systemd starts safeserve anew when it gives up.
    """
    for path in archive.newest_first(ENDING):
        with suppress(OSError, ValueError):
            run = _read(path, lambda _: None)
            if (run.started.job, run.started.host, run.started.address) == ("serve", host, address):
                since = None if run.is_running else run.state.down_since
                seconds = round((now() - since).total_seconds(), 1) if since else -1
                return seconds if 0 <= seconds < LONGEST_OUTAGE_SECONDS else None
    return None
