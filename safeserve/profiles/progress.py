"""A search in progress, saved so that the next container goes on from where this one was killed."""

import json
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from safeserve.budget.setup import Card
from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import VllmSettings, flag_changes, read_settings
from safeserve.profiles.record import Fingerprint, digest
from safeserve.profiles.saved_file import Saved, SavedFile
from safeserve.profiles.store import Store, stem_of
from safeserve.profiles.stored_attempt import StoredAttempt
from safeserve.profiles.stored_types import Count
from safeserve.remedies.neighbours import NEIGHBOUR_BYTES
from safeserve.remedies.types import Attempt

HOPELESS_SECONDS = 15 * 60
_MOST_ATTEMPTS = 50


class SavedSearch(Saved):
    FOLDER: ClassVar = "progress"
    KEPT_SECONDS: ClassVar = 24 * 3600

    fingerprint: Fingerprint
    free_bytes: Count | None
    history: list[StoredAttempt]
    next_settings: VllmSettings | None = Field(alias="next_knobs")
    verdict: str | None  # why nothing can work, when there are no next settings
    confirmed: bool = True  # False while the verdict may be the work of a process that came and went unseen

    @property
    def attempts(self) -> list[Attempt]:
        return [stored.read() for stored in self.history]

    def digest_of(self, document: dict[str, Any]) -> str:
        return digest(json.dumps([document.get("history"), document.get("next_knobs")], sort_keys=True))

    def check(self) -> None:
        blank = Command.parse([], Release())
        for settings in filter(None, [self.next_settings, *(attempt.settings for attempt in self.history)]):
            read_settings(
                blank.changed(flag_changes(blank, VllmSettings(), settings)), {}
            )  # Raises on what vLLM would refuse.

    def describes(self, fingerprint: Fingerprint, card: Card | None) -> bool:
        if not self.history or self.fingerprint.drift(fingerprint) or (self.free_bytes is None) != (card is None):
            return False
        if card and abs(card.free_bytes - (self.free_bytes or 0)) > NEIGHBOUR_BYTES // 4:
            return False
        # Without NVML nobody knows whether a neighbour has gone, so no verdict is final.
        return bool(self.next_settings or (card and self.age_seconds < HOPELESS_SECONDS))


class ProgressFile:
    def __init__(self, store: Store, fingerprint: Fingerprint) -> None:
        self._file, self._fingerprint = SavedFile(store, SavedSearch, stem_of(fingerprint)), fingerprint

    def load(self, card: Card | None) -> SavedSearch | None:
        """What was saved, if it still describes this machine."""
        saved = self._file.load()
        return saved if saved and saved.describes(self._fingerprint, card) else None

    def save(
        self,
        card: Card | None,
        history: list[Attempt],
        next_settings: VllmSettings | None,
        verdict: str | None,
        confirmed: bool = True,
    ) -> None:
        newest = [replace(one, diagnosis=replace(one.diagnosis, evidence=())) for one in history[-_MOST_ATTEMPTS:]]
        progress = SavedSearch(
            fingerprint=self._fingerprint,
            free_bytes=card.free_bytes if card else None,
            history=list(map(StoredAttempt.of, newest)),
            next_knobs=next_settings,
            verdict=verdict,
            confirmed=confirmed,
        )
        self._file.save(progress)

    def clear(self) -> None:
        self._file.clear()
