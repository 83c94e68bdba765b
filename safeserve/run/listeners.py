"""Who listens to a run, besides the terminal."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

from safeserve import __version__
from safeserve.engine.fixed_flags import Address
from safeserve.engine.secrets import without_credentials
from safeserve.engine.variables import engine_variables
from safeserve.errors import UsageError
from safeserve.files import reason
from safeserve.preflight.machine import model_name
from safeserve.profiles.store import Store
from safeserve.report.archive import HISTORIES, LOGS, Archive
from safeserve.report.attempt_log import AttemptLog
from safeserve.report.console import Console
from safeserve.report.events import StartedEvent
from safeserve.report.history import History, seconds_already_down
from safeserve.report.listening import EventsFile
from safeserve.report.systemd import SOCKET_VARIABLE, Systemd
from safeserve.run.invocation import Invocation
from safeserve.safe_options import MetricsTarget, SafeOptions, options_given
from safeserve.units import duration


def open_files(console: Console, safe_options: SafeOptions) -> None:
    """These come first, so that they also hear of a command that is refused."""
    console.termination_log.path = safe_options.termination_log or console.termination_log.path
    try:
        console.listeners += [EventsFile(safe_options.events, console.stderr)] if safe_options.events else []
    except OSError as error:
        console.warn(f"cannot write events to {safe_options.events}: {reason(error)}")


def open_archives(console: Console, store: Store, invocation: Invocation, job: str, words: Sequence[str]) -> AttemptLog:
    model = console.scrub(without_credentials(model_name(invocation.command) or "unknown"))
    host, address = socket.gethostname(), str(invocation.address)
    log, histories = AttemptLog(Archive(store, LOGS, model)), Archive(store, HISTORIES, model)
    down_seconds = seconds_already_down(histories, host, address) if job == "serve" else None
    console.listeners += [log, History(histories)]
    started = StartedEvent(
        text="" if down_seconds is None else f"the last run failed while serving, {duration(down_seconds)} ago",
        job=job,
        model=model,
        command=str(invocation.printed(invocation.typed)),
        options=options_given(words, os.environ),
        variables=engine_variables(os.environ),
        address=address,
        pid=os.getpid(),
        host=host,
        vllm_version=invocation.command.release.version,
        safeserve_version=__version__,
        down_seconds=down_seconds,
    )
    console.tell(started)
    return log


def open_systemd(console: Console) -> None:
    if address := os.environ.get(SOCKET_VARIABLE):
        console.listeners.append(Systemd(address, console.state))


def open_metrics(console: Console, target: MetricsTarget, vllms: Address) -> None:
    if target.port == vllms.port and vllms.protocol != "none" and not vllms.unix_socket:
        raise UsageError(f"--safe-metrics {target.text}: vLLM itself needs port {vllms.port}; choose another")
    try:
        from safeserve.report.metrics import MetricsFile, serve_metrics

        if target.port:
            serve_metrics(target.host, target.port, console.state)
            return
        console.listeners.append(MetricsFile(Path(os.path.expanduser(target.text)), console.state, console.warn))
    except (OSError, ValueError, ImportError) as error:
        console.warn(f"going on without metrics, since --safe-metrics {target.text} cannot be used: {reason(error)}")
        return
    if not target.text.endswith(".prom"):
        console.warn(f"node_exporter will not read {target.text}, since its name does not end in .prom")
