"""The main job: find settings that serve, save them, and recover if memory runs out later."""

import os
import time
from dataclasses import replace
from typing import NoReturn

from safeserve.engine.knobs import AUTO, Knobs
from safeserve.engine.secrets import API_KEY_VARIABLE
from safeserve.probes.health import HealthWatch
from safeserve.process.server import Ended
from safeserve.profiles.progress import ProgressFile
from safeserve.profiles.store import Profile
from safeserve.remedies.changes import describe, in_effect
from safeserve.remedies.learn import learn
from safeserve.report.style import Tone
from safeserve.report.summary import Endpoint, summary
from safeserve.run import messages, saving
from safeserve.run.killed import start_after_a_kill
from safeserve.run.launcher import ProcessLauncher, Running
from safeserve.run.loop import Loop
from safeserve.run.session import Session, Start

# While vLLM serves, signals and its exit wake the main thread at once, so it need hardly wake by itself.
_TICK_SECONDS = 5
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")  # those that curl reads


def _is_proved_here(session: Session) -> bool:
    """Whether the profile that the user named was stressed on this machine, with these settings."""
    named = session.invocation.profile
    if not (named and named.record and named.stressed):
        return False
    harmless = ("", "config", "host", "port", "uds", "api-key", "hf-token", "served-model-name")
    retyped = any(entry.name not in harmless for entry in session.invocation.command.typed)
    return not retyped and not any(named.record.fingerprint.machine_drift(session.fingerprint))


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


def _endpoint(session: Session, running: Running) -> Endpoint | None:
    server, invocation = running.server, session.invocation
    if server.address.protocol != "http" or not (server.address.port or server.address.unix_socket):
        return None
    return Endpoint(
        server.address,
        running.ready.model_id,
        running.ready.request_path,
        needs_key=bool(server.api_key or invocation.demands_key),
        needs_certificate=invocation.command.text("ssl-cert-reqs") not in (None, "0"),
        behind_proxy=any(os.environ.get(name) for name in _PROXY_VARIABLES),
    )


def _summarise(session: Session, running: Running, wanted: Knobs, actual: Knobs) -> None:
    asked, log = session.invocation.asked, running.server.transcript.live_file
    # A value that vLLM itself chose, such as the context of a model that we could not read, was not given up.
    ours = asked.differences(running.knobs)
    changes = describe(learn(running.setup, running.attempts), wanted, actual)
    given_up = [change for change in changes if change.knob in ours]
    session.console.say("\n".join(summary(_endpoint(session, running), given_up, log)), Tone.GOOD)


def _announce(session: Session, running: Running, reused: Profile | None) -> None:
    console, invocation = session.console, session.invocation
    got, setup = saving.served(running), running.setup
    where = "is up" if running.server.address.protocol == "none" else f"is serving on {running.server.address}"
    console.say(f"attempt {running.number} {where}{messages.capacity(got)}", Tone.GOOD)
    wanted = setup.limits(invocation.asked).length
    shortened = bool(wanted and got.max_model_len and got.max_model_len < wanted)
    if shortened and running.knobs.max_model_len == AUTO:
        console.say(
            f"  --max-model-len {wanted} -> {got.max_model_len}   the most that fits; longer requests are rejected"
        )
    knobs = saving.resolved(running, session.settings.min_len)
    if reused and invocation.demands_key and API_KEY_VARIABLE not in reused.needs.secrets:
        reused = None  # It was saved before the server had a key.
    path = reused.path if reused else saving.save_profile(session, running, knobs)
    saving.save_measurement(session, running)
    requested = replace(invocation.asked, max_model_len=wanted)
    actual = replace(running.knobs, max_model_len=got.max_model_len)
    _summarise(session, running, requested, actual)
    console.say(f"the same without safeserve: {invocation.shown(knobs)}")  # Scripts wait for it, so it comes last.
    changed = saving.chosen(session.invocation.asked, running, actual)
    console.event(
        "ready",
        attempt=running.number,
        address=str(running.server.address),
        degraded=bool(changed),
        changed=changed,
        requested=vars(in_effect(setup, requested)),
        served=vars(in_effect(setup, actual)) | got.model_dump(),
        profile=str(path) if path else None,
    )


def serve(session: Session) -> None:
    """Ends with Stopped or SafeserveError."""
    settings, start = session.settings, start_after_a_kill(session, _start)
    launches = sum(not attempt.predicted for attempt in start.history)
    progress = ProgressFile(session.store, session.fingerprint)
    launcher = ProcessLauncher(session, launches_so_far=launches, progress=progress)

    def serve_until_failure() -> NoReturn:
        running = launcher.running
        try:
            _announce(session, running, start.profile if running.knobs == start.knobs else None)
            launcher.save_log()
        except Exception as error:  # A fault of ours must not take a working server down.
            session.console.warn(f"the server is up, but its profile could not be made ({error!r})")
        since = time.monotonic()
        try:
            running.server.run(HealthWatch(running.server), running.host_watch.while_serving, tick=_TICK_SECONDS)
        except Ended as ended:
            raise launcher.failed(ended, saving.served(running).max_model_len, time.monotonic() - since) from None

    loop = Loop(launcher, session.asked, settings.policy, start.knobs, start.history, session.ranks_must_agree)
    with launcher.supervising():
        loop.run(settings.attempts, serve_until_failure, settings.restarts)
