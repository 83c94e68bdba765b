"""Metrics, systemd and `degraded`."""

import json
import os
import socket
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from safeserve.errors import UsageError
from safeserve.safe_options import read_safe_options

from .rigs.harness import ROOT, free_port, http, wait_for
from .rigs.nvml import StubGpu
from .rigs.tools import run_tool

OOM = "torch.OutOfMemoryError: CUDA out of memory."
SHORT = ["--max-model-len", "4096"]


def samples(text):
    return {
        " ".join([sample.name.removeprefix("safeserve_"), *sorted(sample.labels.values())]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_stay_up_through_a_restart(rig):
    gate, port = rig.folder / "gate", free_port()
    os.mkfifo(gate)  # The second launch waits until this is written to.
    rig.world(behaviour={"launches": {"2": {"reads": "--chat-template"}}})
    options = ["--safe-metrics", f"127.0.0.1:{port}", "--safe-lock", "gpu-memory-utilization"]
    run = rig.serve(rig.model(), *SHORT, "--chat-template", gate, *options).ready()

    def scrape():
        return samples(http(port, "/metrics")[1])

    healthy = {"up": 1, "degraded": 0, "launches_total": 1, "restarts_total": 0, "downtime_seconds_total": 0}
    assert scrape().items() >= (healthy | {"failures_total serving": 0}).items()
    rig.complete(crash=OOM)
    wait_for(lambda: len(rig.launches) == 2)
    down = scrape()
    assert down.items() >= {"up": 0, "launches_total": 2, "restarts_total": 1, "failures_total serving": 1}.items()
    assert 0 < down["downtime_seconds_total"] < scrape()["downtime_seconds_total"]
    gate.write_text("go")
    run.ready(2)
    back = scrape()
    assert (back["up"], back["degraded"], back["restarts_total"]) == (1, 1, 1) and back == scrape()
    assert back["setting max_num_batched_tokens served"] < back["setting max_num_batched_tokens requested"] == 2048
    with socket.create_connection(("127.0.0.1", port)) as client:  # A reset, as from a probe that gives up.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
    assert scrape() == back and run.stop() == 0 and "socketserver" not in run.err


def test_a_metrics_file_follows_the_server_and_ends_down(rig):
    rig.world(gib=20)
    path = rig.folder / "safeserve.prom"
    run = rig.serve(rig.model(), "--safe-metrics", path.name).ready()
    expected = {"up": 1, "launches_total": 2, "restarts_total": 0, "failures_total kv_too_small": 1}
    assert samples(path.read_text()).items() >= expected.items()
    assert run.stop() == 0 and samples(path.read_text())["up"] == 0


@pytest.mark.parametrize("target", ["a port in use", "a file of the user's", "/no/such/folder/safeserve.prom"])
def test_metrics_that_cannot_be_had_cost_one_warning(rig, target):
    (rig.folder / "notes.prom").write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as holder:
        names = {"a port in use": f"127.0.0.1:{holder.getsockname()[1]}", "a file of the user's": "notes.prom"}
        run = rig.serve(rig.model(), "--safe-metrics", names.get(target, target)).ready()
    assert run.said.count("going on without metrics") == 1 and (rig.folder / "notes.prom").read_text() == "mine"


def test_metrics_never_take_vllms_port(rig):
    run = rig.serve(rig.model(), "--safe-metrics", f"127.0.0.1:{rig.port}")
    assert run.wait() == 2 and "vLLM itself needs port" in run.said and not rig.launches


def test_a_metrics_target_is_an_address_a_file_or_an_error():
    def read(text):
        target = read_safe_options(["--safe-metrics", text])[0].metrics
        return target.host, target.port

    assert [read(text) for text in (":9400", "[::1]:1", "a.b:2", "m.prom", "./m:1")] == [
        ("", 9400), ("::1", 1), ("a.b", 2), ("", None), ("", None),
    ]  # fmt: skip
    for text in ("9400", "localhost", "localhost:99999", ":0", "::1:9400", "http://localhost:9400/metrics", "true"):
        with pytest.raises(UsageError, match="give an address such as"):
            read(text)


@pytest.mark.parametrize("is_abstract", [False, True])
def test_systemd_hears_of_attempts_and_then_readiness(rig, is_abstract):
    rig.world(gib=20)
    name = f"@safeserve-test-{rig.port}" if is_abstract else str(rig.folder / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name.replace("@", "\0"))
        systemd.settimeout(rig.patience)
        run, heard = rig.serve(rig.model(), env={"NOTIFY_SOCKET": name}), []
        while "READY=1" not in heard:
            heard += systemd.recv(4096).decode().split("\n")
        assert rig.complete() == 200 and run.ready().stop() == 0
        assert "STOPPING=1" in systemd.recv(4096).decode()
    assert heard[0].startswith("EXTEND_TIMEOUT_USEC=") and "degraded: safeserve chose" in heard[-1]
    assert any(line.startswith("STATUS=starting: attempt 2; attempt 1 had too small a KV cache") for line in heard)
    assert "NOTIFY_SOCKET" not in rig.launches[0]["environ"]


def test_systemds_limit_is_put_off_only_while_a_start_goes_on(tmp_path, monkeypatch):
    from safeserve.report import systemd
    from safeserve.report.state import ServerState

    monkeypatch.setattr(systemd, "_EXTEND_EVERY_SECONDS", 0.02)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(tmp_path / "notify"))
        manager.settimeout(10)
        listener = systemd.Systemd(address, state := ServerState())
        assert {manager.recv(99) for _ in range(3)} == {b"EXTEND_TIMEOUT_USEC=90000000"}
        state.ready, deadline = {"attempt": 1}, time.monotonic() + 10
        manager.settimeout(0.2)
        with pytest.raises(TimeoutError):
            while time.monotonic() < deadline:
                manager.recv(99)
        listener.close()


def start(rig, *words):
    """What was said, and the `ready` event."""
    run = rig.serve(*words, "--safe-events", "-").ready()
    run.stop()
    return run.said, next(json.loads(line) for line in run.err.splitlines() if '"event": "ready"' in line)


@pytest.mark.slow
def test_what_tune_pinned_is_not_degraded_until_it_no_longer_holds(rig):
    rig.gpus(StubGpu(24))
    words, named = [rig.model(), *SHORT], ["--safe-profile", "pinned.yaml"]
    assert rig.serve("tune", *words, "--output", "pinned.yaml").wait() == 0
    for command in (words, named):
        said, ready = start(rig, *command)
        assert (ready["degraded"], ready["changed"]) == (False, []) and "warning" not in said
        assert "ignoring the saved" not in said and "saved the profile" not in said
    other = [*words, "--max-num-seqs", "32"]
    assert start(rig, *other)[1]["degraded"]
    tuned_port, rig.port = rig.port, free_port()
    assert not start(rig, *other)[1]["degraded"]  # That is a second server.
    rig.port = tuned_port

    run = rig.serve(*words, "--safe-events", "-").ready()
    rig.complete(crash=OOM)
    assert "no longer the pinned settings" in run.ready(2).said and '"degraded": true' in run.err
    run.stop()

    rig.world(version="0.34.0")
    for _ in range(2):  # The second start has a working profile of its own.
        said, ready = start(rig, *words)
        assert ready["degraded"] and "is not used: vLLM was 0.35.0 and is now 0.34.0" in said
    assert not start(rig, *words, "--safe-fresh")[1]["degraded"]

    rig.world(gib=48)
    rig.gpus(StubGpu(48, name="Bigger"))
    said, ready = start(rig, *named)
    assert ready["degraded"] and not ready["changed"] and "and are now Bigger" in ready["degraded_because"][0]
    assert "warning: the pinned profile" in said and "ignoring the saved" not in said


def test_a_share_that_the_user_gave_is_not_degraded(rig):
    rig.gpus(StubGpu(24))
    said, ready = start(rig, rig.model("qwen3-0.6b"), *SHORT, "--safe-memory", "50%")
    assert not ready["degraded"] and "given up  nothing" in said
    assert rig.flag("--gpu-memory-utilization")


@pytest.mark.tools
def test_promtool_accepts_the_rules_and_the_metrics(rig):
    for words in (["check", "rules", ROOT / "deploy/alerts.yaml"], ["test", "rules", "alerts-test.yaml"]):
        result = run_tool("promtool", *words, cwd=ROOT / "tests/fixtures")
        assert result.returncode == 0, result.stdout + result.stderr
    rig.serve(rig.model(), "--safe-metrics", "m.prom").ready()
    result = run_tool("promtool", "check", "metrics", input=(rig.folder / "m.prom").read_text())
    assert (result.returncode, result.stderr) == (0, "")
