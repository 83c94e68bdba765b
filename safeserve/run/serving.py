"""The main job: find settings that serve, save them, and recover if memory runs out later."""

import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from safeserve.diagnosis.stages import Stage
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.engine.secrets import API_KEY_VARIABLE
from safeserve.probes.health import HealthWatch
from safeserve.process.server import Ended
from safeserve.profiles.store import Profile
from safeserve.run import messages, saving
from safeserve.run.loop import Loop, Running
from safeserve.run.session import Session, Start

HEALTHY_SECONDS = 3600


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
    needs_stress = session.settings.verify == "stress" and not _is_proved_here(session)
    if not needs_stress and (resumed := session.resume()):
        return resumed
    profile = session.saved_profile(stressed=needs_stress)
    if needs_stress and not profile:
        from safeserve.run.tuning import tune

        session.console.say("no stressed profile matches, so tuning comes first, on a private port")
        return tune(session, None)
    session.check_machine(session.invocation.asked, use_hub=not profile)
    return (profile and session.start_from(profile)) or session.first_launch()


def _announce(loop: Loop, running: Running, reused: Profile | None) -> None:
    console, invocation = loop.console, loop.session.invocation
    got, setup = saving.served(loop, running), loop.setup_of(running)
    where = "is up" if running.server.address.protocol == "none" else f"is serving on {running.server.address}"
    console.say(f"attempt {running.number} {where}{messages.capacity(got)}")
    wanted = setup.limits(invocation.asked).length
    shortened = bool(wanted and got.max_model_len and got.max_model_len < wanted)
    if shortened and running.knobs.max_model_len == AUTO:
        console.say(
            f"  --max-model-len {wanted} -> {got.max_model_len}   the most that fits; longer requests are rejected"
        )
    knobs = saving.resolved(loop, running)
    if reused and invocation.demands_key and API_KEY_VARIABLE not in reused.needs.secrets:
        reused = None  # It was saved before the server had a key.
    path = reused.path if reused else _save(loop, running, knobs)
    console.say(f"the same without safeserve: {invocation.shown(knobs)}")
    actual = replace(running.knobs, max_model_len=got.max_model_len)
    changed = saving.chosen(loop, running, actual)
    console.event(
        "ready",
        attempt=running.number,
        address=str(running.server.address),
        degraded=bool(changed),
        changed=changed,
        requested=_in_effect(loop, running, replace(invocation.asked, max_model_len=wanted)),
        served=_in_effect(loop, running, actual) | got.model_dump(),
        profile=str(path) if path else None,
    )
    loop.save_log(running)


def _in_effect(loop: Loop, running: Running, knobs: Knobs) -> dict[str, object]:
    limits = loop.setup_of(running).limits(knobs)
    defaults = {
        "utilization": limits.utilization,
        "max_num_seqs": limits.seqs,
        "max_num_batched_tokens": limits.batched_tokens,
        "max_capture_size": limits.capture_size,
    }
    return vars(knobs) | defaults


def _save(loop: Loop, running: Running, knobs: Knobs) -> Path | None:
    session, console = loop.session, loop.console
    earlier = session.usable_profiles()
    cut_while_serving = any(attempt.diagnosis.stage is Stage.SERVING for attempt in loop.history)
    if cut_while_serving and (session.invocation.names_profile or any(profile.stressed for profile in earlier)):
        console.say("  these cuts end with this run, and the profile stays as it is; `safeserve tune` makes a new one")
        return None
    heading = f"Written by safeserve: these settings booted vLLM {loop.setup.release}. They were not stress-tested."
    comments = saving.reasons(loop, running, knobs)
    text = saving.profile_text(loop, session.invocation.command_for(knobs), knobs, heading, comments)
    record = saving.record_of(loop, running, text, saving.chosen(loop, running, knobs))
    # A later cut must not renew the earlier ones that it builds on.
    records = [*(profile.record for profile in earlier[:1] if profile.record), record]
    if first_cut := next(filter(None, (each.first_serving_cut for each in records)), None):
        record = record.model_copy(update={"cut_while_serving": first_cut.isoformat(timespec="milliseconds")})
    if path := session.store.save(text, record, session.invocation.named_files):
        console.say(f"saved the profile to {path}")
        if knobs.max_model_len != record.served.max_model_len and record.served.max_model_len:
            console.say(f"  its context is {knobs.max_model_len:,}, since the cache varies a little between starts")
        messages.say_when_cuts_lapse(console, record)
        for note in saving.caveats(text):
            console.say(f"  {note}")
    return path


def serve(session: Session) -> NoReturn:
    """Ends with Stopped or SafeserveError."""
    settings = session.settings
    start = _start(session)
    loop, restarts = Loop(session, start), 0
    with loop.leaving_nothing():
        while True:
            running = loop.find(settings.attempts)
            try:
                _announce(loop, running, start.profile if running.knobs == start.knobs else None)
            except Exception as error:  # A fault of ours must not take a working server down.
                session.console.warn(f"the server is up, but its profile could not be made ({error!r})")
            since = time.monotonic()
            try:
                running.server.run(HealthWatch(running.server), tick=5)
            except Ended as ended:
                remedy = loop.remedy(ended, saving.served(loop, running).max_model_len)
            restarts = 1 if time.monotonic() - since > HEALTHY_SECONDS else restarts + 1
            if restarts > settings.restarts:
                loop.give_up(f"no restarts are left (--safe-restarts {settings.restarts})")
            loop.announce(remedy)
