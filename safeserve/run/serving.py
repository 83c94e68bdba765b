"""The main job: find settings that serve, save them, and recover if memory runs out later."""

import time
from collections.abc import Callable
from typing import NoReturn

from safeserve.probes.health import HealthWatch
from safeserve.process.server import Ended
from safeserve.profiles.progress import ProgressFile
from safeserve.run import saved_profiles, saving
from safeserve.run.announcing import announce
from safeserve.run.intent import Intent, intent_of
from safeserve.run.launcher import ProcessLauncher, Running
from safeserve.run.loop import Loop
from safeserve.run.memory_limit import LimitWatch
from safeserve.run.session import Session
from safeserve.run.start import Start, permit, pick_start, wants_stressed_profile
from safeserve.run.tuning import tune

# While vLLM serves, signals and its exit wake the main thread at once, so it need hardly wake by itself.
_TICK_SECONDS = 5
_TUNE_AGAIN = "The server counts as degraded until you run `safeserve tune` again or remove that profile"


def _must_tune_first(session: Session) -> bool:
    if session.safe_options.verify != "stress":
        return False
    saved_profiles.adopt_recorded_options(session)
    permit(session, session.safe_options.policy)
    return wants_stressed_profile(session) and not any(one.stressed for one in saved_profiles.usable(session))


def _start(session: Session) -> Start:
    session.wait_for_others_to_leave(needs_port=True)
    session.check_port()
    if session.console.despite_faults(lambda: _must_tune_first(session), False, "the server is not tuned first"):
        session.console.say("no stressed profile matches, so tuning comes first, on a private port")
        return tune(session, None)
    policy = session.safe_options.policy
    start = pick_start(session, policy)
    is_tuned = (start.profile and start.profile.stressed) or session.safe_options.pinned_under
    if policy.has_goals and not (is_tuned or session.invocation.named_profile):
        session.console.warn("nothing is tuned to --safe-ttft or --safe-tpot here; `safeserve tune` does that")
    return start


def serve(session: Session, when_ready: Callable[[Running], None] = lambda _: None) -> None:
    """Ends with Stopped or SafeserveError, or with JobEnded if the session has a job."""
    start, console = _start(session), session.console
    safe_options = session.safe_options
    intent = console.despite_faults(
        lambda: intent_of(session, start), Intent(start.settings), "no pinned profile is checked"
    )
    if intent.untested_because:
        console.warn(f"{intent.untested_because}. {_TUNE_AGAIN}")
    launches = sum(not attempt.predicted for attempt in start.history)
    progress = ProgressFile(session.store, session.fingerprint)
    launcher = ProcessLauncher(session, launches_so_far=launches, progress=progress)

    def serve_until_failure() -> NoReturn:
        running = launcher.running
        named = saved_profiles.named_as_it_was_saved(session) if running.settings == session.typed else None
        announce(session, running, intent, (start.profile if running.settings == start.settings else None) or named)
        launcher.save_log()
        when_ready(running)
        since = time.monotonic()
        try:
            health = HealthWatch(running.server, is_monitored=bool(safe_options.metrics))
            guards = running.host_watch.while_serving, LimitWatch(session, running)
            running.server.run(health, *guards, tick=_TICK_SECONDS)
        except Ended as ended:
            length = console.despite_faults(
                lambda: saving.served(running).max_model_len, None, "the context may change"
            )
            raise launcher.failed(ended, length, time.monotonic() - since) from None

    loop = Loop(
        launcher, session.permitted, safe_options.policy, start.settings, start.history, session.ranks_must_agree
    )
    with launcher.supervising():
        loop.run(safe_options.attempts, serve_until_failure, safe_options.restarts)
