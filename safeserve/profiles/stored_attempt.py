"""An attempt in format 1, as progress and measurements hold it. Its keys are only ever added to."""

from pydantic import Field

from safeserve.budget.setup import Card
from safeserve.diagnosis.stages import Diagnosis, FailureDetail, LogFact, Phase, Stage
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.profiles.stored_types import StoredModel
from safeserve.remedies.types import Attempt, Outcome

_SIGNS = {sign.value: sign for sign in LogFact}


class StoredDiagnosis(StoredModel):
    stage: Stage
    figures: dict[str, float] = Field(default_factory=dict)  # and the signs
    evidence: tuple[str, ...] = ()
    part: FailureDetail = FailureDetail.NONE
    cause: str = ""
    fix: str = ""
    phase: Phase = Phase.UNKNOWN
    site: str = ""

    @classmethod
    def of(cls, found: Diagnosis) -> "StoredDiagnosis":
        return cls.model_validate(vars(found) | {"figures": found.figures_and_signs})

    def read(self) -> Diagnosis:
        figures = {name: value for name, value in self.figures.items() if name not in _SIGNS}
        signs = frozenset(sign for name, sign in _SIGNS.items() if name in self.figures)
        return Diagnosis(
            self.stage, figures, self.evidence, self.part, self.cause, self.fix, self.phase, self.site, signs
        )


class StoredAttempt(StoredModel):
    settings: VllmSettings = Field(alias="knobs")
    diagnosis: StoredDiagnosis
    card: Card | None = None
    served_length: int | None = None
    predicted: bool = False
    came_up: bool = False
    held_load: bool = False

    @classmethod
    def of(cls, attempt: Attempt) -> "StoredAttempt":
        values = {name: getattr(attempt, name) for name in cls.model_fields}
        return cls.model_validate(values | {"diagnosis": StoredDiagnosis.of(attempt.diagnosis)})

    @property
    def _outcome(self) -> Outcome:
        if self.predicted:
            return Outcome.PREDICTED
        if not self.came_up:
            return Outcome.FAILED
        if self.diagnosis.stage is not Stage.NONE:
            return Outcome.WENT_DOWN
        return Outcome.HELD_LOAD if self.held_load else Outcome.CAME_UP

    def read(self) -> Attempt:
        return Attempt(self.settings, self.diagnosis.read(), self.card, self._outcome, self.served_length)
