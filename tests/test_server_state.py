"""What safeserve makes of a server that is slow, hung, killed or about to be discarded, and what it keeps of it."""

import os
import signal
import time

import pytest

from .rigs.harness import free_port, http, wait_for
from .rigs.machines import Host
from .rigs.nvml import StubGpu
from .rigs.standin.narration import traceback

pytestmark = pytest.mark.slow
SHORT = ["--max-model-len", "4096"]
OOM = "torch.OutOfMemoryError: CUDA out of memory."


def metrics(rig):
    rows = (line.rpartition(" ") for line in (rig.folder / "m.prom").read_text().splitlines() if line[0] != "#")
    return {name.removeprefix("safeserve_"): float(value) for name, _, value in rows}


def abandon_a_request(rig, **body):
    http(rig.port, "/v1/completions", {"prompt": "Hi", **body}, timeout=0.2)


@pytest.mark.parametrize(("survived_seconds", "stage"), [(0, "host_memory"), (2, "not_memory")])
def test_an_oom_kill_is_blamed_only_for_a_failure_that_follows_it_at_once(rig, survived_seconds, stage):
    host = Host(rig)
    run = host.safeserve(rig.model(), *SHORT, "--safe-events", "events").ready()
    host.change(oom_kills=1)
    time.sleep(survived_seconds)
    rig.complete(crash="KeyError: 'cmpl-1'")
    assert (
        run.wait() == (4 if stage == "host_memory" else 1)
        and f'"stage": "{stage}"' in (rig.folder / "events").read_text()
    )


def test_a_slow_health_check_is_no_stall(rig):
    rig.world(behaviour={"health_seconds": 60})
    assert "stalled" not in rig.serve(rig.model(), "--safe-stall-timeout", "8").ready().said


@pytest.mark.parametrize("version", ["0.35.0", "0.30.0"])
def test_a_hang_is_cured_without_statistics_and_counts_as_downtime(rig, version):
    host = Host(rig, version=version)
    host.world(behaviour={"on_engine_death": "hang"})
    run = host.safeserve(rig.model(), *SHORT, "--disable-log-stats", "--safe-metrics", "m.prom").ready()
    abandon_a_request(rig, crash=OOM)
    began = time.monotonic()
    run.ready(2)
    assert rig.complete() == 200 and metrics(rig)["downtime_seconds_total"] > time.monotonic() - began - 1 > 1


@pytest.mark.parametrize("version", ["0.35.0", "0.30.0"])
def test_a_silent_hang_shows_in_status_and_the_metrics_and_is_left_running(rig, version):
    run = Host(rig, version=version).safeserve(rig.model(), *SHORT, "--safe-metrics", "m.prom").ready()
    http(rig.port, "/test/set", {"hung": True, "running": 1})
    run.until("no longer generates")
    assert (metrics(rig)["up"], metrics(rig)["unresponsive"]) == (0, 1)
    assert "serving, but not generating" in rig.call("status").out
    http(rig.port, "/test/set", {"hung": False, "running": 0})
    run.until("generates again")
    (server,) = rig.call("status", "--json").json()["servers"]
    assert not server["unresponsive"] and server["downtime_seconds"] > 0
    assert metrics(rig)["up"] == 1 and len(rig.launches) == 1


def test_a_server_that_answers_nothing_at_all_is_not_up(rig):
    run = Host(rig, version="0.30.0").safeserve(rig.model(), *SHORT, "--safe-metrics", "m.prom").ready()
    os.kill(frozen := rig.launches[-1]["pids"][0], signal.SIGSTOP)
    run.until("no longer generates")
    assert metrics(rig)["up"] == 0 and "generates again" not in run.said
    os.kill(frozen, signal.SIGCONT)
    assert run.until("generates again") and len(rig.launches) == 1


@pytest.mark.parametrize("version", ["0.35.0", "0.30.0"])
def test_a_paused_server_is_not_called_hung(rig, version):
    run = Host(rig, version=version).safeserve(rig.model(), *SHORT).ready()
    http(rig.port, "/test/set", {"paused": True, "running": 1})
    time.sleep(5)
    assert "no longer generates" not in run.said


@pytest.mark.parametrize("is_below_a_floor", [True, False], ids=["below a floor", "for a second start"])
def test_a_launch_that_is_discarded_never_opens_the_port(rig, is_below_a_floor):
    rig.world(compile_gib=1.5, behaviour={"port_delay_seconds": 0.4, "ignores_signals": is_below_a_floor})
    if not is_below_a_floor:
        rig.gpus(StubGpu(24))
    run = rig.serve(rig.model(), *["--max-model-len", "8192", "--safe-concurrency", "6"] * is_below_a_floor).ready()
    assert len(rig.launches) > 1 and run.out.count("Starting vLLM server") == 1
    assert run.out.count("init engine") > 1 and rig.complete() == 200


def test_a_container_that_was_killed_while_serving_counts_as_a_restart(rig):
    host, words = Host(rig), [rig.model(), *SHORT, "--safe-metrics", "m.prom"]
    host.change(held_gib=15, limit_gib=16)
    run = host.safeserve(*words).ready()
    time.sleep(1.5)  # The note follows the server twice a second.
    run.stop(signal.SIGKILL)
    wait_for(lambda: not rig.survivors)
    host.change(held_gib=1)
    host.safeserve(*words).ready()
    assert metrics(rig)["restarts_total"] == metrics(rig)['failures_total{stage="host_memory"}'] == 1
    assert "the last container was killed" in rig.call("status").out


def test_a_container_that_was_killed_while_proving_a_goal_is_known_to_the_next(rig):
    host, words = Host(rig), ["tune", rig.model(), *SHORT, "--safe-concurrency", "2", "--safe-ttft", "60s"]
    words += ["--safe-typical-len", "64", "--safe-stress-seconds", "15"]
    rig.world(behaviour={"launches": {"2": {"step_ms": [1000, 0, 0]}}})
    host.change(held_gib=15, limit_gib=16)
    run = host.safeserve(*words).until("attempt 2 is up")
    time.sleep(1.5)
    run.stop(signal.SIGKILL)
    wait_for(lambda: not rig.survivors)
    host.change(held_gib=1)
    assert "the last container was killed" in host.safeserve(*words).until("timing requests").said


def test_a_refused_duplicate_leaves_the_metrics_file_alone(rig):
    words = [rig.model(), *SHORT, "--safe-metrics", "m.prom"]
    first = rig.serve(*words).ready()
    second = rig.serve(*words)
    assert second.wait() == 3 and "writes its own metrics there" in second.said and metrics(rig)["up"] == 1
    assert first.stop() == 0 and (metrics(rig)["up"], metrics(rig)["stopped"]) == (0, 1)


def test_a_restart_does_not_wait_behind_another_servers_download(rig):
    host, port = Host(rig), rig.port
    host.world(behaviour={"launches": {"2": {"stalls": True}}})
    production = host.safeserve(rig.model("qwen3-0.6b"), *SHORT, "--safe-memory", "30%").ready()
    rig.port = free_port()
    host.safeserve(rig.model("qwen3-0.6b", "newcomer"), "--safe-memory", "30%").until("Loading model from scratch")
    rig.port = port
    rig.complete(crash=OOM)
    assert "not waiting for" in production.ready(2).said and rig.complete() == 200


def test_failed_starts_do_not_prune_the_log_of_a_running_server(rig):
    model = rig.model()
    rig.serve(model, *SHORT, "--safe-quiet").ready()
    (live,) = rig.store.glob("logs-*/*.log")
    os.utime(live, (0, 0))
    rig.port = free_port()
    rig.world(behaviour={"fails_with": traceback("load_model", "KeyError: 'x'")})
    assert rig.serve(model).wait() == 1 and live.exists()


def test_quiet_output_is_shown_once_its_log_cannot_be_written(rig):
    run = rig.serve(rig.model(), *SHORT, "--safe-quiet").ready()
    (live,) = rig.store.glob("logs-*/*.log")
    live.unlink()
    live.mkdir()  # Writing to it now fails, as on a full disk.
    for line in ("first line", "second line"):
        http(rig.port, "/test/set", {"log": line})
        run.until(line)
    assert run.said.count("shown despite --safe-quiet") == 1
