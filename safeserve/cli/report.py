"""`safeserve report`: what a bug report needs, as one Markdown document."""

import os
import platform
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from safeserve import __version__
from safeserve.cli.plain import print_lines, warn
from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.engine.secrets import Scrubber
from safeserve.engine.variables import engine_variables
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.files import read_bounded, reason, require_own_file, require_plain_file, write_atomically
from safeserve.preflight import host
from safeserve.preflight.gpus import NoGpuInfo
from safeserve.preflight.machine import visible_gpus
from safeserve.preflight.program import find_release, find_vllm
from safeserve.profiles.store import Profile, Store
from safeserve.report.archive import LOGS, is_incident
from safeserve.report.events import GaveUpEvent, now
from safeserve.report.history import Run, read_runs, readable_files
from safeserve.report.request_text import without_request_text
from safeserve.report.story import describe_history, describe_server
from safeserve.report.style import Tone, say_now
from safeserve.safe_options import SafeOptions, read_safe_options
from safeserve.units import MIB, counted, shorten, size

_TITLE = "# safeserve report"
# With these limits a report has about 100 KiB: enough for a recovery's launches, and still readable.
_NEWEST_LOGS, _NEWEST_INCIDENTS, _NEWEST_PROFILES = 3, 2, 2
_LINES_FROM_EACH_END, _LONGEST_LINE = 120, 2000
_MOST_LOG_BYTES = 16 * MIB


def _section(heading: str, lines: Iterable[str]) -> Iterator[str]:
    """The fence is longer than any run of backticks in the text, which therefore stays text."""
    text = "\n".join(lines).strip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    yield from ("", f"## {heading}", "", fence, text or "none", fence)


def _machine(safe_options: SafeOptions, store: Store) -> Iterator[str]:
    yield f"safeserve {__version__}, Python {platform.python_version()}, {platform.platform()}"
    try:
        release = find_release(find_vllm(safe_options.vllm), store.cache)
        yield f"vLLM {release.version or 'of an unknown release'}"
    except SafeserveError:
        release = Release()
        yield "vLLM was not found"
    try:
        for gpu in visible_gpus(Command.parse([], release), os.environ, Path("/")):
            unified = ", shared with the host" if gpu.unified else ""
            yield f"{gpu.name}: {size(gpu.free_bytes)} of {size(gpu.total_bytes)} free{unified}"
            yield from (f"  {holder}" for holder in gpu.holders or ())
    except NoGpuInfo as error:
        yield f"GPUs: {error}"
    yield f"host RAM, or the container's limit: {size(host.memory_limit_bytes())}"
    if (shared := host.shared_memory_bytes()) is not None:
        yield f"/dev/shm: {size(shared)} free"
    yield f"variables where this report was made: {' '.join(engine_variables(os.environ)) or 'none'}"


def _command(run: Run) -> str:
    # A history that an earlier release wrote has the value of every variable.
    variables = {name: value for name, _, value in (one.partition("=") for one in run.started.variables)}
    return "\n  ".join([run.started.command, *run.started.options, *engine_variables(variables)])


def _without_last_words(run: Run) -> Run:
    """Only a refusal is all in safeserve's own words. Any other message may quote vLLM, which may quote a client."""
    refusals = (Exit.USAGE, Exit.REFUSED, Exit.NO_VLLM) if not run.state.launches else ()
    events = [
        one.model_copy(update={"message": ""})
        if isinstance(one, GaveUpEvent) and one.exit_code not in refusals
        else one
        for one in run.events
    ]
    return replace(run, events=events)


def _profile(path: str) -> Iterator[str]:
    try:
        profile = Profile.read(Path(path))
    except UsageError:
        yield "it can no longer be read"
        return
    yield profile.text_without_secrets
    if profile.record:
        yield profile.record.model_dump_json(by_alias=True, include={"verified", "budget", "served", "stress"})


def _log(path: Path) -> list[str]:
    try:
        require_plain_file(path)
        lines = list(without_request_text(read_bounded(path, _MOST_LOG_BYTES).decode(errors="replace")))
    except (OSError, ValueError) as error:
        return [f"it cannot be read: {reason(error)}"]
    if (surplus := len(lines) - 2 * _LINES_FROM_EACH_END) > 0:
        lines[_LINES_FROM_EACH_END:-_LINES_FROM_EACH_END] = [f"[{counted(surplus, 'line')} left out]"]
    return [shorten(line, _LONGEST_LINE) for line in lines]


def _document(safe_options: SafeOptions, store: Store, runs: Sequence[Run], logs: Sequence[Path]) -> Iterator[str]:
    yield from (_TITLE, "", "Secrets and the text of requests have been removed. Please read it before you share it.")
    yield "An error's message may quote a request, so most show as `[...]`. If yours does not, add it from its log."
    yield from _section("Machine", _machine(safe_options, store))
    servers = (line for run in runs if run.is_running for line in (*describe_server(run, now()), ""))
    yield from _section("Running servers", servers)
    yield from _section("Commands, newest first", list(dict.fromkeys(map(_command, reversed(runs))))[:_NEWEST_LOGS])
    yield from _section("History", describe_history(list(map(_without_last_words, runs))))
    paths = dict.fromkeys(filter(None, (ready.profile for run in reversed(runs) if (ready := run.state.ready))))
    for path in list(paths)[:_NEWEST_PROFILES]:
        yield from _section("Profile", [f"# {path}", *_profile(path)])
    incidents = [path for path in logs if is_incident(path.name)]
    for log in sorted({*logs[-_NEWEST_LOGS:], *incidents[-_NEWEST_INCIDENTS:]}, key=lambda path: path.name):
        yield from _section("Log of an incident" if log in incidents else "Log", [f"# {log.name}", *_log(log)])


def run(arguments: Namespace) -> int:
    safe_options, _ = read_safe_options(arguments.rest)
    store = Store(safe_options.profile_dir, warn)
    runs = read_runs(store, warn)
    logs = sorted(readable_files(store, LOGS, "*.log", lambda _: None), key=lambda path: path.name)
    if not (runs or logs):
        warn(f"{store.folder} holds no history or log; if your server uses another, name it with --safe-profile-dir")
    text = Scrubber.of(Command.parse([], Release()), os.environ)("\n".join(_document(safe_options, store, runs, logs)))
    if len(home := os.path.expanduser("~").rstrip("/")) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?=/)", "~", text)
    if arguments.output in (None, "-"):
        print_lines(text.split("\n"))
        return Exit.OK
    path = Path(os.path.expanduser(arguments.output))
    try:
        require_own_file(path, _TITLE)
        write_atomically(path.resolve(), text + "\n")
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {reason(error)}") from None
    say_now(f"wrote {path}; please read it before you share it", Tone.GOOD)
    return Exit.OK
