"""Runs in words, for `safeserve status` and `safeserve report`."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from safeserve.engine.knobs import SPELLINGS, label_of
from safeserve.report.events import Event
from safeserve.report.runs import Run
from safeserve.report.state import ServerState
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
_PLAIN_EVENTS = {
    "killed": "the last container was killed, probably for host memory",
    "unresponsive": "HUNG: the engine stopped generating, and reported no failure",
    "responsive": "the engine generates again",
    "stopped": "stopped, as a signal asked",
    "finished": "finished",
    "vanished": "some time after this it was killed, or the machine went down",
}


def _value(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else "default" if value is None else str(value)


def _settings(state: ServerState) -> Iterator[str]:
    requested, served = state.ready.get("requested", {}), state.ready.get("served", {})
    served = served | {"kv_cache_bytes": requested.get("kv_cache_bytes")}  # Its size is a result, whoever set it.
    shown = [knob for knob in SPELLINGS if knob in _ALWAYS_SHOWN or requested.get(knob) != served.get(knob)]
    rows = [(label_of(knob), _value(requested.get(knob)), _value(served.get(knob))) for knob in shown]
    yield from table([("SETTING", "ASKED FOR", "GOT"), *rows])


def describe_server(run: Run, now: datetime) -> Iterator[str]:
    about, state = run.about, run.state
    is_server = about.get("job") in ("serve", "run")
    where = f" on {about.get('address')}" if is_server else ""
    doing = state.state if is_server else "tuning" if about.get("job") == "tune" else "measuring"
    troubles = [", but not generating"] * state.is_unresponsive + [", degraded"] * state.is_degraded
    yield f"{run.model}{where}: {doing}{''.join(troubles)}"
    rows = [
        ("since", f"{local_time(state.since or run.began)} ({duration(state.seconds_in_state(now))})"),
        ("process", f"pid {about.get('pid')} on {about.get('host')}, vLLM {about.get('vllm_version') or 'unknown'}"),
        ("asked for", str(about.get("command"))),
        ("options", " ".join(about.get("options", ()))),
        ("launches", f"{state.launches}, with {counted(state.restarts, 'restart')}"),
        ("downtime", duration(downtime) if (downtime := state.downtime_seconds(now)) else ""),
        ("capacity", _capacity(state)),
        ("profile", state.ready.get("profile") or ""),
        *(("degraded", why) for why in state.ready.get("degraded_because", ())),
    ]
    yield from (f"  {line}" for line in table([row for row in rows if row[1]]))
    if state.ready:
        yield ""
        yield from (f"  {line}" for line in _settings(state))


def _capacity(state: ServerState) -> str:
    cache, requests = (state.ready.get("served", {}).get(key) for key in ("kv_cache_bytes", "max_concurrency"))
    parts = [f"{size(cache)} of KV cache"] if isinstance(cache, int) else []
    return ", ".join(parts + ([f"{requests:.1f} full requests at once"] if isinstance(requests, float) else []))


def _words(event: Event, follows_failure: bool) -> Iterator[str]:
    fields = event.fields
    if event.name == "started":
        yield f"{_JOBS.get(str(fields.get('job')), 'started')} as pid {fields.get('pid')} on {fields.get('host')}"
    elif event.name == "diagnosis":
        served = fields.get("served_seconds")
        heading = "" if served is None else f"DOWN after {duration(served)}: "
        yield f"{heading}attempt {fields.get('attempt')} {fields.get('summary')}"
        yield from [f"  log: {fields['log']}"] if fields.get("log") else []
    elif event.name == "remedy":
        changes = [f"{one['flag']} {one['old']} -> {one['new']}   {one['cost']}" for one in fields.get("changes", ())]
        yield from [] if follows_failure else [str(fields.get("why"))]
        yield from changes or ["launching again with the same settings"]
    elif event.name == "ready":
        down_seconds = fields.get("downtime_seconds")
        downtime = "" if down_seconds is None else f" again, after {duration(down_seconds)} of downtime"
        yield f"attempt {fields.get('attempt')} is serving{downtime}{' (degraded)' if fields.get('degraded') else ''}"
    elif event.name == "warning":
        yield f"warning: {fields.get('message')}"
    elif event.name == "tuned":
        yield f"pinned the profile {fields.get('profile')}"
    elif event.name == "gave_up":
        yield f"gave up, with exit code {fields.get('exit_code')}"
        yield from (f"  {line}" for line in fields.get("message", "").splitlines())
    elif event.name in _PLAIN_EVENTS:
        yield _PLAIN_EVENTS[event.name]


def _timeline(run: Run) -> Iterator[list[str]]:
    """The lines for each event that has any."""
    follows_failure = False
    for event in run.events:
        follows_failure = event.name == "diagnosis" or (follows_failure and event.name != "attempt")
        time = local_time(event.time)
        if lines := list(_words(event, follows_failure)):
            yield [f"{' ' * len(time) if at else time}  {line}" for at, line in enumerate(lines)]


def describe_history(runs: Sequence[Run]) -> Iterator[str]:
    """`runs` are oldest first. The server with the newest run comes last, where a terminal shows it."""
    by_server: dict[str, list[Run]] = {}
    for run in runs:
        server = f"{run.model} on {run.about.get('address')}"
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
