"""Runs in words, for `safeserve status` and `safeserve report`."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from safeserve.engine.vllm_settings import SPELLINGS, label_of
from safeserve.report.events import (
    AttemptEvent,
    DiagnosisEvent,
    Event,
    FinishedEvent,
    GaveUpEvent,
    KilledEvent,
    ReadyEvent,
    RemedyEvent,
    ResponsiveEvent,
    StartedEvent,
    StoppedEvent,
    TunedEvent,
    UnresponsiveEvent,
    VanishedEvent,
    WarningEvent,
)
from safeserve.report.history import Run
from safeserve.report.style import table
from safeserve.units import counted, duration, local_time, size

# Shown even where they are as asked, since they say how much the server can take.
_ALWAYS_SHOWN = ("max_model_len", "max_num_seqs", "max_num_batched_tokens")
# For each server: its last runs, its last runs with an incident, and the last events of each.
_RECENT_RUNS, _RECENT_EVENTS = 3, 30
_JOBS = {
    "serve": "started",
    "run": "started for a job",
    "tune": "began tuning",
    "measure": "began measuring",
    "rehearse": "began rehearsing",
}
_PLAIN_EVENTS: dict[type[Event], str] = {
    KilledEvent: "the last container was killed, probably for host memory",
    UnresponsiveEvent: "HUNG: the engine stopped generating, and reported no failure",
    ResponsiveEvent: "the engine generates again",
    StoppedEvent: "stopped, as a signal asked",
    VanishedEvent: "some time after this it was killed, or the machine went down",
}


def _value(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else "default" if value is None else str(value)


def _settings(ready: ReadyEvent) -> Iterator[str]:
    requested = ready.requested
    served = ready.served | {"kv_cache_bytes": requested.get("kv_cache_bytes")}  # Its size is a result, whoever set it.
    shown = [
        setting for setting in SPELLINGS if setting in _ALWAYS_SHOWN or requested.get(setting) != served.get(setting)
    ]
    rows = [(label_of(setting), _value(requested.get(setting)), _value(served.get(setting))) for setting in shown]
    yield from table([("SETTING", "ASKED FOR", "GOT"), *rows])


def describe_server(run: Run, now: datetime) -> Iterator[str]:
    started, state = run.started, run.state
    is_server = started.job in ("serve", "run")
    where = f" on {started.address}" if is_server else ""
    doing = state.state if is_server else _JOBS.get(started.job, "running").removeprefix("began ")
    troubles = [", but not generating"] * state.is_unresponsive + [", degraded"] * state.is_degraded
    yield f"{started.model}{where}: {doing}{''.join(troubles)}"
    rows = [
        ("since", f"{local_time(state.since or started.time)} ({duration(state.seconds_in_state(now))})"),
        ("process", f"pid {started.pid} on {started.host}, vLLM {started.vllm_version or 'unknown'}"),
        ("asked for", started.command),
        ("options", " ".join(started.options)),
        ("launches", f"{state.launches}, with {counted(state.restarts, 'restart')}"),
        ("downtime", duration(downtime) if (downtime := state.downtime_seconds(now)) else ""),
    ]
    if ready := state.ready:
        rows += [("capacity", _capacity(ready)), ("profile", ready.profile or "")]
        rows += [("degraded", why) for why in ready.degraded_because]
    yield from (f"  {line}" for line in table([row for row in rows if row[1]]))
    if ready:
        yield ""
        yield from (f"  {line}" for line in _settings(ready))


def _capacity(ready: ReadyEvent) -> str:
    cache, requests = ready.served.get("kv_cache_bytes"), ready.served.get("max_concurrency")
    parts = [f"{size(cache)} of KV cache"] if isinstance(cache, int) else []
    return ", ".join(parts + ([f"maximum concurrency {requests:.1f}x"] if isinstance(requests, float) else []))


def _words(event: Event, follows_failure: bool) -> Iterator[str]:
    match event:
        case StartedEvent():
            yield f"{_JOBS.get(event.job, 'started')} as pid {event.pid} on {event.host}"
        case DiagnosisEvent():
            heading = "" if event.served_seconds is None else f"DOWN after {duration(event.served_seconds)}: "
            yield f"{heading}attempt {event.attempt} {event.summary}"
            yield from [f"  log: {event.log}"] if event.log else []
        case RemedyEvent():
            changes = [f"{one.flag} {one.old} -> {one.new}   {one.cost}" for one in event.changes]
            yield from [] if follows_failure else [event.why]
            yield from changes or ["launching again with the same settings"]
        case ReadyEvent():
            down_seconds = event.downtime_seconds
            downtime = "" if down_seconds is None else f" again, after {duration(down_seconds)} of downtime"
            yield f"attempt {event.attempt} is serving{downtime}{' (degraded)' if event.degraded else ''}"
        case WarningEvent():
            yield f"warning: {event.message}"
        case TunedEvent():
            yield f"pinned the profile {event.profile}"
        case FinishedEvent():
            yield f"finished, with exit code {event.exit_code}" if event.exit_code else "finished"
        case GaveUpEvent():
            yield f"gave up, with exit code {event.exit_code}"
            yield from (f"  {line}" for line in event.message.splitlines())
        case _ if type(event) in _PLAIN_EVENTS:
            yield _PLAIN_EVENTS[type(event)]


def _timeline(run: Run) -> Iterator[list[str]]:
    """The lines for each event that has any."""
    follows_failure = False
    for event in run.events:
        follows_failure = isinstance(event, DiagnosisEvent) or (follows_failure and not isinstance(event, AttemptEvent))
        time = local_time(event.time)
        if lines := list(_words(event, follows_failure)):
            yield [f"{' ' * len(time) if at else time}  {line}" for at, line in enumerate(lines)]


def describe_history(runs: Sequence[Run]) -> Iterator[str]:
    """`runs` are oldest first. The server with the newest run comes last, where a terminal shows it."""
    by_server: dict[str, list[Run]] = {}
    for run in runs:
        # Each job has a port of its own.
        where = "for jobs" if run.started.job == "run" else f"on {run.started.address}"
        server = f"{run.started.model} {where}"
        by_server[server] = [*by_server.pop(server, []), run]
    for server, own in by_server.items():
        incidents = [run for run in own if run.had_incident]
        shown = {run.path for run in (*own[-_RECENT_RUNS:], *incidents[-_RECENT_RUNS:])}
        yield from ("", f"History of {server}")
        left_out = 0
        for run in own:
            entries = list(_timeline(run))
            kept = entries[-_RECENT_EVENTS:] if run.is_running or run.path in shown else []
            left_out += len(entries) - len(kept)
            yield from (f"  {line}" for entry in kept for line in entry)
        if left_out:
            yield f"  ({counted(left_out, 'older event')} left out; `safeserve status --json` has all)"
