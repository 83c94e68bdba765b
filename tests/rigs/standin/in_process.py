"""safeserve's retry loop, launching on the stand-in's ledger in this process."""

from typing import NamedTuple

from safeserve.budget.setup import Card, Model, Setup
from safeserve.budget.shape import read_shape
from safeserve.diagnosis.reader import LogReader
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import read_fixed_flags
from safeserve.engine.release import Release
from safeserve.engine.vllm_settings import flag_changes, read_settings
from safeserve.planning.first_launch import forecast
from safeserve.remedies.types import Attempt, NoRemedy, Outcome
from safeserve.run.loop import Failed, GaveUp, Loop
from safeserve.safe_options import read_safe_options
from tests.rigs.standin import arguments, narration
from tests.rigs.standin.ledger import GIB, Start


class Result(NamedTuple):
    launches: int
    start: Start | None = None  # that served


class Served(Exception):
    """The server has survived its load, which ends the loop as a stop would."""


class LedgerLauncher:
    pause_seconds = 0

    def __init__(self, case, command, trace):
        self.case, self.command, self.trace, self.launches = case, command, trace, []
        world, model = case.world, Model(read_shape(case.model))
        free = int((world.gib - world.neighbour_gib) * GIB)
        card = Card("GPU", world.gib * GIB, free, not world.neighbour_gib, usable_count=world.count)
        self.setup = Setup(command.release, read_fixed_flags(command, {}), card if case.nvml else None, model)
        self.asked = read_settings(command, {})

    def attempt(self, lines=(), **fields):
        reader = LogReader()
        reader.feed("\n".join([*self.lines, *lines]).replace("\r", "\n"))
        return Attempt(self.settings, reader.diagnosis(), self.setup.card, **fields)

    def launch(self, settings, history, rejection_check):
        words = self.command.changed(flag_changes(self.command, self.asked, settings)).words
        self.settings = settings
        self.launches.append(arguments.flags_of(arguments.parse(words, self.case.world)))
        self.trace(f"launch {len(self.launches)}: {' '.join(words[1:])}")
        start = self.start = self.case.last_start(self.launches)
        if start.flags.tensor_parallel > self.case.world.count:
            self.lines = [narration.too_few_gpus(self.case.world, start.flags)]
            raise Failed(self.attempt())
        self.lines = list(narration.progress(start))
        if objected := rejection_check(self.attempt(), not start.failure):
            raise Failed(Attempt(settings, objected, self.setup.card))
        if failure := start.failure or start.step_failure(len("Hello")):
            raise Failed(self.attempt(narration.failure_lines(start, failure)))
        return self.attempt()

    def serve(self):
        start = self.start
        if failure := start.step_failure(start.length - 1):
            died = self.attempt(
                narration.failure_lines(start, failure), outcome=Outcome.WENT_DOWN, served_length=start.length
            )
            raise Failed(died, served_seconds=0)
        self.trace(f"  serves {start.length} tokens from a cache of {start.cache_tokens}")
        raise Served

    def retrying(self, history, remedy):
        self.trace(f"  {history[-1].diagnosis.summary()}\n  {remedy.why}")


def in_process(case, trace=lambda _: None):
    safe_options, words = read_safe_options(case.words)
    launcher = LedgerLauncher(case, Command.parse(["model", *words], Release.parse(case.world.version)), trace)
    first = forecast(launcher.setup, launcher.asked, safe_options.policy)
    if isinstance(first.outcome, NoRemedy):
        trace(f"refused: {first.outcome.reason}")
        return Result(0)
    settings = first.outcome.settings if first.outcome else launcher.asked
    loop = Loop(launcher, launcher.asked, safe_options.policy, settings, [first.failure] if first.failure else [])
    try:
        loop.run(safe_options.attempts, launcher.serve, safe_options.restarts)
    except GaveUp as end:
        trace(f"  {end.failure.attempt.diagnosis.summary()}; gave up: {end.because or end.outcome.reason}")
        return Result(len(launcher.launches))
    except Served:
        return Result(len(launcher.launches), launcher.start)
