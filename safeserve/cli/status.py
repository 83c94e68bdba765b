"""`safeserve status`."""

import os
from argparse import Namespace
from typing import Any

from safeserve.cli.plain import print_json, print_lines, warn
from safeserve.errors import Exit
from safeserve.profiles.store import Store
from safeserve.report.events import now
from safeserve.report.history import Run, read_runs
from safeserve.report.story import describe_history, describe_server
from safeserve.safe_options import read_safe_options

_FROM_READY = ("requested", "served", "changed", "degraded_because", "profile")


def _server(run: Run) -> dict[str, Any]:
    state = run.state
    return {
        **run.started.details,
        "started": run.started.time.isoformat(timespec="milliseconds"),
        "state": state.state,
        "since": (state.since or run.started.time).isoformat(timespec="milliseconds"),
        "unresponsive": state.is_unresponsive,
        "degraded": state.is_degraded,
        **{key: getattr(state.ready, key, None) for key in _FROM_READY},
        "launches": state.launches,
        "restarts": state.restarts,
        "failures": state.failures,
        "downtime_seconds": round(state.downtime_seconds(now()), 1),
    }


def _history(runs: list[Run]) -> list[dict[str, Any]]:
    timed = [
        (event.time, event.as_json() | {key: getattr(run.started, key) for key in ("model", "pid", "host")})
        for run in runs
        for event in run.events
    ]
    return [event for _, event in sorted(timed, key=lambda pair: pair[0])]


def run(arguments: Namespace) -> int:
    store = Store(read_safe_options(arguments.rest)[0].profile_dir, warn)
    runs = read_runs(store, warn)
    running = [run for run in runs if run.is_running]
    if arguments.json:
        print_json({"servers": list(map(_server, running)), "history": _history(runs)})
        return Exit.OK
    lines = [line for run in running for line in ("", *describe_server(run, now()))][1:]
    if not lines:
        absent = "" if os.path.isdir(store.folder) else ", which does not exist"
        lines = [f"No server is running from {store.folder}{absent}."]
        lines += [] if runs else ["If yours keeps its profiles elsewhere, name that folder with --safe-profile-dir."]
    print_lines([*lines, *describe_history(runs)])
    return Exit.OK
