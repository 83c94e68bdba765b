"""However a run ends, no process is left."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from safeserve.process.signals import SAME_SIGNAL_SECONDS

from .rigs.harness import http, is_running, wait_for

AWKWARD = ["plain", "stubborn", "own_session"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stop_while_serving_exits_zero(rig, number):
    rig.world(behaviour={"workers": AWKWARD})
    run = rig.serve(rig.model(), preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)).ready()
    assert run.stop(number) == 0 and not rig.survivors and len(rig.launches) == 1


@pytest.mark.parametrize(
    ("world", "moment"),
    [
        ({"behaviour": {"stalls": True}}, "Loading model"),
        ({"gib": 20, "behaviour": {"hangs_after_failure": True}}, "To serve at least one request"),
        ({"gib": 20, "behaviour": {"launches": {"2": {"stalls": True}}}}, "-> auto"),
    ],
    ids=["loading", "failing", "between attempts"],
)
def test_a_stop_at_any_phase_is_never_retried(rig, world, moment):
    rig.world(**world | {"behaviour": world["behaviour"] | {"workers": AWKWARD}})
    run = rig.serve(rig.model()).until(moment)
    assert run.stop() == 0 and not rig.survivors and len(rig.launches) <= 1 + (moment == "-> auto")


def test_a_stop_before_any_launch_leaves_nothing(rig):
    rig.vllm.write_text("#!/bin/sh\necho $$ > asked\nexec sleep 60\n")
    run = rig.serve(rig.model())
    pid = wait_for(lambda: (rig.folder / "asked").exists() and (rig.folder / "asked").read_text())
    assert run.stop() == 0 and not is_running(int(pid))


def test_a_stop_in_the_instant_that_vllm_is_asked_for_its_version_leaves_nothing(rig):
    rig.vllm.write_text("#!/bin/sh\necho $$ > asked\nkill -TERM $PPID\nexec sleep 60\n")
    # On one core the new process mostly runs before the call that starts it has returned.
    one_core = {min(os.sched_getaffinity(0))}
    for _ in range(3):
        run = rig.serve(rig.model(), preexec_fn=lambda: os.sched_setaffinity(0, one_core))
        assert run.wait() == 0 and not is_running(int((rig.folder / "asked").read_text()))


def test_a_second_ctrl_c_kills(rig):
    rig.world(behaviour={"ignores_signals": True, "workers": AWKWARD})
    run = rig.serve(rig.model(), "--shutdown-timeout", "600").ready()
    run.process.send_signal(signal.SIGINT)
    run.until("stopping vLLM")
    time.sleep(2 * SAME_SIGNAL_SECONDS)
    assert rig.complete() == 200
    assert run.stop(signal.SIGINT) == 0 and not rig.survivors


@pytest.mark.slow
def test_requests_drain_within_the_shutdown_timeout(rig):
    run = rig.serve(rig.model(), "--shutdown-timeout", "30").ready()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(rig.complete, seconds=3.5)
        wait_for(lambda: 'running{engine="0"} 1' in http(rig.port, "/metrics")[1])
        assert run.stop() == 0 and slow.result() == 200


def test_ctrl_z_suspends_every_process_and_fg_resumes_them(rig):
    rig.world(behaviour={"workers": AWKWARD})
    run = rig.serve(rig.model(), preexec_fn=os.setpgrp).ready()
    family = [psutil.Process(pid) for pid in (run.process.pid, *rig.survivors)]
    run.process.send_signal(signal.SIGTSTP)
    wait_for(lambda: {process.status() for process in family} == {"stopped"})
    run.process.send_signal(signal.SIGCONT)
    wait_for(lambda: "stopped" not in {process.status() for process in family})
    assert rig.complete() == 200 and run.stop() == 0


def test_other_signals_are_forwarded(rig):
    run = rig.serve(rig.model()).ready()
    run.process.send_signal(signal.SIGUSR1)
    assert run.until("got SIGUSR1").process.poll() is None


@pytest.mark.parametrize("behaviour", [{}, {"stalls": True}], ids=["serving", "loading"])
@pytest.mark.parametrize("victim", ["leader", "safeserve"])
def test_sigkill_leaves_no_worker(rig, victim, behaviour):
    rig.world(behaviour=behaviour | {"workers": AWKWARD})
    run = rig.serve(rig.model()).until("Loading model" if behaviour else "the same without")
    assert len(rig.survivors) == 4
    os.kill(rig.launches[0]["pids"][0] if victim == "leader" else run.process.pid, signal.SIGKILL)
    wait_for(lambda: not rig.survivors, 5, "the workers to be killed")


def test_a_failed_attempt_is_gone_before_the_next_and_strangers_are_spared(rig):
    stranger = rig.spawn("sleep", "60")
    rig.world(gib=20, behaviour={"workers": AWKWARD})
    rig.serve(rig.model()).ready()
    assert rig.survivors == rig.launches[1]["pids"] and stranger.process.poll() is None
