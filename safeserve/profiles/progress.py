"""A search in progress, saved so that the next container goes on from where this one was killed."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from pydantic import Field

from safeserve.budget.setup import Card
from safeserve.engine.knobs import Knobs
from safeserve.files import read_json, write_atomically
from safeserve.profiles.record import Fingerprint, Strict
from safeserve.profiles.store import Store
from safeserve.remedies.evidence import NEIGHBOUR_BYTES
from safeserve.remedies.types import Attempt

HOPELESS_SECONDS = 15 * 60
RESUME_SECONDS = 24 * 3600
_MOST_ATTEMPTS = 50


class Progress(Strict):
    format: Literal[1] = Field(alias="schema")
    saved_at: float
    fingerprint: Fingerprint
    free_bytes: int | None
    history: list[Attempt]
    next_knobs: Knobs | None
    verdict: str | None  # why nothing can work, when there are no next knobs


class ProgressFile:
    def __init__(self, store: Store, fingerprint: Fingerprint) -> None:
        self._store, self._fingerprint, self._path = store, fingerprint, store.progress_path(fingerprint)

    def load(self, card: Card | None) -> Progress | None:
        """What was saved, if it still describes this machine."""
        try:
            document = read_json(self._path)
            saved = Progress.model_validate(document)
        except (OSError, ValueError):
            return None
        if saved.fingerprint.drift(self._fingerprint) or (saved.free_bytes is None) != (card is None):
            return None
        if card and abs(card.free_bytes - (saved.free_bytes or 0)) > (NEIGHBOUR_BYTES // 4):
            return None
        # Without NVML nobody knows whether a neighbour has gone, so no verdict is final.
        lifetime = RESUME_SECONDS if saved.next_knobs else HOPELESS_SECONDS if card else 0
        return saved if 0 <= time.time() - saved.saved_at < lifetime and saved.history else None

    def save(self, card: Card | None, history: list[Attempt], next_knobs: Knobs | None, verdict: str | None) -> None:
        progress = Progress(
            schema=1,
            saved_at=time.time(),
            fingerprint=self._fingerprint,
            free_bytes=card.free_bytes if card else None,
            history=[replace(attempt, diagnosis=replace(attempt.diagnosis, evidence=())) for attempt in history][
                -_MOST_ATTEMPTS:
            ],
            next_knobs=next_knobs,
            verdict=verdict,
        )
        with self._store.writing("progress"):
            write_atomically(self._path, progress.model_dump_json(by_alias=True))

    def clear(self) -> None:
        with suppress(OSError):
            self._path.unlink()
