"""However a signal is sent, each process of a job gets it once, has time to save, and does not outlive safeserve."""

import os
import shlex
import signal
import sys

import psutil
import pytest

from .rigs.harness import SAFESERVE, is_running, wait_for
from .rigs.nvml import StubGpu

pytestmark = pytest.mark.slow
# It takes a second to save, and then writes down each signal that it got.
SAVES = """import os, signal, sys, time
heard = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: heard.append(signal.Signals(number).name))
if "detached" in sys.argv:
    os.setsid()
print("begun", flush=True)
while not heard:
    time.sleep(0.02)
time.sleep(1)
open(sys.argv[1], "w").write(" ".join(heard))
"""
SAVER = shlex.join([sys.executable, "-c", SAVES])
# Each job, and the files that its processes save.
JOBS = {
    "a program": (["sh", "-c", f"exec {SAVER} a"], "a"),
    "a script": (["sh", "-c", f"{SAVER} a; true"], "a"),
    "workers": (["sh", "-c", f"{SAVER} a & {SAVER} b detached & wait"], "ab"),
}


def to_safeserve(run, number):
    run.process.send_signal(number)


def to_the_group(run, number):
    os.killpg(run.process.pid, number)


def to_both_as_timeout_does(run, number):
    to_safeserve(run, number)
    to_the_group(run, number)


def to_every_process_as_slurm_does(run, number):
    for process in [psutil.Process(run.process.pid), *psutil.Process(run.process.pid).children(recursive=True)]:
        process.send_signal(number)


def saved(rig, names):
    return {(rig.folder / name).read_text() for name in names}


@pytest.mark.parametrize("send", [to_safeserve, to_the_group, to_both_as_timeout_does, to_every_process_as_slurm_does])
@pytest.mark.parametrize(
    ("job", "number"), [(job, signal.SIGTERM) for job in JOBS] + [("workers", signal.SIGINT)], ids=str
)
def test_a_stop_reaches_each_process_once_and_all_may_save(rig, job, number, send):
    argv, files = JOBS[job]
    run = rig.safeserve("run", rig.model(), "--", *argv, preexec_fn=os.setpgrp)
    send(run.until("begun", len(files)), number)
    assert run.wait() == (0 if job == "a program" else 128 + number)
    assert saved(rig, files) == {number.name} and not rig.survivors


def test_under_timeout_itself(rig):
    run = rig.spawn("timeout", "600", SAFESERVE, "run", rig.model(), "--", *JOBS["a script"][0]).until("begun")
    assert run.stop(signal.SIGALRM) == 124 and saved(rig, "a") == {"SIGTERM"} and not rig.survivors


def test_a_warning_between_two_launches_reaches_the_program_and_spares_its_shell(rig):
    rig.gpus(StubGpu(24))
    run = rig.safeserve("run", rig.model(), "--max-model-len", "8K", "--port", rig.port, "--", *JOBS["a script"][0])
    run.until("begun")
    rig.gpus(StubGpu(24, used_gib=20))  # The driver is slow to take the dead server's memory back.
    rig.complete(crash="RuntimeError: CUDA error: out of memory")
    run.until("went down").process.send_signal(signal.SIGUSR1)
    wait_for((rig.folder / "a").exists)
    rig.gpus(StubGpu(24))
    assert run.wait() == 0 and saved(rig, "a") == {"SIGUSR1"}


@pytest.mark.parametrize("number", [None, signal.SIGKILL], ids=["the job ends", "safeserve is killed"])
def test_an_orphan_with_no_variables_and_a_session_of_its_own_is_ended(rig, number):
    script = "(env -i setsid sleep 600 & echo $! > orphan); echo begun; " + ("sleep 600" if number else "true")
    run = rig.safeserve("run", rig.model(), "--", "sh", "-c", script).until("begun")
    assert (run.stop(number) if number else run.wait()) == -(number or 0)
    wait_for(lambda: not is_running(int((rig.folder / "orphan").read_text())), 5)
