"""safeserve in one situation: as real processes, or with its retry loop launching on the ledger in this process."""

import re
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import asdict, replace
from io import BytesIO
from pathlib import Path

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
from tests.rigs.harness import ROOT, Rig, wait_for
from tests.rigs.nvml import StubGpu
from tests.rigs.standin import arguments, narration
from tests.rigs.standin.ledger import GIB

from .rivals import Result


def drive(rig, run):
    """Send each server that comes up a prompt of its full length, until one survives. Returns whether one did."""
    servers = 0
    while True:
        wait_for(lambda n=servers: run.process.poll() is not None or run.err.count("same without") > n, rig.patience)
        if run.process.poll() is not None:
            assert run.wait() in (3, 4), run.err[-3000:]
            return False
        servers += 1
        with suppress(ValueError):
            if rig.complete("x" * (rig.context() - 1)) == 200:
                run.stop()
                return True


def check_out(commit, folder):
    """The package as it was at a commit, for `as_processes`."""
    archive = subprocess.run(["git", "archive", commit, "safeserve"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(folder)
    return folder


def as_processes(case, nvml_library, source=ROOT):
    world = case.world
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), nvml_library)
        rig.world(**asdict(world) | {"behaviour": {"ran_before": [asdict(case.flags)] * world.compiled_before}})
        rig.patience = 120
        if case.nvml:
            holders = [(1, world.neighbour_gib, False)] if world.neighbour_gib else []
            rig.gpus(*[StubGpu(world.gib, world.neighbour_gib, holders=holders)] * world.count)
        try:
            words = [sys.executable, "-m", "safeserve", rig.model(case.shape), *case.words, *rig.address]
            run = rig.spawn(*words, env={"PYTHONPATH": str(source)})
            served, launches = drive(rig, run), rig.launches
            promised = re.search(r"is serving on .* context ([\d,]+)", run.said)
        finally:
            rig.close()
    flags = [arguments.flags_of(arguments.parse(launch["argv"][1:], world)) for launch in launches]
    start = case.last_start(flags) if served else None
    assert not start or start.serves, f"the stand-in and its replay disagree for seed {world.seed}"
    return Result(len(launches), start, int(promised[1].replace(",", "")) if promised else 0)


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
        self.trace(f"  {history[-1].diagnosis.summary()}\n  {remedy.why} (chance {remedy.chance:.2f})")


def with_shorter_restarts(case):
    """Like the rivals, it may shorten a context that clients have been given."""
    return in_process(case, also_allows="shorter-context")


def in_process(case, trace=lambda _: None, also_allows=""):
    allows = ",".join(filter(None, [case.allows, also_allows]))
    safe_options, words = read_safe_options(replace(case, allows=allows).words)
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
        return Result(len(launcher.launches), None, max(attempt.served_length or 0 for attempt in end.history))
    except Served:
        return Result(len(launcher.launches), launcher.start)
