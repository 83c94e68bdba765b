"""A command that fails by itself, the machine that it meets, and a series of launches there."""

import shlex
from dataclasses import dataclass, field

from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.units import GIB
from tests.rigs import official
from tests.rigs.runnable_models import write_runnable_model

from . import recordings
from .launches import Launch

# vLLM's defaults for batched tokens and sequences. The larger ones are for GPUs of 70 GiB and more, except the A100.
DEFAULT_LIMITS, LARGE_DEFAULT_LIMITS = (2048, 256), (8192, 1024)


@dataclass(frozen=True)
class Situation:
    name: str
    model: str  # in tests/rigs/runnable_models.py
    card: str
    typed: str
    # The expert's answer, found by trial: the smallest change that serves and holds the load, in the launch after the
    # typed one. Utilization goes in steps of 0.01, a cache in steps of 0.1 GB, and limits in halves.
    answer: str
    stage: str  # at which it fails, model-labelled
    too_little: str | None = None  # the next smaller change, which fails. "" is the typed command again.
    load: str = "long_prompt"
    release: str = "0.35.0"
    count: int = 1
    warm: bool = False  # whether the typed command has been compiled on this machine before
    neighbour_gib: float = 0
    desktop: bool = False
    arriving_gib: float = 0
    allow: str = ""  # what the user permits, as --safe-allow spells it

    def words(self, change=""):
        return shlex.split(f"{self.typed} {change}")

    def command(self, words):
        return Command.parse(["model", *words], Release.parse(self.release))

    def batch_limits(self, words):
        """The most tokens and sequences in a step."""
        card, command = official.cards(self.card).kind, self.command(words)
        is_large = card.total_bytes >= 70 * GIB and "A100" not in card.name
        tokens, sequences = LARGE_DEFAULT_LIMITS if is_large else DEFAULT_LIMITS
        tokens = command.text("max-num-scheduled-tokens") or command.text("max-num-batched-tokens") or tokens
        sequences = command.text("max-num-active-seqs") or command.text("max-num-seqs") or sequences
        return int(tokens), min(int(tokens), int(sequences))

    def settings(self, words):
        """Each flag's words, whatever their order and repeats. Where the server listens is no setting."""
        flags = self.command(words).effective()
        spelled = {name: (entries[0].flag.negated, entries[0].values) for name, entries in sorted(flags.items())}
        return {
            name: (f"--no-{name}" if negated else f"--{name}", *values)
            for name, (negated, values) in spelled.items()
            if name not in ("host", "port")
        }


def model_folder(name):
    """Its path is part of vLLM's compile key, so it stays in one place."""
    return recordings.folder() / "models" / name


def write_models(situations):
    for name in {situation.model for situation in situations}:
        write_runnable_model(model_folder(name).parent, name)


@dataclass
class Step:
    words: list
    variables: dict
    recording: recordings.Recording


@dataclass
class Series:
    """Launches on one machine. Each finds what the earlier ones compiled, and a neighbour that has arrived stays."""

    situation: Situation
    steps: list = field(default_factory=list)

    @property
    def arrived_bytes(self):
        return sum(step.recording.arrived_bytes for step in self.steps)

    def _launch(self, words, variables):
        where = self.situation
        return Launch(
            where.release,
            where.card,
            str(model_folder(where.model)),
            tuple(word for flag in where.settings(words).values() for word in flag),
            tuple(sorted(variables.items())),
            where.count,
            neighbour_gib=where.neighbour_gib + self.arrived_bytes / GIB,
            desktop=where.desktop,
            arriving_gib=0 if self.arrived_bytes else where.arriving_gib,
            load=where.load,
        )

    def launch(self, words, variables=None):
        keys = {key for step in self.steps for key in step.recording.compile_keys}
        if self.situation.warm:
            keys |= recordings.play(Series(self.situation)._launch(self.situation.words(), {})).compile_keys
        recording = recordings.play(self._launch(words, variables or {}), keys)
        self.steps.append(Step(list(words), variables or {}, recording))
        return recording
