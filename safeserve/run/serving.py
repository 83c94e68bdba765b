"""The main job: find settings that serve, save them, and recover if memory runs out later."""

import time
from typing import NoReturn

from safeserve.probes.health import HealthWatch
from safeserve.process.server import Ended
from safeserve.profiles.progress import ProgressFile
from safeserve.profiles.store import Profile
from safeserve.run import saving
from safeserve.run.announcing import announce
from safeserve.run.intent import intent_of
from safeserve.run.killed import start_after_a_kill
from safeserve.run.launcher import ProcessLauncher
from safeserve.run.loop import Loop
from safeserve.run.session import Session, Start

# While vLLM serves, signals and its exit wake the main thread at once, so it need hardly wake by itself.
_TICK_SECONDS = 5
_TUNE_AGAIN = "The server counts as degraded until you run `safeserve tune` again or remove that profile"


def _named_as_it_was_saved(session: Session) -> Profile | None:
    """The profile that the user named, if neither an edit nor a flag has changed its settings."""
    named = session.invocation.profile
    harmless = ("", "config", "host", "port", "uds", "api-key", "hf-token", "served-model-name")
    retyped = any(entry.name not in harmless for entry in session.invocation.command.typed)
    return named if named and named.record and not (named.edited or retyped) else None


def _is_proved_here(session: Session) -> bool:
    """Whether the profile that the user named was stressed on this machine, with these settings."""
    named = _named_as_it_was_saved(session)
    return bool(named and named.record and named.stressed and not named.record.drift_of_machine(session.fingerprint))


def _start(session: Session) -> Start:
    session.check_port()
    session.take_turn()
    needs_stress = session.settings.verify == "stress" and not _is_proved_here(session)
    if not needs_stress and (resumed := session.resume()):
        return resumed
    profile = session.saved_profile(stressed=needs_stress)
    if needs_stress and not profile:
        from safeserve.run.tuning import tune

        session.console.say("no stressed profile matches, so tuning comes first, on a private port")
        return tune(session, None)
    session.check_machine(use_hub=not profile)
    return (profile and session.start_from(profile)) or session.first_launch()


def serve(session: Session) -> None:
    """Ends with Stopped or SafeserveError."""
    settings, start = session.settings, start_after_a_kill(session, _start)
    intent = intent_of(session, start)
    if intent.untested_because:
        session.console.warn(f"{intent.untested_because}. {_TUNE_AGAIN}")
    launches = sum(not attempt.predicted for attempt in start.history)
    progress = ProgressFile(session.store, session.fingerprint)
    launcher = ProcessLauncher(session, launches_so_far=launches, progress=progress)

    def serve_until_failure() -> NoReturn:
        running = launcher.running
        named = _named_as_it_was_saved(session) if running.knobs == session.invocation.asked else None
        announce(session, running, intent, (start.profile if running.knobs == start.knobs else None) or named)
        launcher.save_log()
        since = time.monotonic()
        try:
            running.server.run(HealthWatch(running.server), running.host_watch.while_serving, tick=_TICK_SECONDS)
        except Ended as ended:
            raise launcher.failed(ended, saving.served(running).max_model_len, time.monotonic() - since) from None

    loop = Loop(launcher, session.asked, settings.policy, start.knobs, start.history, session.ranks_must_agree)
    with launcher.supervising():
        loop.run(settings.attempts, serve_until_failure, settings.restarts)
