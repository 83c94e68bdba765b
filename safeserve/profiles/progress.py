"""A search in progress, saved so that the next container goes on from where this one was killed."""

import json
import os
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, ValidationError

from safeserve.budget.setup import Card
from safeserve.engine.command import Command
from safeserve.engine.knobs import Knobs, flag_changes, read_knobs
from safeserve.engine.release import Release
from safeserve.errors import UsageError
from safeserve.files import read_json, reason, require_plain_file, write_atomically
from safeserve.profiles.record import Count, Fingerprint, Strict, digest, first_problem
from safeserve.profiles.store import Store, prune
from safeserve.remedies.card_evidence import NEIGHBOUR_BYTES
from safeserve.remedies.types import Attempt

HOPELESS_SECONDS = 15 * 60
RESUME_SECONDS = 24 * 3600
_MOST_ATTEMPTS = 50


class Progress(Strict):
    format: Literal[1] = Field(alias="schema")
    saved_at: float
    fingerprint: Fingerprint
    free_bytes: Count | None
    history: list[Attempt]
    next_knobs: Knobs | None
    verdict: str | None  # why nothing can work, when there are no next knobs
    confirmed: bool = True  # False while the verdict may be the work of a process that came and went unseen
    sha256: str | None = None  # of the history and the next knobs


def _digest(document: dict[str, Any]) -> str:
    return digest(json.dumps([document.get("history"), document.get("next_knobs")], sort_keys=True))


class ProgressFile:
    def __init__(self, store: Store, fingerprint: Fingerprint) -> None:
        self._store, self._fingerprint, self._path = store, fingerprint, store.progress_path(fingerprint)

    def _read(self) -> Progress:
        require_plain_file(self._path)
        document = read_json(self._path)
        saved = Progress.model_validate(document)
        if saved.sha256 not in (None, _digest(document)):
            raise ValueError("it has changed since it was written")
        blank = Command.parse([], Release())
        for knobs in filter(None, [saved.next_knobs, *(attempt.knobs for attempt in saved.history)]):
            read_knobs(blank.changed(flag_changes(blank, Knobs(), knobs)), {})  # Raises on what vLLM would refuse.
        return saved

    def load(self, card: Card | None) -> Progress | None:
        """What was saved, if it still describes this machine."""
        try:
            saved = self._read()
        except (OSError, ValueError, UsageError) as error:
            if os.path.lexists(self._path):
                why = first_problem(error) if isinstance(error, ValidationError) else reason(error)
                self._store.ignore(self._path, f"cannot read {self._path}: {why}")
            return None
        if saved.fingerprint.drift(self._fingerprint) or (saved.free_bytes is None) != (card is None):
            return None
        if card and abs(card.free_bytes - (saved.free_bytes or 0)) > (NEIGHBOUR_BYTES // 4):
            return None
        # Without NVML nobody knows whether a neighbour has gone, so no verdict is final.
        lifetime = RESUME_SECONDS if saved.next_knobs else HOPELESS_SECONDS if card else 0
        return saved if 0 <= time.time() - saved.saved_at < lifetime and saved.history else None

    def save(
        self,
        card: Card | None,
        history: list[Attempt],
        next_knobs: Knobs | None,
        verdict: str | None,
        confirmed: bool = True,
    ) -> None:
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
            confirmed=confirmed,
        )
        document = progress.model_dump(mode="json", by_alias=True)
        with self._store.writing("progress"):
            write_atomically(self._path, json.dumps(document | {"sha256": _digest(document)}))
            prune(self._path.parent, "*", RESUME_SECONDS)

    def clear(self) -> None:
        with suppress(OSError):
            self._path.unlink()
