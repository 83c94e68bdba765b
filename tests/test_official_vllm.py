"""End to end on the official vLLM wheel. The GPU, and so every size here, is simulated."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest

from .rigs import official
from .rigs.harness import ROOT, free_port, wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
GIB = 2**30
ESTIMATE = "--no-enable-extensible-kv-cache"


@pytest.fixture
def real(rig):
    def on(shape="qwen3-8b", **card):
        rig.environ |= official.simulated_gpu(**card)
        return official.model_with_tokenizer(rig.folder, shape)

    rig.on, rig.patience = on, 600
    rig.environ |= {"SAFESERVE_VLLM": official.program(), "SAFESERVE_EVENTS": str(rig.folder / "events")}
    del rig.environ["CUDA_VISIBLE_DEVICES"]
    rig.environ["SAFESERVE_NO_PREFLIGHT"] = "1"  # On a machine with a real GPU it would describe the wrong card.
    yield rig
    for run in rig.runs:
        if run.process.poll() is None:
            run.stop()
    left = [
        p
        for p in psutil.process_iter(["environ"])
        if (p.info["environ"] or {}).get("STANDIN_JOURNAL") == str(rig.journal)
    ]
    assert not psutil.wait_procs(left, 10)[1]


def stages(rig):
    events = map(json.loads, (rig.folder / "events").read_text().splitlines())
    return [event["stage"] for event in events if event["event"] == "diagnosis"]


def completion(rig, model, prompt="The capital of France is", tokens=4):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"http://127.0.0.1:{rig.port}/v1", api_key="none", http_client=direct) as client:
        return (
            client.completions.create(model=str(model), prompt=prompt, max_tokens=tokens, temperature=0).choices[0].text
        )


@pytest.mark.parametrize(
    ("card", "flags", "stage"),
    [
        ({"gib": 20, "fork": False}, "", "kv_too_small"),
        ({"graph_mib": 200}, "", "graph_capture"),
        ({"graph_mib": 80, "graph_estimate_ratio": 0.1}, f"{ESTIMATE} --max-model-len 8192", "graph_capture"),
        ({"neighbour_gib": 4}, ESTIMATE, "free_memory"),
    ],
    ids=["cache", "capture, extensible", "capture, estimate", "neighbour"],
)
def test_the_core_failures_recover_and_plain_vllm_boots_the_profile(real, card, flags, stage):
    model = real.on(**card)
    run = real.serve(model, *flags.split()).ready()
    assert completion(real, model) and stages(real) == [stage] and run.stop() == 0
    assert "enforce-eager" not in run.profile
    real.until_healthy(real.spawn(official.program(), "serve", "--config", run.profile_path))
    assert completion(real, model) and real.context() == run.profile["max-model-len"]


@pytest.mark.parametrize(
    ("card", "flags", "stage"),
    [
        ({"forward_factor": 60}, "", "profile"),
        ({}, "--max-num-batched-tokens 24000 --gpu-memory-utilization 0.72", "kv_none"),
        ({}, "--kv-cache-memory-bytes 12G", "kv_alloc"),
        ({"arrivals": {"extend": 2.5}}, "", "kv_alloc"),
        ({"warmup_factor": 6}, f"{ESTIMATE} --max-model-len 8192", "warmup"),
        ({"gib": 14, "count": 2}, "--safe-allow more-gpus", "weights"),
    ],
    ids=["profile", "no cache", "pinned cache", "extension", "warm-up", "weights, allowed more GPUs"],
)
def test_every_other_stage_recovers(real, card, flags, stage):
    model = real.on(**card)
    real.serve(model, *flags.split()).ready()
    assert completion(real, model) and stages(real) == [stage]


def test_an_oom_while_serving_with_tensor_parallel_2(real):
    run = real.serve(real.on(gib=16, count=2, serving_factor=30), "-tp", "2").ready()
    assert real.complete([7] * 4000) == 500
    run.ready(2)
    assert real.complete([7] * 4000) == 200 and real.context() == 40960 and stages(real) == ["serving"]


def test_weights_that_cannot_fit_stop_after_one_launch(real):
    run = real.serve(real.on(gib=12))
    assert run.wait() == 4 and stages(real) == ["weights"] and "GiB short" in run.said


def test_a_failure_that_is_not_about_memory_stops_after_one_launch(real):
    run = real.serve(real.on(), "--max-model-len", "99999")
    assert run.wait() == 1 and stages(real) == ["not_memory"]
    assert "greater than the derived max_model_len" in run.err.splitlines()[-2]


def test_a_real_model_on_the_cpu_recovers_and_answers(real):
    real.environ |= official.plain_cpu() | {"HF_HUB_OFFLINE": "0"}
    real.serve(official.SMALL_MODEL, "--enforce-eager", "--kv-cache-memory-bytes", "100M").ready()
    assert "Paris" in completion(real, official.SMALL_MODEL) and stages(real) == ["kv_too_small"]


def test_tune_cures_a_fault_that_shows_only_under_load(real):
    model = real.on(serving_factor=20)
    run = real.serve("tune", model, "--safe-attempts", "3", "--output", "out.yaml")
    assert run.wait() == 0 and stages(real) == ["serving"]
    assert json.loads((real.folder / "out.record.json").read_text())["stress"]["not_exercised"] == []
    real.until_healthy(real.spawn(official.program(), "serve", "--config", "out.yaml"))
    assert completion(real, model, [7] * (run.profile["max-model-len"] - 1), 1)


@pytest.mark.parametrize(("shape", "gib"), [("qwen3-8b", 24), ("qwen3-30b-moe", 68), ("gemma2-9b", 32)])
def test_the_plan_agrees_with_vllms_own_weights_and_capacity(real, shape, gib):
    words = [
        real.on(shape, gib=gib),
        "--kv-cache-memory-bytes",
        "5G",
        "--max-model-len",
        "8192",
        "--max-num-batched-tokens",
        "1024",
    ]
    plan = real.safeserve("plan", *words, "--vram", gib, "--json").json()
    log = real.serve(*words).ready().out
    weights, concurrency = (
        float(re.search(words, log)[1]) for words in (r"loading took ([\d.]+)", r"request: ([\d.]+)x")
    )
    assert plan["budget"]["weights_bytes"] / GIB == pytest.approx(weights, rel=0.002)
    assert plan["max_concurrency"] == pytest.approx(concurrency, abs=0.006)


def test_the_images_install_step_changes_no_package_and_its_shim_serves(real):
    def packages():
        return sorted(path.name for path in Path(os.environ["RIG_VLLM_ENV"]).glob("lib/*/site-packages/*"))

    before, prefix = packages(), real.folder / "opt"
    path = f"{Path(official.program()).parent}:{os.defpath}"
    subprocess.run([ROOT / "scripts/install-isolated", prefix], env=os.environ | {"PATH": path}, check=True)
    assert packages() == before
    model = real.on(gib=20)
    del real.environ["SAFESERVE_VLLM"]
    words = ["vllm", "serve", model, "--no-enable-prefix-caching", "--max_num_seqs", "64", *real.address]
    real.spawn("env", f"PATH={prefix}/shim:{path}", *words).ready()
    assert completion(real, model) and stages(real) == ["kv_too_small"]


LOOPBACK_UP = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"""


def test_a_recovery_over_a_local_ray_cluster(real, request):
    model, port = real.on(gib=12, count=2, fork=False), free_port()
    if "RIG_ISOLATED" not in os.environ:
        # torch.distributed's store listens on every interface, so the test runs again where there is only loopback.
        isolated = ["unshare", "--user", "--map-root-user", "--net", sys.executable, "-c", LOOPBACK_UP]
        if not shutil.which("unshare") or subprocess.run([*isolated, "-c", ""]).returncode:
            pytest.skip("network namespaces are not allowed here")
        environ = os.environ | {"RIG_ISOLATED": "1", "HF_HUB_OFFLINE": "1"}
        words = ["-m", "pytest", "-q", "--basetemp", real.folder / "inner", request.node.nodeid]
        inner = subprocess.run([*isolated, *words], env=environ, cwd=ROOT, capture_output=True, text=True)
        assert "1 passed" in inner.stdout, inner.stdout[-4000:]
        return
    # Ray otherwise swaps 127.0.0.1 for the machine's own address, and listens on every interface.
    real.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": f"127.0.0.1:{port}"}
    real.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    options = "--head --block --node-ip-address=127.0.0.1 --num-gpus=2 --num-cpus=4 --include-dashboard=false"
    options += f" --disable-usage-stats --object-store-memory=200000000 --port={port} --temp-dir=/tmp/ray-{port}"
    head = real.spawn(official.program("ray"), "start", *options.split()).until("Ray runtime started")
    cluster = psutil.Process(head.process.pid).children(recursive=True)
    try:
        listeners = {c.laddr.ip for p in cluster for c in p.net_connections() if c.status == "LISTEN"}
        assert listeners <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        run = real.serve(model, "-tp", "2", "--distributed-executor-backend", "ray").ready()
        assert completion(real, model) and stages(real) == ["kv_too_small"] and "Ray" in run.out + run.err
        assert run.stop() == 0
    finally:
        head.stop()
        for process in psutil.wait_procs(cluster, 20)[1]:
            process.kill()
        wait_for(lambda: not psutil.wait_procs(cluster, 1)[1])
        shutil.rmtree(f"/tmp/ray-{port}", ignore_errors=True)
