"""safeserve in one situation: as real processes, or with only its deciding code for quick comparisons."""

import json
import re
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from safeserve.budget.setup import Card, Model, Setup
from safeserve.budget.shape import read_shape
from safeserve.diagnosis.reader import LogReader
from safeserve.engine.command import Command
from safeserve.engine.fixed_flags import read_fixed_flags
from safeserve.engine.knobs import flag_changes, read_knobs
from safeserve.engine.release import Release
from safeserve.remedies.acceptance import shortfall_in_log, surplus_in_log
from safeserve.remedies.choose import choose
from safeserve.remedies.first_launch import forecast
from safeserve.remedies.types import Attempt, DeadEnd
from safeserve.settings import read_settings
from tests.rigs.harness import Rig, wait_for
from tests.rigs.nvml import StubGpu
from tests.rigs.standin import arguments, narration
from tests.rigs.standin.ledger import GIB

from .alternatives import Result
from .situations import words_of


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
            if rig.complete([7] * (min(rig.context(), 20000) - 1)) == 200:
                run.stop()
                return True


def as_processes(situation, nvml_library):
    world = situation.world
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), nvml_library)
        rig.world(**asdict(world))
        if nvml_library:
            holders = [(1, world.neighbour_gib, False)] if world.neighbour_gib else []
            rig.gpus(*[StubGpu(world.gib, world.neighbour_gib, holders=holders)] * world.count)
        try:
            run = rig.serve(rig.model(situation.shape), *words_of(situation.flags), *situation.safe_words)
            served = drive(rig, run)
            contexts = re.findall(r"is serving on .* context ([\d,]+)", run.said) or ["0"]
            launches = rig.launches
        finally:
            rig.close()
    flags = arguments.flags_of(arguments.parse(launches[-1]["argv"][1:], world)) if served else None
    return Result(len(launches), flags, int(contexts[0].replace(",", "")))


def _diagnosed(lines):
    reader = LogReader()
    reader.feed("\n".join(lines).replace("\r", "\n"))
    return reader.diagnosis()


def in_process(situation, nvml, trace=lambda *_: None):
    world, (settings, _) = situation.world, read_settings(situation.safe_words)
    command = Command.parse(["model", *words_of(situation.flags)], Release.parse(world.version))
    free = int((world.gib - world.neighbour_gib) * GIB)
    card = Card("GPU", world.gib * GIB, free, not world.neighbour_gib, usable_count=world.count) if nvml else None
    setup = Setup(command.release, read_fixed_flags(command, {}), card, Model(read_shape(situation.model)))
    asked, policy = read_knobs(command, {}), settings.policy
    expected = forecast(setup, asked, policy)
    history, outcome = [expected.failure] if expected.failure else [], expected.outcome
    launches, promised, left, restarts = 0, 0, settings.attempts, settings.restarts
    while not isinstance(outcome, DeadEnd) and left and restarts >= 0:
        knobs = outcome.knobs if outcome else asked
        words = command.changed(flag_changes(command, asked, knobs)).words
        flags = arguments.flags_of(arguments.parse(words, world))
        start, launches, left = situation.start(flags), launches + 1, left - 1
        lines, served_length = list(narration.progress(start)), None
        failure = start.failure or start.step_failure(start.length - 1)
        seen = _diagnosed(lines)
        found = shortfall_in_log(policy, asked, knobs, seen)
        if not found and not start.failure:
            found = surplus_in_log(setup, asked, policy, [*history, Attempt(knobs, seen, card)], left)
        if flags.tensor_parallel > world.count:
            found = _diagnosed([narration.too_few_gpus(world, flags)])
        elif not found and not failure:
            trace(json.dumps(words[1:]), f"serves {start.length} tokens from a cache of {start.cache_tokens}")
            return Result(launches, flags)
        elif not found:
            found = _diagnosed([*lines, *narration.failure_lines(start, failure)])
            if not start.failure:
                served_length = promised = start.length
                left, restarts = settings.attempts, restarts - 1
        trace(json.dumps(words[1:]), found.summary())
        history.append(Attempt(knobs, found, card, served_length))
        outcome = choose(setup, asked, policy, history)
    trace("gave up", outcome.reason if isinstance(outcome, DeadEnd) else "out of attempts")
    return Result(launches, None, promised)
