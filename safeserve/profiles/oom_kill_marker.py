"""A note from which the next container can tell that this one ran out of host memory.

Kubernetes kills a whole container at its memory limit, so safeserve cannot see it happen. During an attempt it keeps a
note of the memory in use, and removes it on any orderly end. Only a note that is left behind near the limit counts. A
failed liveness probe sends SIGTERM first, a node's restart changes the boot id, and a live server locks its note.
"""

import os
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import ClassVar

import psutil

from safeserve.diagnosis import fixes
from safeserve.diagnosis.platforms import in_circumstances
from safeserve.diagnosis.stages import Diagnosis, FailureDetail, LogFact, Phase, Stage
from safeserve.locks import lock
from safeserve.preflight import host
from safeserve.profiles.record import Fingerprint, digest
from safeserve.profiles.saved_file import Saved, SavedFile
from safeserve.profiles.store import Store, stem_of
from safeserve.units import size

# A note is written when memory is short, so in place. It is padded to one page, which a single write replaces whole.
_NOTE_BYTES = 4096
_SAMPLE_SECONDS = 0.5
# The note is written again when the memory in use has moved by this share of the limit.
_NOTABLE_SHARE = 0.01
# A kill is put down to memory from this share of the limit, or from half of it if the last sample's growth, twice
# more, would have filled it.
_NEAR_LIMIT_SHARE, _LEAST_SHARE, _SAMPLES_AHEAD = 0.9, 0.5, 2
_COMPILERS = ("ninja", "nvcc", "cicc", "ptxas", "cc1plus", "hipcc")


class _Note(Saved):
    FOLDER: ClassVar = "notes"
    # Pods that are gone leave theirs for ever. A steady server may not write its own again for weeks.
    KEPT_SECONDS: ClassVar = 90 * 24 * 3600

    boot_id: str
    phase: Phase
    held_bytes: int
    growth_bytes: int  # since the sample before
    limit_bytes: int
    building: bool

    @property
    def is_near_limit(self) -> bool:
        filling = self.held_bytes + _SAMPLES_AHEAD * self.growth_bytes >= self.limit_bytes
        return self.held_bytes >= (_LEAST_SHARE if filling else _NEAR_LIMIT_SHARE) * self.limit_bytes


def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _is_building(processes: Iterable[psutil.Process]) -> bool:
    for process in processes:
        with suppress(psutil.Error):
            if process.name() in _COMPILERS:
                return True
    return False


class OomKillMarker:
    def __init__(self, store: Store, fingerprint: Fingerprint) -> None:
        # Replicas may share a store. A container that is restarted keeps its host name.
        self._file = SavedFile(store, _Note, f"{stem_of(fingerprint)}-{digest(socket.gethostname())[-12:]}")
        self._held: FileIO | None = None
        self._written: _Note | None = None
        self._sampled_at, self._held_bytes, self._has_ended = 0.0, 0, False

    def update(self, phase: Phase, processes: Callable[[], Iterable[psutil.Process]]) -> None:
        if self._has_ended or time.monotonic() - self._sampled_at < _SAMPLE_SECONDS:
            return
        self._sampled_at = time.monotonic()
        if not (use := host.memory_use()):
            return
        growth, self._held_bytes = use.held_bytes - (self._held_bytes or use.held_bytes), use.held_bytes
        building = use.share >= _LEAST_SHARE and phase < Phase.SERVING and _is_building(processes())
        note = _Note(boot_id=_boot_id(), phase=phase, growth_bytes=growth, building=building, **use._asdict())
        if self._is_news(note):
            with suppress(OSError):  # The store's other writers warn of a folder that cannot be written.
                self._file.path.parent.mkdir(parents=True, exist_ok=True)
                self._held = self._held or lock(self._file.path, mode=0o644)
                os.pwrite(self._held.fileno(), note.model_dump_json(by_alias=True).encode().ljust(_NOTE_BYTES), 0)
                self._written = note

    def _is_news(self, note: _Note) -> bool:
        if not (old := self._written):
            return True
        moved = abs(note.held_bytes - old.held_bytes) >= _NOTABLE_SHARE * note.limit_bytes
        return moved or (old.phase, old.building, old.is_near_limit) != (note.phase, note.building, note.is_near_limit)

    def remove(self) -> None:
        self._has_ended = True
        if self._held:
            self._file.clear()
            self._held.close()
            self._held = None

    def take(self) -> Diagnosis | None:
        """What the last container's note shows, once."""
        with suppress(OSError):  # A live server may hold it.
            self._held = lock(self._file.path, mode=0o644) if self._file.path.exists() else None
        note = self._file.load() if self._held else None
        self.remove()
        self._file.prune_others()
        if not note or note.boot_id != _boot_id() or not note.is_near_limit:
            return None
        cause = f"{size(note.held_bytes)} of the container's {size(note.limit_bytes)} were in use"
        found = Diagnosis(
            Stage.HOST_MEMORY, part=FailureDetail.KILLED, cause=cause, fix=fixes.MORE_RAM, phase=note.phase
        )
        return in_circumstances(found, [LogFact.BUILDING] * note.building, host_limit_bytes=note.limit_bytes)
