"""What the last start of a model showed of its memory, kept to correct the estimate for other commands."""

from typing import Any, ClassVar

from safeserve.budget.policy import Policy
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.preflight.machine import Machine
from safeserve.profiles.record import Fingerprint, digest
from safeserve.profiles.saved_file import Saved, SavedFile
from safeserve.profiles.store import Store
from safeserve.profiles.stored_attempt import StoredAttempt
from safeserve.remedies.types import Attempt
from safeserve.units import GIB


class Measurement(Saved):
    FOLDER: ClassVar = "measurements"
    # Drivers and libraries change without a new release of vLLM, so an old measurement is no better than the estimate.
    KEPT_SECONDS: ClassVar = 30 * 24 * 3600

    start: StoredAttempt

    def digest_of(self, document: dict[str, Any]) -> str:
        """Of what later releases, which may add settings, will read the same."""
        settings = {
            name: getattr(self.start.settings, name) for name in VllmSettings().differences(self.start.settings)
        }
        figures = sorted((name, float(value)) for name, value in self.start.diagnosis.figures.items())
        return digest(ascii((settings, figures)))


class MeasurementFile:
    """One for each model, GPU, release and set of the flags that bear on memory and are not settings."""

    def __init__(self, store: Store, machine: Machine) -> None:
        made_for, setup = Fingerprint.of(machine, VllmSettings(), Policy()), machine.setup
        card = setup.card and round(setup.card.total_bytes / GIB)
        unmodelled = [made_for.flags.get(name) for name in (*setup.fixed_flags.unmodelled, "--hf-overrides")]
        key = (made_for.model, made_for.model_digest, card, setup.generation, made_for.vllm_version)
        unmodelled += [name for name in ("aot_compile", "flashinfer_sampler") if not getattr(setup.fixed_flags, name)]
        # Without NVML nothing shows whether the next start has the same GPU, or the same neighbours.
        self._applies = bool(card)
        self._file = SavedFile(store, Measurement, digest(ascii((key, setup.fixed_flags, unmodelled)))[:20])

    def load(self) -> list[Attempt]:
        saved = self._file.load() if self._applies else None
        return [saved.start.read()] if saved else []

    def save(self, start: Attempt) -> None:
        if self._applies:
            self._file.save(Measurement(start=StoredAttempt.of(start)))
