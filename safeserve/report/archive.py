"""The folders of attempt logs and of histories: how their files are named, and which of them are kept."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path

from safeserve.locks import is_held
from safeserve.profiles.store import Store, modified_at, slug_of, sweep

LOGS, HISTORIES = "logs", "history"  # A folder's name is one of these and a user's id.
# Of each kind for each model, so that neither another model's failed starts nor its own push out an incident.
MOST_OF_A_KIND = 20
KEPT_SECONDS = 90 * 24 * 3600
_INCIDENT = ".incident"
# What tells files of one kind apart: the time and the process id, and the attempt's number.
_SERIAL = re.compile(r"^[\dT.]+-\d+|-attempt-\d+(?=(\.incident)?\.log$)")


def as_incident(name: str) -> str:
    """The name that a file gets once a server has failed while serving."""
    stem, suffix = os.path.splitext(name)
    return name if is_incident(name) else f"{stem}{_INCIDENT}{suffix}"


def is_incident(name: str) -> bool:
    return os.path.splitext(name)[0].endswith(_INCIDENT)


def folders_of(store: Store, holds: str) -> list[Path]:
    """Those of every user, readable or not."""
    with suppress(OSError):
        return sorted(store.folder / name for name in os.listdir(store.folder) if re.fullmatch(rf"{holds}-\d+", name))
    return []


class Archive:
    """This user's folder. Replicas that share a volume may run under different ids, and a log can hold prompts."""

    def __init__(self, store: Store, holds: str, model: str) -> None:
        self._store, self._slug = store, slug_of(model)
        self.folder = store.folder / f"{holds}-{os.getuid()}"

    def new_name(self, ending: str) -> str:
        return f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%f}-{os.getpid()}-{self._slug}-{ending}"

    def newest_first(self, ending: str) -> list[Path]:
        """This model's files, with or without an incident."""
        kinds = (f"-{self._slug}-{ending}", as_incident(f"-{self._slug}-{ending}"))
        with suppress(OSError):
            return sorted((path for path in self.folder.iterdir() if _SERIAL.sub("", path.name) in kinds), reverse=True)
        return []

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns a failure to write into the store's one warning."""
        with self._store.writing(self.folder.name, 0o700):
            yield

    def prune(self) -> None:
        kept: dict[str, int] = {}
        for path in sorted([*self.folder.glob("*.log"), *self.folder.glob("*.jsonl")], reverse=True):
            kind = _SERIAL.sub("", path.name)
            kept[kind] = kept.get(kind, 0) + 1
            is_surplus = kept[kind] > MOST_OF_A_KIND or time.time() - modified_at(path) > KEPT_SECONDS
            if is_surplus and not is_held(path):
                with suppress(OSError):
                    path.unlink()
        sweep(self.folder)
