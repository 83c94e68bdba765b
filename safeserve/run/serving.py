"""The main job: find settings that serve, save them, and recover if memory runs out later."""

import time
from collections.abc import Callable
from typing import NoReturn

from safeserve.process.server import Ended
from safeserve.profiles.progress import ProgressFile
from safeserve.run import saved_profiles
from safeserve.run.intent import intent_of
from safeserve.run.launcher import ProcessLauncher, Running
from safeserve.run.loop import Loop
from safeserve.run.session import Session
from safeserve.run.start import Start, pick_start, wants_stressed_profile

# While vLLM serves, signals and its exit wake the main thread at once, so it need hardly wake by itself.
_TICK_SECONDS = 5
_TUNE_AGAIN = "The server counts as degraded until you run `safeserve tune` again or remove that profile"


def _start(session: Session) -> Start:
    session.wait_for_others_to_leave()  # The last server may hold the port too.
    session.check_port()
    session.take_turn()
    if wants_stressed_profile(session) and not any(one.stressed for one in saved_profiles.usable(session)):
        from safeserve.run.tuning import tune

        session.console.say("no stressed profile matches, so tuning comes first, on a private port")
        return tune(session, None)
    return pick_start(session)


def serve(session: Session, when_ready: Callable[[Running], None] = lambda _: None) -> None:
    """Ends with Stopped or SafeserveError, or with JobEnded if the session has a job."""
    settings, start = session.settings, _start(session)
    intent = intent_of(session, start)
    if intent.untested_because:
        session.console.warn(f"{intent.untested_because}. {_TUNE_AGAIN}")
    launches = sum(not attempt.predicted for attempt in start.history)
    progress = ProgressFile(session.store, session.fingerprint)
    launcher = ProcessLauncher(session, launches_so_far=launches, progress=progress)

    def serve_until_failure() -> NoReturn:
        # These are imported only now, so that they do not delay the launch.
        from safeserve.probes.health import HealthWatch
        from safeserve.run import saving
        from safeserve.run.announcing import announce
        from safeserve.run.memory_limit import LimitWatch

        running = launcher.running
        named = saved_profiles.named_as_it_was_saved(session) if running.knobs == session.typed else None
        announce(session, running, intent, (start.profile if running.knobs == start.knobs else None) or named)
        launcher.save_log()
        when_ready(running)
        since = time.monotonic()
        try:
            health = HealthWatch(running.server, is_monitored=bool(settings.metrics))
            guards = running.host_watch.while_serving, LimitWatch(session, running)
            running.server.run(health, *guards, tick=_TICK_SECONDS)
        except Ended as ended:
            raise launcher.failed(ended, saving.served(running).max_model_len, time.monotonic() - since) from None

    loop = Loop(launcher, session.permitted, settings.policy, start.knobs, start.history, session.ranks_must_agree)
    with launcher.supervising():
        loop.run(settings.attempts, serve_until_failure, settings.restarts)
