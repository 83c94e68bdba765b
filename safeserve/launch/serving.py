"""The main job: find settings that serve, save them, and recover if memory runs out later."""

import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from safeserve.engine.knobs import AUTO, Knobs
from safeserve.launch import messages, saving
from safeserve.launch.context import Context, Start
from safeserve.launch.health import HealthWatch
from safeserve.launch.search import Running, Search
from safeserve.launch.server import Ended
from safeserve.profiles.store import Profile

HEALTHY_SECONDS = 3600


def _is_proved_here(context: Context) -> bool:
    """Whether the profile that the user named was stressed on this machine, with these settings."""
    named = context.request.profile
    if not (named and named.record and named.stressed):
        return False
    harmless = ("", "config", "host", "port", "uds", "api-key", "hf-token", "served-model-name")
    retyped = any(entry.name not in harmless for entry in context.request.command.typed)
    return not retyped and not any(named.record.fingerprint.machine_drift(context.fingerprint))


def _start(context: Context) -> Start:
    context.check_port()
    needs_stress = context.settings.verify == "stress" and not _is_proved_here(context)
    if not needs_stress and (resumed := context.resume()):
        return resumed
    profile = context.saved_profile(stressed=needs_stress)
    if needs_stress and not profile:
        from safeserve.launch.tuning import tune

        context.console.say("no stressed profile matches, so tuning comes first, on a private port")
        return tune(context, None)
    context.check_machine(context.request.asked, use_hub=not profile)
    return (profile and context.start_from(profile)) or context.first_launch()


def _announce(search: Search, running: Running, reused: Profile | None) -> None:
    console, request = search.console, search.context.request
    got, setup = saving.served(search, running), search.setup_of(running)
    where = "is up" if running.server.address.protocol == "none" else f"is serving on {running.server.address}"
    console.say(f"attempt {running.number} {where}{messages.capacity(got)}")
    wanted = setup.limits(request.asked).length
    shortened = bool(wanted and got.max_model_len and got.max_model_len < wanted)
    if shortened and running.knobs.max_model_len == AUTO:
        console.say(
            f"  --max-model-len {wanted} -> {got.max_model_len}   the most that fits; longer requests are rejected"
        )
    knobs = saving.resolved(search, running)
    path = reused.path if reused else _save(search, running, knobs)
    console.say(f"the same without safeserve: {request.shown(knobs)}")
    actual = replace(running.knobs, max_model_len=got.max_model_len)
    changed = saving.chosen(search, running, actual)
    console.event(
        "ready",
        attempt=running.number,
        address=str(running.server.address),
        degraded=bool(changed),
        changed=changed,
        requested=_in_effect(search, running, replace(request.asked, max_model_len=wanted)),
        served=_in_effect(search, running, actual) | got.model_dump(),
        profile=str(path) if path else None,
    )
    search.save_log(running)


def _in_effect(search: Search, running: Running, knobs: Knobs) -> dict[str, object]:
    limits = search.setup_of(running).limits(knobs)
    defaults = {
        "utilization": limits.utilization,
        "max_num_seqs": limits.seqs,
        "max_num_batched_tokens": limits.batched_tokens,
        "max_capture_size": limits.capture_size,
    }
    return vars(knobs) | defaults


def _save(search: Search, running: Running, knobs: Knobs) -> Path | None:
    context, console = search.context, search.console
    heading = f"Written by safeserve: these settings booted vLLM {search.setup.release}. They were not stress-tested."
    comments = saving.reasons(search, running, knobs)
    text = saving.profile_text(search, context.request.command_for(knobs), knobs, heading, comments)
    record = saving.record_of(search, running, text, saving.chosen(search, running, knobs))
    if path := context.store.save(text, record, context.request.named_files):
        console.say(f"saved the profile to {path}")
        if knobs.max_model_len != record.served.max_model_len and record.served.max_model_len:
            console.say(f"  its context is {knobs.max_model_len:,}, since the cache varies a little between starts")
        for note in saving.secret_notes(text):
            console.say(f"  {note}")
    return path


def serve(context: Context) -> NoReturn:
    """Ends with Stopped or SafeserveError."""
    settings, command = context.settings, context.request.command
    start = _start(context)
    search, restarts = Search(context, start), 0
    elastic = bool(command.switch("enable-elastic-ep") or command.switch("enable-fault-tolerance"))
    with search.leaving_nothing():
        while True:
            running = search.find(settings.attempts)
            try:
                _announce(search, running, start.profile if running.knobs == start.knobs else None)
            except Exception as error:  # A fault of ours must not take a working server down.
                context.console.warn(f"the server is up, but its profile could not be made ({error!r})")
            since = time.monotonic()
            try:
                running.server.run(HealthWatch(running.server, elastic), tick=5)
            except Ended as ended:
                remedy = search.remedy(ended, saving.served(search, running).max_model_len)
            restarts = 1 if time.monotonic() - since > HEALTHY_SECONDS else restarts + 1
            if restarts > settings.restarts:
                search.give_up(f"no restarts are left (--safe-restarts {settings.restarts})")
            search.announce(remedy)
