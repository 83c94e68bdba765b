"""What a person sees during a start, on a real pseudo-terminal and in a pipe."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from safeserve.diagnosis.reader import LogReader
from safeserve.probes import health
from safeserve.probes.client import Client, Metrics
from safeserve.process.server import Abort
from safeserve.process.transcript import KEPT_CHARACTERS
from safeserve.report.state import ServerState
from safeserve.report.style import Tone, marked

from .rigs.harness import wait_for
from .rigs.terminal import Terminal

READY = "the same without safeserve"
BAR = b"\rLoading safetensors checkpoint shards:  40% Completed | 2/5 [00:01<00:01]\n"
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


@pytest.fixture
def on_terminal(rig):
    terminals = []

    def start(*words, columns=80, **variables):
        terminals.append(terminal := Terminal(columns))
        environ = {"TERM": "xterm", "NO_COLOR": ""} | variables
        return terminal, rig.serve(rig.model(), *words, env=environ, **terminal.streams)

    yield start
    for terminal in terminals:
        terminal.close()


def colours(terminal, text):
    row = next(at for at, shown in enumerate(terminal.rows) if text in shown)
    return {cell.fg for cell in terminal.cells(row) if cell.data.strip()}


def test_a_recovery_stands_out_among_vllms_lines(rig, on_terminal):
    rig.world(gib=20)
    terminal = on_terminal()[0].until(READY)
    assert colours(terminal, "attempt 1 had too small") == {"magenta", "cyan"}
    assert colours(terminal, "attempt 2 is serving") == {"magenta", "green"}
    assert colours(terminal, "Model loading took") == {"default"}
    assert any(re.fullmatch(r"\[safeserve\] attempt 2  \d:\d\d  loading the weights", row) for row in terminal.rows)
    assert b"\x1b[K" not in terminal.raw


def test_prose_wraps_between_words_and_what_is_copied_does_not():
    prose, command, path = "  some long-winded words" * 9, f"try: vllm serve {'--flag ' * 20}", f"see /{'a' * 70}"
    lines = list(marked(prose, Tone.NEWS, False, 80))
    assert max(map(len, lines)) < 80 and " ".join(lines).split() == ["[safeserve]", *prose.split()]
    assert list(marked(f"{command}\n{path}", Tone.NEWS, False, 80)) == [f"[safeserve] {command}", f"[safeserve] {path}"]


def test_a_quiet_recovery_is_short_and_leaves_no_live_line(rig, on_terminal):
    rig.world(gib=20)
    terminal = on_terminal("--safe-quiet")[0].until(READY)
    screen = "\n".join(terminal.rows)
    assert len(terminal.rows) < 55 and "Model loading took" not in screen
    assert (
        screen.index("ValueError: To serve")
        < screen.index("attempt 1 had too small")
        < screen.index("given up  --max-")
    )
    assert re.search(rb"attempt 2  \d:\d\d  ", terminal.raw) and not re.search(r"attempt \d  \d:\d\d", screen)


@pytest.mark.parametrize(("columns", "rest"), [(80, r"loading the weights  \[####------\] 40%"), (40, "loading th")])
def test_the_live_line_is_redrawn_in_place_and_erased_by_a_stop(rig, on_terminal, columns, rest):
    os.mkfifo(never_written := rig.folder / "template")
    rig.world(behaviour={"raw": [[2, BAR.hex()]], "reads": "--chat-template"})
    terminal, run = on_terminal(
        "--safe-quiet", "--safe-no-preflight", "--chat-template", never_written, columns=columns
    )
    wait_for(lambda: re.fullmatch(rf"\[safeserve\] attempt 1  0:(?!00)\d\d  {rest}", terminal.rows[-1]))
    assert sum("attempt 1  " in row for row in terminal.rows) == 1
    assert run.stop(signal.SIGINT) == 0 and terminal.rows[-1] == "" and "attempt 1  " not in "".join(terminal.rows)


@pytest.mark.parametrize(("variables", "escapes"), [({"NO_COLOR": "1"}, {b"K"}), ({"TERM": "dumb"}, set())])
def test_colour_can_be_turned_off(on_terminal, variables, escapes):
    terminal = on_terminal("--safe-quiet", **variables)[0].until(READY)
    assert set(re.findall(rb"\x1b\[[\d;]*(.)", terminal.raw)) == escapes


def test_a_quiet_pipe_gets_a_plain_line_for_each_phase(rig):
    run = rig.serve(rig.model(), "--safe-quiet").ready()
    phases = re.findall(r"^attempt 1  \d:\d\d  (.*)", run.said, re.MULTILINE)
    assert phases[:4] == ["starting vLLM", "starting the engine", "loading the weights", "compiling and profiling"]
    assert len(phases) == len(set(phases)) and "capturing CUDA graphs" in phases
    assert run.out == "" and all(line.startswith("[safeserve] ") for line in run.err.splitlines())
    assert "\x1b" not in run.err and run.said.splitlines()[-1].startswith(READY) and "given up  nothing" in run.said


@pytest.mark.slow
def test_the_quiet_log_follows_the_server_without_secrets_and_stays_small(rig):
    rig.world(behaviour={"chatter": 60_000})
    run = rig.serve(rig.model(), "--safe-quiet", "--api-key", "sk-very-secret").ready()
    log = Path(re.search(r"  log +(.*)", run.said)[1])
    wait_for(lambda: "chatter done" in log.read_text())
    assert run.stop() == 0 and log.stat().st_size < 5 * KEPT_CHARACTERS and log.stat().st_mode & 0o077 == 0
    assert "Model loading took" in log.read_text() and "sk-very-secret" not in log.read_text() + run.err


def test_a_quiet_failure_shows_the_end_of_the_log(rig):
    rig.world(behaviour={"fails_with": ["what led up to it \x1b[2J", "ValueError: the real cause"]})
    run = rig.serve(rig.model(), "--safe-quiet")
    assert (
        run.wait() == 1 and "  what led up to it" in run.said and "\x1b" not in run.err and "from the log" in run.said
    )
    assert "the real cause" in Path(re.search("the attempt's log is in (.*)", run.said)[1]).read_text()


def test_output_is_not_lost_when_there_is_nowhere_to_log_it(rig):
    rig.store.write_text("a file where the folder should be")
    run = rig.serve(rig.model(), "--safe-quiet").ready()
    assert "shown despite --safe-quiet" in run.said and "Model loading took" in run.out


def tls(folder):
    trustme.CA().issue_cert("example.test").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    return ["--ssl-keyfile", "tls.pem", "--ssl-certfile", "tls.pem"]


@needs_curl
@pytest.mark.parametrize(
    "flags",
    [
        "--served-model-name it's$(mine)",
        "--api-key sk-very-secret",
        "--runner pooling",
        "--uds v.sock",
        "--safe-verify none",
        tls,
    ],
)
def test_the_curl_line_works_as_printed(rig, flags):
    words = flags(rig.folder) if callable(flags) else flags.split()
    run = rig.serve(rig.model(), *words).ready()
    line = re.search(r"try it +(.*)", run.said)[1]
    environ = os.environ | {"VLLM_API_KEY": "sk-very-secret"}
    answer = subprocess.run(["bash", "-c", f"{line} --fail"], env=environ, cwd=rig.folder, capture_output=True)
    assert answer.returncode == 0 and json.loads(answer.stdout) and "sk-very-secret" not in run.err, line


@pytest.mark.parametrize(
    ("is_monitored", "calm_polls"),
    [(False, [10, 30, 70, 150, 310, 630, 1230, 1830, 2430, 3030]), (True, [10, 30, *range(70, 3600, 60)])],
)
def test_a_calm_server_is_polled_ever_less_until_its_log_shows_preemptions(monkeypatch, is_monitored, calm_polls):
    clock, polls = SimpleNamespace(now=0), []
    reader = LogReader(live=True)

    def pause(seconds):
        clock.now += seconds
        reader.preemptions += clock.now == 3600
        if clock.now > 3615:
            raise Abort

    def metrics(_):
        polls.append(clock.now)
        return Metrics({}, {})

    monkeypatch.setattr(health, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Client, "metrics", metrics)
    server = SimpleNamespace(
        transcript=SimpleNamespace(reader=reader),
        address=SimpleNamespace(protocol="http"),
        pause=pause,
        api_key=None,
        connections=set(),
        closing=threading.Event(),
        launch=SimpleNamespace(has_generation_check=False),
        console=SimpleNamespace(state=ServerState()),
    )
    with pytest.raises(Abort):
        health.HealthWatch(server, is_monitored=is_monitored)(server)
    assert polls == [*calm_polls, 3600, 3610]
