"""Each kind of thing that happens in a run.

These classes are also the format of `--safe-events` and of the histories, so their keys are only ever added to. A key
has a default if older histories lack it. The bounds are there so that a damaged line is found when it is read.
"""

from datetime import datetime, timedelta, timezone
from typing import Annotated, Any

from pydantic import AwareDatetime, ConfigDict, Field

from safeserve.profiles.stored_types import Count, StoredModel

# After this long, a new start is no longer taken to be the recovery from a failure.
LONGEST_OUTAGE_SECONDS = 24 * 3600
# Three centuries. Far more could not be shown as a time.
_EPOCH, _LONGEST_SECONDS = datetime.fromtimestamp(0, timezone.utc), 1e10
_Seconds = Annotated[float, Field(ge=0, lt=_LONGEST_SECONDS, strict=True)]


def now() -> datetime:
    return datetime.now(timezone.utc)


class Event(StoredModel):
    """By itself it is a message that is only for people, or a kind that a later release has added."""

    model_config = ConfigDict(extra="allow")

    event: str = ""
    time: AwareDatetime = Field(default_factory=now, gt=_EPOCH, lt=_EPOCH + timedelta(seconds=_LONGEST_SECONDS))
    text: str = ""  # the console's words for it, which are not part of its JSON
    rehearsed: bool = False

    @property
    def details(self) -> dict[str, Any]:
        return self.model_dump(exclude={"event", "time", "text"}, exclude_unset=True)

    def as_json(self) -> dict[str, Any]:
        return {"schema": 1, "event": self.event, "time": self.time.isoformat(timespec="milliseconds"), **self.details}


class StartedEvent(Event):
    event: str = "started"
    job: str  # serve, run, tune, measure or rehearse
    model: str
    command: str
    options: list[str]
    variables: list[str]
    address: str
    pid: int
    host: str
    vllm_version: str | None
    safeserve_version: str
    down_seconds: Annotated[_Seconds, Field(lt=LONGEST_OUTAGE_SECONDS)] | None  # if it takes over an outage


class WarningEvent(Event):
    event: str = "warning"
    message: str


class KilledEvent(Event):
    """The last container was, for host memory."""

    event: str = "killed"
    stage: str
    was_serving: bool


class AttemptEvent(Event):
    event: str = "attempt"
    attempt: int
    settings: dict[str, Any]  # that differ from those typed


class DiagnosisEvent(Event):
    event: str = "diagnosis"
    attempt: int
    stage: str  # or "stall"
    suspect: str | None = None
    evidence: list[str]
    figures: dict[str, Any]
    summary: str
    served_seconds: _Seconds | None  # None unless it was serving
    log: str | None


class ChangeInEvent(StoredModel):
    model_config = ConfigDict(extra="allow")

    flag: str
    old: str
    new: str
    cost: str


class RemedyEvent(Event):
    event: str = "remedy"
    why: str
    changes: list[ChangeInEvent]


class ReadyEvent(Event):
    event: str = "ready"
    attempt: int
    address: str
    degraded: bool
    degraded_because: list[str]
    changed: list[str]
    requested: dict[str, Any]
    served: dict[str, bool | Count | float | str | None]
    profile: str | None
    downtime_seconds: _Seconds | None  # None on the first start


class UnresponsiveEvent(Event):
    """Its time is when the engine began to hang."""

    event: str = "unresponsive"


class ResponsiveEvent(Event):
    event: str = "responsive"


class PreemptionEvent(Event):
    event: str = "preemption"
    preemptions: int


class TunedEvent(Event):
    event: str = "tuned"
    profile: str | None
    served: dict[str, Any]


class FinishedEvent(Event):
    """Every job but `serve` ends by itself."""

    event: str = "finished"
    exit_code: int = 0  # of the command that `safeserve run` ran


class StoppedEvent(Event):
    event: str = "stopped"


class GaveUpEvent(Event):
    event: str = "gave_up"
    exit_code: int
    message: str
    ways_out: list[dict[str, Any]] = Field(default_factory=list)
    next: list[str] | None = None
    secrets: list[str] = Field(default_factory=list)  # the variables that it needs


class VanishedEvent(Event):
    """Never written: a reader adds it to a history that has no last event, and whose process is gone."""

    event: str = "vanished"


LAST_EVENTS = (FinishedEvent, StoppedEvent, GaveUpEvent)
_KINDS = {kind.model_fields["event"].default: kind for kind in Event.__subclasses__()}


def read_event(document: Any) -> Event:
    """Raises ValueError."""
    if not (isinstance(document, dict) and isinstance(name := document.get("event"), str) and "time" in document):
        raise ValueError("it is no event")
    return _KINDS.get(name, Event).model_validate({key: value for key, value in document.items() if key != "schema"})
