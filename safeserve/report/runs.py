"""Reading the histories in a store: the runs that go on, and those that have ended."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safeserve.files import reason, require_plain_file
from safeserve.locks import is_held
from safeserve.profiles.store import Store
from safeserve.report.archive import HISTORIES, Archive, folders_of, is_incident
from safeserve.report.events import (
    LAST_EVENTS,
    LONGEST_OUTAGE_SECONDS,
    Event,
    StartedEvent,
    VanishedEvent,
    now,
    read_event,
)
from safeserve.report.history import ENDING
from safeserve.report.state import ServerState
from safeserve.units import MIB

# A restart adds about 10 KiB. Of a longer history, the first line and the end are read.
_MOST_BYTES = 16 * MIB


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
