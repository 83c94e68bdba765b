"""What goes into the choice of a remedy, and what comes out."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from safeserve.budget.cache import Workload
from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import Diagnosis
from safeserve.engine.vllm_settings import FLAGS, VllmSettings
from safeserve.errors import Suggestion
from safeserve.units import ceil_div, parse_size

ALL_FLAGS = "all"  # as a value of --safe-lock


@dataclass(frozen=True)
class MemoryLimit:
    """`--safe-memory`. With none of its fields set, a server may take all of each card."""

    text: str = field(default="all", compare=False)  # as typed
    is_needed: bool = False
    size_bytes: int = 0
    share: float = 0

    @classmethod
    def parse(cls, typed: str) -> "MemoryLimit":
        """Raises ValueError."""
        text = typed.strip().lower()
        if text in ("all", "needed"):
            return cls(text, is_needed=text == "needed")
        if re.fullmatch(r"\d{1,3}(\.\d{1,9})?%", text) and 0 < (share := float(text[:-1]) / 100) <= 1:
            return cls(text, share=share)
        # A bare number could be meant as a size, a percentage or a utilization.
        if text[-1:].isalpha() and (amount := parse_size(text)):
            return cls(typed.strip(), size_bytes=amount)
        raise ValueError("give all, needed, a size such as 6GiB, or a share such as 25%")

    def bytes_of(self, card: Card | None) -> float:
        """Zero where there is no such figure."""
        return self.size_bytes or (self.share * card.total_bytes if card else 0)


@dataclass(frozen=True)
class Policy:
    """The user's limits on what a remedy may do."""

    min_len: int = 2048
    concurrency: int | None = None
    locked: frozenset[str] = frozenset()  # flag names
    allowed: frozenset[str] = frozenset()
    min_seqs: int = 8
    min_len_is_typed: bool = False  # then it also binds a `--max-model-len auto` that the user typed
    memory: MemoryLimit = MemoryLimit()
    host_reserve_bytes: int | None = None  # None for the default share
    typical_len: int | None = None
    prefer: str | None = None

    @property
    def least_length(self) -> int:
        """A context below the typical length would turn the workload's own requests away."""
        return max(self.min_len, self.typical_len or 0)

    def workload(self, setup: Setup) -> Workload:
        return Workload(ceil_div(self.concurrency or 1, setup.fixed_flags.data_parallel), self.typical_len)

    def locks(self, setting: str) -> bool:
        return self.locks_flag(*FLAGS[setting] or (setting,))

    def locks_flag(self, *flags: str) -> bool:
        return not self.locked.isdisjoint((ALL_FLAGS, *flags))


class Outcome(Enum):
    """How far an attempt came. Its diagnosis says why it came no further."""

    PREDICTED = auto()  # It was never launched, since the budget shows how it would end.
    FAILED = auto()  # while starting, or safeserve rejected the cache or context that it was about to serve
    STALLED = auto()
    WENT_DOWN = auto()  # under load or while serving
    CAME_UP = auto()
    HELD_LOAD = auto()


@dataclass(frozen=True)
class Attempt:
    """One launch, and what became of it."""

    settings: VllmSettings
    diagnosis: Diagnosis
    card: Card | None = None  # as NVML showed it just before the launch
    outcome: Outcome = Outcome.FAILED
    served_length: int | None = None  # the context that clients were given, if any were

    @classmethod
    def foreseen(cls, setup: Setup, settings: VllmSettings, diagnosis: Diagnosis) -> "Attempt":
        return cls(settings, diagnosis, setup.card, Outcome.PREDICTED)

    @property
    def predicted(self) -> bool:
        return self.outcome is Outcome.PREDICTED

    @property
    def stalled(self) -> bool:
        return self.outcome is Outcome.STALLED

    @property
    def came_up(self) -> bool:
        return self.outcome in (Outcome.WENT_DOWN, Outcome.CAME_UP, Outcome.HELD_LOAD)

    @property
    def held_load(self) -> bool:
        return self.outcome is Outcome.HELD_LOAD


@dataclass(frozen=True)
class Change:
    knob: str  # the field of `VllmSettings`, under its key in JSON
    flag: str
    old: str
    new: str
    cost: str
    # The same two for a program. They are None for a value that is a word, such as `auto`, `default` or `fp8`.
    old_value: float | bool | None
    new_value: float | bool | None

    def __str__(self) -> str:
        return f"{self.flag} {self.old} -> {self.new}   {self.cost}"


@dataclass(frozen=True)
class Remedy:
    settings: VllmSettings
    why: str
    changes: tuple[Change, ...] = ()  # none when the same launch is worth repeating
    withdraws: bool = False  # it takes back a change that vLLM did not accept
    chance: float = 1  # that it works, as far as the search can tell
    ways_out: tuple[Suggestion, ...] = ()  # for a restart that changes nothing, and so may fail again: what would help


@dataclass(frozen=True)
class NoRemedy:
    reason: str
    ways_out: tuple[Suggestion, ...] = ()
