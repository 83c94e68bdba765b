"""End to end on the official vLLM wheel. The GPU, and so every size here, is simulated.

The most common failures are in test_releases.py and test_scenarios.py, and `tune` is also in the tutorial.
"""

import os
import re
import secrets
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from .rigs import loopback, official
from .rigs.harness import ROOT, free_port, wait_for
from .rigs.hybrid import write_hybrid
from .rigs.nvml import StubGpu

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
GIB = 2**30
ESTIMATE = "--no-enable-extensible-kv-cache"
H100_GIB = 80


@pytest.mark.parametrize(
    ("card", "flags", "stage"),
    [
        ({"forward_factor": 60}, "", "profile"),
        ({}, "--max-num-batched-tokens 24000 --gpu-memory-utilization 0.72", "kv_none"),
        ({"arrivals": {"extend": 2.5}}, "", "kv_alloc"),
        ({"graph_mib": 80, "graph_estimate_ratio": 0.1}, f"{ESTIMATE} --max-model-len 8192", "graph_capture"),
        ({"gib": 14, "count": 2}, "--safe-allow more-gpus", "weights"),
    ],
    ids=["profile", "no cache", "extension", "capture, estimate", "weights, allowed more GPUs"],
)
def test_every_other_stage_recovers(real, card, flags, stage):
    model = real.on(**card)
    real.serve(model, *flags.split()).ready()
    assert real.completion(model) and real.stages == [stage]


def test_an_oom_while_serving_with_tensor_parallel_2(real):
    run = real.serve(real.on(gib=16, count=2, serving_factor=30), "-tp", "2").ready()
    assert real.complete([7] * 4000) == 500
    run.ready(2)
    assert real.complete([7] * 4000) == 200 and real.context() == 40960 and real.stages == ["serving"]


def test_a_failure_that_is_not_about_memory_stops_after_one_launch(real):
    run = real.serve(real.on(), "--max-model-len", "99999")
    assert run.wait() == 1 and real.stages == ["not_memory"]
    assert "greater than the derived max_model_len" in run.err.splitlines()[-2]


def test_a_real_model_on_the_cpu_recovers_and_answers(real):
    real.environ |= official.plain_cpu()
    real.serve(official.SMALL_MODEL, "--enforce-eager", "--kv-cache-memory-bytes", "100M").ready()
    assert "Paris" in real.completion(official.SMALL_MODEL) and real.stages == ["kv_too_small"]


def hybrid_on_a_large_card(real):
    """The cache holds the context many times over, but not a block of state for each of the default 1,024 sequences."""
    real.card(gib=H100_GIB)
    return [official.add_tokenizer(write_hybrid(real.folder)), "--max-model-len", "8192"]


def test_a_hybrid_recovers_from_too_many_sequences_and_keeps_most_of_those_allowed(real):
    words = hybrid_on_a_large_card(real)
    run = real.serve(*words).ready()
    blocks = int(re.search(r"exceeds available Mamba cache blocks \((\d+)\)", run.out + run.err)[1])
    assert real.completion(words[0]) and real.stages == ["state_blocks"] and real.context() == 8192
    assert run.profile["max-num-seqs"] > blocks / 2


def test_a_hybrid_needs_one_launch_when_the_card_is_known(real):
    words = hybrid_on_a_large_card(real)
    real.gpus(StubGpu(H100_GIB))
    real.serve(*words).ready()
    assert real.completion(words[0]) and len(real.events("attempt")) == 1 and real.context() == 8192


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
    wheels = os.environ["RIG_WHEELS"]
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels, "UV_OFFLINE": "1", "UV_FIND_LINKS": wheels}
    subprocess.run([ROOT / "scripts/install-isolated", prefix], env=os.environ | offline | {"PATH": path}, check=True)
    assert packages() == before
    model = real.on(gib=20, fork=False)  # The image's vLLM spawns its engine, as it does by default.
    del real.environ["SAFESERVE_VLLM"]
    words = ["vllm", "serve", model, "--no-enable-prefix-caching", "--max_num_seqs", "64", *real.address]
    real.spawn("env", f"PATH={prefix}/shim:{path}", *words).ready()
    assert real.completion(model) and real.stages == ["kv_too_small"]


def test_a_recovery_over_a_local_ray_cluster(real):
    if not loopback.is_the_only_network():
        pytest.skip("Ray reaches beyond loopback, and network namespaces are not allowed here")
    model, port = real.on(gib=12, count=2, fork=False), free_port()
    # Ray otherwise swaps 127.0.0.1 for the machine's own address, and listens on every interface.
    real.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": f"127.0.0.1:{port}"}
    real.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    options = "--head --block --node-ip-address=127.0.0.1 --num-gpus=2 --num-cpus=4 --include-dashboard=false"
    options += f" --disable-usage-stats --object-store-memory=200000000 --port={port} --temp-dir=/tmp/ray-{port}"
    options += " --min-worker-port=0 --max-worker-port=0"  # Ray refuses a port that lies in its workers' usual range.
    head = real.spawn(official.program("ray"), "start", *options.split()).until("Ray runtime started")
    cluster = psutil.Process(head.process.pid).children(recursive=True)
    try:
        listeners = {c.laddr.ip for p in cluster for c in p.net_connections() if c.status == "LISTEN"}
        assert listeners <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        run = real.serve(model, "-tp", "2", "--distributed-executor-backend", "ray").ready()
        assert real.completion(model) and real.stages == ["kv_too_small"] and "Ray" in run.out + run.err
        assert run.stop() == 0
    finally:
        head.stop()
        for process in psutil.wait_procs(cluster, 20)[1]:
            process.kill()
        wait_for(lambda: not psutil.wait_procs(cluster, 1)[1])
        shutil.rmtree(f"/tmp/ray-{port}", ignore_errors=True)
