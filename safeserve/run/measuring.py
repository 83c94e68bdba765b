"""`plan --measure`: boot vLLM with dummy weights, on a private port, to learn the real budget without a download."""

from pathlib import Path

from safeserve.emulator.weightless import dummy_weights, has_tokenizer
from safeserve.engine.fixed_flags import read_address
from safeserve.engine.vllm_settings import AUTO, VllmSettings
from safeserve.errors import UsageError
from safeserve.planning.launched import Launched
from safeserve.process.server import Launch
from safeserve.remedies.evidence import is_about_gpu_bytes
from safeserve.remedies.types import Remedy
from safeserve.run import saved_profiles, saving
from safeserve.run.containing import why_not_with_dummy_weights
from safeserve.run.launcher import ProcessLauncher, Running
from safeserve.run.loop import GaveUp, Loop
from safeserve.run.session import Session
from safeserve.run.start import permit


def search(session: Session, launcher: ProcessLauncher) -> tuple[Launched, Running | None]:
    """And the launch that worked, now stopped. Raises SafeserveError for a failure that is not about GPU memory."""
    permit(session, session.safe_options.policy)
    # No estimate goes before the launch: what the command does as given is the very thing to be found out.
    permitted = session.permitted
    with launcher.supervising():
        try:
            Loop(launcher, permitted, session.safe_options.policy, permitted).run(session.safe_options.attempts)
        except GaveUp as end:
            if not is_about_gpu_bytes(end.failure.attempt):
                raise
            return Launched(end.history, end.outcome), None
        running = launcher.stop()
    has_our_auto = running.settings.max_model_len == AUTO != permitted.max_model_len
    settings = saving.resolved(running, session.safe_options.min_len) if has_our_auto else running.settings
    return Launched(running.attempts, Remedy(settings, "")), running


def measure(session: Session) -> Launched:
    command = session.invocation.command
    if session.ranks_must_agree or read_address(command).protocol != "http":
        raise UsageError(
            "--measure needs one launcher with an HTTP server; measure from a Ray head or one node instead"
        )
    if why := why_not_with_dummy_weights(command, session.machine.setup, is_isolated=False):
        raise UsageError(f"--measure: {why}")
    flags, folder = dummy_weights(command), Path(command.text("tokenizer") or command.model or "")
    if folder.is_dir() and not has_tokenizer(folder):
        flags["skip-tokenizer-init"] = True

    def launch_for(settings: VllmSettings) -> Launch:
        return session.private_launch(session.invocation.command_for(settings, flags), settings, has_dummy_weights=True)

    session.console.say("measuring: starting vLLM with dummy weights, on a private port")
    session.machine.read_model(use_hub=True)
    launched, running = search(session, ProcessLauncher(session, launch_for=launch_for, smoke=False))
    if running:
        saving.save_measurement(session, running)
        if not saved_profiles.usable(session):
            settings = saving.resolved(running, session.safe_options.min_len)
            saving.save_profile(session, running, settings, " with dummy weights")
    return launched
