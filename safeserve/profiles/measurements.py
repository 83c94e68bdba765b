"""What the last start of a model showed of its memory, kept to correct the estimate for other commands."""

import os
import time
from typing import Literal

from pydantic import Field, ValidationError

from safeserve.engine.knobs import Knobs
from safeserve.files import read_json, reason, require_plain_file, write_atomically
from safeserve.preflight.machine import Machine
from safeserve.profiles.record import Fingerprint, Strict, digest, first_problem
from safeserve.profiles.store import Store, prune
from safeserve.remedies.types import Attempt, Policy
from safeserve.units import GIB

# Drivers and libraries change without a new release of vLLM, so an old measurement is no better than the estimate.
_LIFETIME_SECONDS = 30 * 24 * 3600


class Measurement(Strict):
    format: Literal[1] = Field(alias="schema")
    saved_at: float
    start: Attempt
    sha256: str  # of the start


class MeasurementFile:
    """One for each model, card, release and set of the flags that bear on memory and are not knobs."""

    def __init__(self, store: Store, machine: Machine) -> None:
        made_for, setup = Fingerprint.of(machine, Knobs(), Policy()), machine.setup
        card = setup.card and round(setup.card.total_bytes / GIB)
        unmodelled = [made_for.flags.get(name) for name in (*setup.options.unmodelled, "--hf-overrides")]
        key = (made_for.model, made_for.model_digest, card, setup.generation, made_for.vllm_version)
        # Without NVML nothing shows whether the next start has the same card, or the same neighbours.
        self._store, self._applies = store, bool(card)
        self._path = store.folder / "measurements" / f"{digest(ascii((key, setup.options, unmodelled)))[:20]}.json"

    def load(self) -> list[Attempt]:
        if not self._applies:
            return []
        try:
            require_plain_file(self._path)
            saved = Measurement.model_validate(read_json(self._path))
            if saved.sha256 != _digest(saved.start):
                raise ValueError("it has changed since it was written")
        except (OSError, ValueError) as error:
            if os.path.lexists(self._path):
                why = first_problem(error) if isinstance(error, ValidationError) else reason(error)
                self._store.ignore(self._path, f"cannot read {self._path}: {why}")
            return []
        return [saved.start] if 0 <= time.time() - saved.saved_at < _LIFETIME_SECONDS else []

    def save(self, start: Attempt) -> None:
        if not self._applies:
            return
        measurement = Measurement(schema=1, saved_at=time.time(), start=start, sha256=_digest(start))
        with self._store.writing("measurements"):
            write_atomically(self._path, measurement.model_dump_json(by_alias=True))
            prune(self._path.parent, "*", _LIFETIME_SECONDS)


def _digest(start: Attempt) -> str:
    """Of what later releases, which may add knobs, will read the same."""
    knobs = {name: getattr(start.knobs, name) for name in Knobs().differences(start.knobs)}
    return digest(ascii((knobs, sorted((name, float(value)) for name, value in start.diagnosis.figures.items()))))
