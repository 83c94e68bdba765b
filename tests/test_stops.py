"""Each stopping signal, to each command, at several moments: only a server that is stopped has done its work."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from safeserve.process.relay import signals_of

from .rigs.harness import wait_for

pytestmark = pytest.mark.slow
STOPS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
JOB = [sys.executable, "-c", "import time; print('begun', flush=True); time.sleep(600)"]
# For each command that starts vLLM: its words after the model, and what it prints once it uses the server.
LAUNCHING = {
    "serve": ([], "the same without safeserve"),
    "run": (["--", *JOB], "begun"),
    "tune": (["--output", "tuned.yaml"], "stress 1/"),
    "plan": (["--measure"], None),
}
READING = {
    "diagnose": ["diagnose", "-"],
    "plan": ["plan", "m", "--gpu", "H100"],
    "profile": ["profile", "check", "p.yaml"],
    "report": ["report"],
    "status": ["status"],
}
MOMENTS = [
    (command, moment)
    for command, (_, in_use) in LAUNCHING.items()
    for moment in ("importing", "asking for the version", "loading", "between launches", "in use")
    if in_use or moment != "in use"
]


def start(rig, *words, **options):
    return rig.safeserve(*words, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL), **options)


def freeze_in_its_imports(run):
    """As soon as it has taken over the signals, which is the first thing that it does."""
    while signal.SIGHUP not in signals_of(run.process.pid, "SigCgt"):
        assert run.process.poll() is None, run.err
    run.process.send_signal(signal.SIGSTOP)


def stop(rig, run, number):
    """The exit code, once no process that had this rig's variables is left."""
    run.process.send_signal(number)
    run.process.send_signal(signal.SIGCONT)
    code = run.wait()
    left = [
        process.pid
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("STANDIN_JOURNAL") == str(rig.journal)
    ]
    assert not left and not rig.survivors and "Traceback" not in run.said
    return code


@pytest.mark.parametrize("number", STOPS, ids=lambda number: number.name)
@pytest.mark.parametrize(("command", "moment"), MOMENTS)
def test_a_stopped_launch_leaves_nothing_and_exits_0_only_for_a_server(rig, command, moment, number):
    words, in_use = LAUNCHING[command]
    stalled = {"loading": "1", "between launches": "2"}.get(moment, "")
    behaviour = {"workers": ["plain", "own_session"], "launches": {stalled: {"stalls": True}}}
    rig.world(gib=20 if moment == "between launches" else 40, behaviour=behaviour)
    if moment == "asking for the version":
        rig.vllm.write_text("#!/bin/sh\ntouch asked\nexec sleep 60\n")
    run = start(rig, command, rig.model(), *rig.address, *words)
    if moment == "importing":
        freeze_in_its_imports(run)
    elif moment == "in use":
        run.until(in_use)
    elif moment == "between launches":
        run.until("-> auto")
    else:
        wait_for(lambda: rig.launches or (rig.folder / "asked").exists(), what=lambda: run.err)
    assert stop(rig, run, number) == (0 if command == "serve" else 128 + number)
    assert not (rig.folder / "tuned.yaml").exists() and (command != "plan" or not run.out)


@pytest.mark.parametrize("number", STOPS, ids=lambda number: number.name)
@pytest.mark.parametrize("command", READING)
def test_a_command_that_only_reads_is_no_success_when_stopped_in_its_imports(rig, command, number):
    run = start(rig, *READING[command])
    freeze_in_its_imports(run)
    assert stop(rig, run, number) == 128 + number and not run.out


@pytest.mark.parametrize("number", STOPS, ids=lambda number: number.name)
def test_diagnose_is_no_success_when_stopped_in_the_middle_of_a_log(rig, number):
    run = start(rig, "diagnose", "-", stdin=subprocess.PIPE)
    with run.process.stdin as pipe:
        os.write(pipe.fileno(), b"INFO a line\n" * 2**15)  # More than a pipe holds, so it has begun to read.
        assert stop(rig, run, number) == 128 + number and not run.out
