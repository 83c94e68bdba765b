"""`plan --measure`: boot vLLM with dummy weights, on a private port, to learn the real budget without a download."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safeserve.engine.command import Command, Value
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.knobs import Knobs
from safeserve.errors import UsageError
from safeserve.process.server import Launch
from safeserve.remedies.guesses import is_about_gpu_bytes
from safeserve.remedies.types import Attempt, DeadEnd, Remedy
from safeserve.run import saved_profiles, saving
from safeserve.run.launcher import ProcessLauncher
from safeserve.run.loop import GaveUp, Loop
from safeserve.run.session import Session
from safeserve.run.start import permit
from safeserve.run.tuning import private_address

CAVEAT = "Dummy weights cannot show the peak of loading a real checkpoint, the host's RAM, or what real requests take."
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")


@dataclass(frozen=True)
class Measured:
    attempts: Sequence[Attempt]
    outcome: Remedy | DeadEnd  # the settings that started or are next to try, or why there are none


def _without_weights(command: Command) -> dict[str, Value]:
    """These flags are added to a launch alone. They never join the knobs, from which profiles and commands are made."""
    flags: dict[str, Value] = {"load-format": "dummy", **private_address(command)}
    if command.given("model-loader-extra-config"):
        flags["model-loader-extra-config"] = {}  # The dummy loader refuses any.
    folder = Path(command.text("tokenizer") or command.model or "")
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        flags["skip-tokenizer-init"] = True
    return flags


def measure(session: Session) -> Measured:
    """Raises SafeserveError if vLLM fails for another reason than GPU memory."""
    if session.ranks_must_agree or read_address(session.invocation.command).protocol != "http":
        raise UsageError(
            "--measure needs one launcher with an HTTP server; measure from a Ray head or one node instead"
        )

    def launch_for(knobs: Knobs) -> Launch:
        return session.launch_for(knobs, _without_weights(session.invocation.command))

    session.console.say("measuring: starting vLLM with dummy weights, on a private port")
    session.machine.read_model(use_hub=True)
    permit(session)
    # No estimate goes before the launch: what the command does as given is the very thing to be found out.
    launcher, asked = ProcessLauncher(session, launch_for=launch_for, smoke=False), session.permitted
    with launcher.supervising():
        try:
            Loop(launcher, asked, session.settings.policy, asked).run(session.settings.attempts)
        except GaveUp as end:
            if not is_about_gpu_bytes(end.failure.attempt) or end.failure.stalled:
                raise
            return Measured(end.history, end.outcome)
        running = launcher.stop()
    knobs = saving.resolved(running, session.settings.min_len)
    saving.save_measurement(session, running)
    if not saved_profiles.usable(session):
        saving.save_profile(session, running, knobs, " with dummy weights")
    return Measured(running.attempts, Remedy(running.knobs if running.knobs == asked else knobs, ""))
